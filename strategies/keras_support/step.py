"""What is known while one replica runs `train_step` or `test_step`."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from strategies import tracing
from strategies.inputs import layout
from strategies.keras_support.terms import Terms
from strategies.replicas.context import ReplicaContext, current_replica

_MODE = "keras step"
_row_counts: "weakref.WeakKeyDictionary[Any, dict[int, tf.Variable]]" = weakref.WeakKeyDictionary()


class Step:
    """In a step, Keras's losses and metrics have the value of the whole batch on every replica.

    Attributes:
        terms: Reads the user's own scalars in the same way.
    """

    def __init__(self, replica: ReplicaContext, model: Any, data: Any) -> None:
        self.replica, self.model = replica, model
        self.terms = Terms(replica.strategy, data)
        self._totals: tuple[Any, int, dict[int, tf.Tensor]] = (None, 0, {})
        self._total_rows: dict[Any, tf.Tensor] = {}
        # A variable, because a nested function's trace outlives this step's tensors.
        by_replica = _row_counts.setdefault(replica.strategy, {})
        if replica.index not in by_replica:
            host = replica.strategy._workers.host
            device = replica.device if "CPU" in replica.device else host
            by_replica[replica.index] = tracing.plain_variable(np.float64(0), device, "tfdist_rows")
        self._rows = by_replica[replica.index]
        batched = [v for v in tf.nest.flatten(data) if tf.is_tensor(v) and layout.has_rows(v)]
        rows = layout.count_rows(batched[0]) if batched else 1
        self._rows.assign(tf.cast(rows, tf.float64), read_value=False)

    def rows(self) -> tf.Tensor:
        return self._rows.value()

    def note_total_rows(self, total: tf.Tensor) -> None:
        """Saves `fraction` an exchange."""
        self._total_rows[self.place()] = total

    def fraction(self) -> tf.Tensor:
        """This replica's part of the batch's rows, as a float64."""
        place = self.place()
        if place not in self._total_rows:
            # Outside any branch or loop, which the other replicas may not enter.
            nested = tracing.in_control_flow()
            with tf.Graph.as_default(place) if nested else contextlib.nullcontext():
                (self._total_rows[place],) = self.replica.reduce("SUM", [self.rows()], "row count")
        return tf.math.divide_no_nan(self.rows(), self._total_rows[place])

    def keep_totals(self, totals: dict[int, tf.Tensor]) -> None:
        """Remembers the metric variables' totals, by the variables' ids."""
        if not tf.executing_eagerly():
            graph = tf.compat.v1.get_default_graph()
            self._totals = (graph, graph.num_operations(), totals)

    def unchanged_totals(self) -> dict[int, tf.Tensor]:
        """Returns them, unless something has been traced since that may write a variable."""
        graph, start, totals = self._totals
        if tf.executing_eagerly() or graph is not tf.compat.v1.get_default_graph():
            return {}
        return {} if tracing.writes_since(graph, start) else totals

    @staticmethod
    def place() -> Any:
        """Tensors can be reused where this is the same."""
        return None if tf.executing_eagerly() else tracing.function_graph()


@contextlib.contextmanager
def stepping(replica: ReplicaContext, model: Any, data: Any) -> Iterator[Step]:
    step = Step(replica, model, data)
    with replica.in_mode(_MODE, step), step.terms.recording():
        yield step


def current_step() -> Step | None:
    replica = current_replica()
    return None if replica is None else replica.modes.get(_MODE)
