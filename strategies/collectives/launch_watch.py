"""Tells the monitor when a worker's replicas wait for other workers in a device collective."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from strategies.health import watchdog
from strategies.health.monitor import Monitor, Wait
from strategies.runtime import graphs

_OPERATION = "a collective between the devices"


class LaunchWatch:
    """Counts, on the host, the launches that each replica has reached and has finished.

    Nothing on a GPU waits for these counts. A replica that still computes has reached none, so
    a slow step is no wait.
    """

    def __init__(self, replicas: int, monitor: Monitor, host: str, seconds: float) -> None:
        self._monitor, self._host, self._seconds = monitor, host, seconds
        self._reached, self._finished = (
            [graphs.plain_variable(np.int64(0), host, "tfdist_launches") for _ in range(replicas)]
            for _ in range(2)
        )
        self._running = 0
        self._last_seen: list[int] | None = None
        self._wait: Wait | None = None
        watchdog.watch(self)

    def track(
        self, replica: int, tensors: list[tf.Tensor], launch: Callable[[], list[tf.Tensor]]
    ) -> list[tf.Tensor]:
        """Traces `launch`, which exchanges `tensors`, between two counts."""
        graphs.require([self])
        self._count(self._reached[replica], tensors)
        results = launch()
        self._count(self._finished[replica], results[-1:])
        return results

    def _count(self, counter: tf.Variable, after: list[tf.Tensor]) -> None:
        with tf.control_dependencies(after):
            ready = tf.no_op()  # On the GPU, so that one edge leaves it.
        with tf.device(self._host), tf.control_dependencies([ready]):
            tf.raw_ops.AssignAddVariableOp(resource=counter.handle, value=tf.constant(1, tf.int64))

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Implements `graphs.Guard`. A lost connection gets the name of the worker behind it."""
        self._running += 1
        try:
            yield
        except tf.errors.OpError as error:
            if not isinstance(error, tf.errors.UnavailableError) or not self._is_waiting():
                with tf.device(self._host):
                    for counter in (*self._reached, *self._finished):
                        counter.assign(0)
                raise
            raise self._monitor.explain(self._begin_wait(), error) from None
        finally:
            self._running -= 1
            self._end_wait()

    def tick(self, elapsed: float, interrupted: bool) -> None:
        """Implements `watchdog.Watched`."""
        seen = self._read(self._finished) if self._running else None
        if seen is not None and seen == self._last_seen and self._is_waiting():
            self._begin_wait()
        else:
            self._end_wait()
        self._last_seen = seen

    def _is_waiting(self) -> bool:
        return max(self._read(self._reached)) > min(self._read(self._finished))

    def _read(self, counters: list[tf.Variable]) -> list[int]:
        with tf.device(self._host):
            return [int(counter.numpy()) for counter in counters]

    def _begin_wait(self) -> Wait:
        number = self._monitor.exchanges + 1
        if self._wait is None or self._wait.number != number:
            self._wait = Wait(_OPERATION, self._seconds, number=number, tag=None, signature="")
        self._monitor.device_wait = self._wait
        return self._wait

    def _end_wait(self) -> None:
        if self._monitor.device_wait is self._wait:
            self._monitor.device_wait = None
        self._wait = self._last_seen = None
