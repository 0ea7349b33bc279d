"""All that a variable knows about the other replicas."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import tensorflow as tf

from tfdist_values import _context

Aggregation: TypeAlias = tf.VariableAggregation


class ReplicaGroup(Protocol):
    """The replicas, on all workers, that hold a component of a variable."""

    @property
    def num_replicas(self) -> int:
        """How many there are, over all workers."""

    @property
    def first_replica(self) -> int:
        """The global id of the replica that holds local component 0."""

    def combine_in_replica(self, aggregation: Aggregation, value: Any) -> Any:
        """Called by every replica: the sum, the mean or the first of their values.

        `tf.IndexedSlices` are concatenated in replica order, and repeated rows are not merged.
        They have one-dimensional indices, and may lack a `dense_shape`.
        """

    def combine(self, aggregation: Aggregation, values: Sequence[tf.Tensor]) -> tf.Tensor:
        """Outside a replica: one tensor over all workers, from one for each local component."""

    def read_total(self, variable: Any) -> tf.Tensor:
        """The value of a sync-on-read variable. Inside a replica, all replicas call this."""

    def read_for_saving(self, variable: Any) -> tf.Tensor:
        """`read_total` for a checkpoint, which one worker may be writing alone."""

    def before_use(self, variable: Any) -> None:
        """Called before a sync-on-read variable is read or written."""

    def writes_everywhere(self) -> bool:
        """Whether a write in a replica is one-time set-up, meant for every local component."""


class LocalGroup:
    """A group with no other worker. In a replica it uses the collectives of any strategy."""

    first_replica = 0

    def __init__(self, num_replicas: int) -> None:
        self.num_replicas = num_replicas

    def combine_in_replica(self, aggregation: Aggregation, value: Any) -> Any:
        context = tf.distribute.get_replica_context()
        if isinstance(value, tf.IndexedSlices):
            return self._combine_slices(context, aggregation, value)
        if aggregation == Aggregation.ONLY_FIRST_REPLICA:
            return context.all_gather(value[tf.newaxis], axis=0)[0]
        return context.all_reduce(aggregation.name, value)

    def _combine_slices(
        self,
        context: tf.distribute.ReplicaContext,
        aggregation: Aggregation,
        slices: tf.IndexedSlices,
    ) -> tf.IndexedSlices:
        rows = context.all_gather(slices.values, axis=0)
        indices = context.all_gather(slices.indices, axis=0)
        if aggregation == Aggregation.MEAN:
            rows /= self.num_replicas
        elif aggregation == Aggregation.ONLY_FIRST_REPLICA:
            count = self.combine_in_replica(aggregation, tf.size(slices.indices))
            rows, indices = rows[:count], indices[:count]
        return tf.IndexedSlices(rows, indices, slices.dense_shape)

    def combine(self, aggregation: Aggregation, values: Sequence[tf.Tensor]) -> tf.Tensor:
        if aggregation == Aggregation.ONLY_FIRST_REPLICA:
            return values[0]
        total = tf.add_n(list(values))
        return total / len(values) if aggregation == Aggregation.MEAN else total

    def read_total(self, variable: Any) -> tf.Tensor:
        if _context.wants_totals():
            return self.combine_in_replica(variable.aggregation, variable._read_component())
        values = []
        for component in variable._values:
            with tf.device(component.device):
                values.append(component.read_value())
        return self.combine(variable.aggregation, values)

    def read_for_saving(self, variable: Any) -> tf.Tensor:
        return self.read_total(variable)

    def before_use(self, variable: Any) -> None:
        pass

    def writes_everywhere(self) -> bool:
        return tf.executing_eagerly() and _under_init_scope()


def _under_init_scope() -> bool:
    # `tf.init_scope` turns eager execution on, but leaves the traced graph as the default one.
    return tf.compat.v1.get_default_graph().building_function
