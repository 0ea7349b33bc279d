"""Keeps a worker's exchanges in step with its peers': in program order, and after an error."""

import contextlib
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from strategies.health import watchdog
from strategies.runtime import graphs
from strategies.transport.process_group import ProcessGroup


class HostSequence:
    """Orders a group's exchanges in every graph, by writing one variable before and after each."""

    def __init__(self, process_group: ProcessGroup, host: str) -> None:
        self._monitor, self._exclusive = process_group.monitor, process_group.callers.exclusive
        self._variable = graphs.plain_variable(np.int64(0), host, "tfdist_order")

    def step(self) -> tf.Operation:
        """Adds a write, which TensorFlow keeps in program order with the others."""
        handle = self._variable.handle
        return tf.raw_ops.AssignVariableOp(resource=handle, value=tf.constant(0, tf.int64))

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Surrounds a function, whose exchanges TensorFlow makes on threads of its own."""
        with self._exclusive.held(), self.reporting():
            yield

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Tells the other workers if the work inside raises."""
        monitor = self._monitor
        try:
            yield
        except BaseException as error:
            watchdog.raise_if_ctrl_c(error)
            # TensorFlow reports whatever a callback raised as an UnknownError.
            if monitor.failure is not None and isinstance(error, tf.errors.OpError):
                raise monitor.failure from None
            if not getattr(error, "_tfdist_counted", False):
                vars(error)["_tfdist_counted"] = True
                monitor.report_step_error(error)
            raise


def sequence_of(process_group: ProcessGroup, host: str) -> HostSequence:
    """Returns the group's one sequence."""
    return process_group.attachment(HostSequence, lambda: HostSequence(process_group, host))
