"""`SyncOnReadVariable`: each replica keeps its own part, and a read from outside combines them."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfdist_values import _context, _tf
from tfdist_values._group import Aggregation
from tfdist_values._synced_variable import SyncedVariable, SyncedVariableSpec
from tfdist_values._writes import Effect, Write


@_tf.type_spec_registry.register("tfdist_values.SyncOnReadVariableSpec")
class SyncOnReadVariableSpec(SyncedVariableSpec):
    """The type of a `SyncOnReadVariable`.

    In an `input_signature` it stands for the one variable that it was taken from.

    Examples:
        >>> variable = SyncOnReadVariable([tf.Variable(1.0), tf.Variable(1.0)])
        >>> spec = tf.type_spec_from_value(variable)
        >>> type(spec).__name__, spec.num_components
        ('SyncOnReadVariableSpec', 2)
    """

    @property
    def value_type(self) -> type["SyncOnReadVariable"]:
        return SyncOnReadVariable


class SyncOnReadVariable(SyncedVariable):
    """A variable, such as a metric's total, that replicas update without any exchange.

    In a replica it is that replica's component. Outside, its value is all the components combined
    by `aggregation`, and a write changes that value as it would change a plain variable's.
    Under TensorFlow's `variable_sync_on_read_context` a replica reads the combined value too.
    Reading that value is a collective, which every worker must join.

    Args:
      variables: This worker's components.
      aggregation: How to combine the components. With NONE only a replica can read the variable.
      group: Reaches the other replicas. By default `variables` are all that there are.
      strategy: The strategy that owns the variable.
      enable_packed_handle: Feed TPU computations one packed handle.

    Examples:
        >>> parts = [tf.Variable(1), tf.Variable(2)]
        >>> int(SyncOnReadVariable(parts, aggregation=tf.VariableAggregation.SUM))
        3
    """

    _spec_class = SyncOnReadVariableSpec
    _synchronization_kind = tf.VariableSynchronization.ON_READ
    _is_used_in_replica = False  # Its group sets this.

    def _prepare(self) -> None:
        super()._prepare()
        self._group.before_use(self)

    def _reads_one_component(self) -> bool:
        if _context.saving_one_copy():
            return True
        in_replica = _context.current_replica() is not None or _context.enclosing_tpu_context()
        return bool(in_replica) and not _context.wants_totals()

    def _read_component(self) -> tf.Tensor:
        """The part of the replica in progress, even where a read would give the total."""
        return super()._read_variable_op()

    def _exports_all_handles(self) -> bool:
        # The mean of equal copies, like the first of them, is that copy.
        return self._aggregation in (Aggregation.MEAN, Aggregation.ONLY_FIRST_REPLICA)

    def _check_readable(self) -> None:
        if self._aggregation == Aggregation.NONE:
            raise ValueError(
                f"Sync-on-read variable {self.name!r} has aggregation NONE, so it has no value "
                "outside strategy.run. Create it with aggregation SUM, MEAN or "
                "ONLY_FIRST_REPLICA, or read the components from `.values`."
            )

    def _read_variable_op(self, no_copy: bool = False) -> tf.Tensor:
        if self._reads_one_component():
            return super()._read_variable_op(no_copy)
        self._check_readable()
        self._prepare()
        if not self._exports_all_handles():
            self._forbid_export()
        return self._group.read_total(self)

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        if self._reads_one_component():
            return super().sparse_read(indices, name)
        return tf.gather(self.value(), indices, name=name)

    def gather_nd(self, indices: Any, name: str | None = None) -> tf.Tensor:
        if self._reads_one_component():
            return super().gather_nd(indices, name)
        return tf.gather_nd(self.value(), indices, name=name)

    def _write_in_replica(self, write: Write) -> Any:
        if len(self._values) > 1 and self._exports_all_handles():
            self._forbid_export()
        return write.apply(self)

    def _write_outside_replica(self, write: Write) -> Any:
        parts: list[Write | None] = list(writes := write.for_each_component(self))
        if write.effect is Effect.OTHER and self._aggregation in (
            Aggregation.SUM,
            Aggregation.MEAN,
        ):
            # The maximum of a sum is not the sum of the maxima, so first collect the value.
            self.assign(self._group.read_total(self))
        for index, part in enumerate(writes):
            if self._holds_zero(index):
                parts[index] = part.map_value(tf.zeros_like) if part.effect is Effect.SET else None
        return self._write_components(write, parts)

    def _holds_zero(self, index: int) -> bool:
        """A sum is kept whole on the first replica: divided among all, integers would round."""
        return self._aggregation == Aggregation.SUM and self._group.first_replica + index > 0

    def _component_values(self, value: tf.Tensor) -> Sequence[tf.Tensor]:
        indices = range(len(self._values))
        return [tf.zeros_like(value) if self._holds_zero(index) else value for index in indices]

    def _value_to_save(self) -> tf.Tensor:
        self._check_readable()
        self._prepare()
        return self._group.read_for_saving(self)

    def _portable_state(self) -> tuple[Sequence[Any], dict[str, Any]]:
        values, options = super()._portable_state()
        if self._group.num_replicas > len(values) and self._aggregation != Aggregation.NONE:
            # The copy has no other workers, so it must carry their parts too.
            total = self._value_to_save()
            rest = tf.zeros_like(total) if self._aggregation == Aggregation.SUM else total
            values = [total] + [rest] * (len(values) - 1)
        return values, options
