"""`MirroredVariable`: equal copies, kept equal by making every write the same on all of them."""

from typing import Any

import tensorflow as tf

from tfdist_values import _context, _tf
from tfdist_values._group import Aggregation
from tfdist_values._synced_variable import SyncedVariable, SyncedVariableSpec
from tfdist_values._writes import Effect, Target, Write

_FIRST = Aggregation.ONLY_FIRST_REPLICA


@_tf.type_spec_registry.register("tfdist_values.MirroredVariableSpec")
class MirroredVariableSpec(SyncedVariableSpec):
    """The type of a `MirroredVariable`.

    In an `input_signature` it stands for the one variable that it was taken from.

    Examples:
        >>> variable = MirroredVariable([tf.Variable(1.0), tf.Variable(1.0)])
        >>> spec = tf.type_spec_from_value(variable)
        >>> type(spec).__name__, spec.num_components
        ('MirroredVariableSpec', 2)
    """

    @property
    def value_type(self) -> type["MirroredVariable"]:
        return MirroredVariable


class MirroredVariable(SyncedVariable):
    """A variable with an equal copy on every replica. Reading it exchanges nothing.

    Outside a replica a write goes to every copy. In a replica it goes to that replica's copy,
    after the replicas' values are combined by `aggregation`. With NONE they are not combined, and
    it is up to the caller to write the same value everywhere.

    Args:
      variables: This worker's copies, which must already be equal.
      aggregation: How to combine the values that replicas write.
      group: Reaches the other replicas. By default `variables` are all that there are.
      strategy: The strategy that owns the variable.
      enable_packed_handle: Feed TPU computations one packed handle.

    Examples:
        >>> weight = MirroredVariable([tf.Variable(1.0), tf.Variable(1.0)])
        >>> _ = weight.assign_add(2.0)
        >>> [float(copy) for copy in weight.values]
        [3.0, 3.0]
    """

    _spec_class = MirroredVariableSpec
    _synchronization_kind = tf.VariableSynchronization.ON_WRITE

    def _write_outside_replica(self, write: Write) -> Any:
        return self._write_components(write, write.for_each_component(self))

    def _can_export(self, write: Write) -> bool:
        return write.effect is Effect.SET and _context.saving_every_copy()

    def _write_in_replica(self, write: Write) -> Any:
        if self._aggregation == Aggregation.NONE:
            return write.apply(self)
        # Checked on a lone replica too, so that a program does not first fail when it is scaled.
        self._check_combinable(write)
        if self._group.num_replicas > 1:
            write = self._combined(write.as_tensors(self.dtype))
        return self._result_of(write, [write.apply(self)])

    def _check_combinable(self, write: Write) -> None:
        same_elements = write.target in (Target.WHOLE, Target.SLICE)
        if self._aggregation != _FIRST and not same_elements and write.effect is not Effect.ADD:
            raise NotImplementedError(
                f"{write.method} in a replica has no meaning for {self.name!r}, whose aggregation "
                f"is {self._aggregation.name}: replicas may name different elements. Add or "
                "subtract instead, use aggregation ONLY_FIRST_REPLICA, or write outside "
                "strategy.run."
            )

    def _combined(self, write: Write) -> Write:
        """The one write that stands for those of all replicas."""
        combine = self._group.combine_in_replica
        if write.target is Target.ROWS:
            return write.replace(value=combine(self._aggregation, self._as_rows(write.value)))
        if write.target is Target.POINTS:
            return self._combined_points(write)
        if write.target is Target.BATCHED_ROWS:
            values = combine(_FIRST, write.value.values)
            indices = combine(_FIRST, tf.convert_to_tensor(write.value.indices))
            return write.replace(value=tf.IndexedSlices(values, indices))
        write = write.replace(value=combine(self._aggregation, write.value))
        if write.target is Target.SLICE:
            return write.replace(where=self._common_slice(write.where))
        return write

    def _as_rows(self, slices: tf.IndexedSlices) -> tf.IndexedSlices:
        """Scatters also take indices of any rank and a scalar value, which do not concatenate."""
        values, indices = slices.values, tf.convert_to_tensor(slices.indices)
        if indices.shape.rank != 1 or values.shape.rank in (0, None):
            row = tf.shape(self)[1:]
            values = tf.broadcast_to(values, tf.concat([tf.shape(indices), row], 0))
            values = tf.reshape(values, tf.concat([[tf.size(indices)], row], 0))
            indices = tf.reshape(indices, [-1])
        return tf.IndexedSlices(values, indices, slices.dense_shape)

    def _combined_points(self, write: Write) -> Write:
        points = tf.convert_to_tensor(write.where)
        if points.shape.rank == 1:
            # To these kernels a vector is a list of rows, not one point.
            points = points[:, tf.newaxis]
        count = tf.reduce_prod(tf.shape(points)[:-1])
        element = tf.shape(write.value)[tf.rank(points) - 1 :]
        updates = tf.reshape(write.value, tf.concat([[count], element], 0))
        points = tf.reshape(points, [count, points.shape[-1] or tf.shape(points)[-1]])

        def concatenate(aggregation: Aggregation, rows: tf.Tensor) -> tf.Tensor:
            slices = tf.IndexedSlices(rows, tf.range(count))
            return self._group.combine_in_replica(aggregation, slices).values

        # SUM concatenates without the scaling that MEAN applies.
        points = concatenate(_FIRST if self._aggregation == _FIRST else Aggregation.SUM, points)
        return write.replace(where=points, value=concatenate(self._aggregation, updates))

    def _common_slice(self, where: tuple[Any, ...]) -> list[tf.Tensor]:
        own = tf.stack([tf.cast(part, tf.int64) for part in where])
        first = self._group.combine_in_replica(_FIRST, own)
        if self._aggregation == _FIRST:
            return tf.unstack(first, 3)
        message = (
            f"Replicas assign to different slices of {self.name!r}, so their values have no "
            f"{self._aggregation.name}. Use scatter_add, or the same slice on every replica."
        )
        with tf.control_dependencies([tf.debugging.assert_equal(own, first, message)]):
            return tf.unstack(first, 3)
