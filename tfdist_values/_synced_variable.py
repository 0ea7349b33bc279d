"""What mirrored and sync-on-read variables have in common: which components a write must reach."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tfdist_values import _context, _tf
from tfdist_values._group import Aggregation, LocalGroup, ReplicaGroup
from tfdist_values._variable import DistributedVariable
from tfdist_values._variable_types import VariableSpecBase
from tfdist_values._write_result import WriteResult
from tfdist_values._writes import Write, WriteMethods


class SyncedVariableSpec(VariableSpecBase):
    def _constructor_options(self) -> dict[str, Any]:
        return {**self._options, "aggregation": self.aggregation}


class SyncedVariable(WriteMethods, DistributedVariable):
    """A distributed variable whose components together stand for one value."""

    _synchronization_kind: tf.VariableSynchronization

    def __init__(
        self,
        variables: Iterable[tf.Variable],
        *,
        aggregation: Aggregation = Aggregation.NONE,
        group: ReplicaGroup | None = None,
        strategy: tf.distribute.Strategy | None = None,
        enable_packed_handle: bool = False,
    ) -> None:
        super().__init__(variables, enable_packed_handle=enable_packed_handle)
        # By value, because tf.compat.v1 has an enum of its own.
        self._aggregation = Aggregation(getattr(aggregation, "value", aggregation))
        if self._aggregation == Aggregation.MEAN and not (
            self.dtype.is_floating or self.dtype.is_complex
        ):
            raise ValueError(
                f"Variable {self.name!r} is {self.dtype.name}, which cannot hold a mean. Give it "
                "a floating-point dtype, or aggregation SUM or ONLY_FIRST_REPLICA."
            )
        self._synchronization = self._synchronization_kind
        self._group = LocalGroup(len(self._values)) if group is None else group
        self._distribute_strategy = strategy
        for component in self._values:
            # Keras finds an optimizer's slots for a component through this.
            component._distributed_container = weakref.ref(self)

    def _options(self) -> dict[str, Any]:
        return {
            **super()._options(),
            "aggregation": self._aggregation,
            "group": self._group,
            "strategy": self._distribute_strategy,
        }

    def _portable_state(self) -> tuple[Sequence[Any], dict[str, Any]]:
        return self.values, {**self._options(), "group": None, "strategy": None}

    @property
    def distribute_strategy(self) -> tf.distribute.Strategy | None:
        """The strategy that created this variable."""
        return self._distribute_strategy

    def count_up_to(self, limit: int) -> tf.Tensor:
        before = self.read_value()
        # Counting on a scratch variable gives TensorFlow's own checks and OutOfRangeError.
        scratch = tf.raw_ops.VarHandleOp(
            dtype=self.dtype, shape=[], shared_name=_tf.context.anonymous_name()
        )
        tf.raw_ops.AssignVariableOp(resource=scratch, value=before)
        before = tf.raw_ops.ResourceCountUpTo(resource=scratch, limit=limit, T=self.dtype)
        with tf.control_dependencies([before]):
            self.assign_add(1)
        return before

    def _write(self, write: Write) -> Any:
        self._prepare()
        if _context.saving_one_copy():
            return write.apply(self)
        if _context.enclosing_tpu_context() is not None:
            # In a merge_call the value is already the same on every core.
            if tf.distribute.get_replica_context() is None or not tf.distribute.has_strategy():
                return write.apply(self)
            return self._write_in_replica(write)
        replica = _context.current_replica()
        if replica is None:
            return self._write_outside_replica(write)
        self._refuse_foreign_replica()
        if _context.in_update():
            return write.for_replica(replica).apply(self)
        if self._group.writes_everywhere():
            return self._write_outside_replica(write)
        return self._write_in_replica(write.for_replica(replica))

    def _write_in_replica(self, write: Write) -> Any:
        raise NotImplementedError

    def _write_outside_replica(self, write: Write) -> Any:
        raise NotImplementedError

    def _refuse_foreign_replica(self) -> None:
        foreign = self._own_replica() is None
        if self._distribute_strategy is None and tf.distribute.has_strategy():
            devices = tf.distribute.get_strategy().extended.worker_devices
            foreign = len(devices) != len(self._values)
        if foreign:
            raise ValueError(
                f"Variable {self.name!r} cannot be written in a replica of a strategy that did "
                "not create it: its copies would drift apart. Create it in the scope of the "
                "strategy that runs the step, or write it outside strategy.run."
            )

    def _write_components(self, write: Write, parts: Sequence[Write | None]) -> Any:
        """Applies each part of `write` on its component's device, skipping those that are None."""
        if not self._can_export(write):
            self._forbid_export()
        results = []
        for component, part in zip(self._values, parts, strict=True):
            if part is not None:
                with tf.device(component.device):
                    results.append(part.apply(component))
        return self._result_of(write, results)

    def _result_of(self, write: Write, results: Sequence[Any]) -> Any:
        """What a write returns: the whole variable, so that a chained write keeps the policy."""
        wants_value = write.keywords.get("read_value", True)
        if tf.executing_eagerly():
            return self if wants_value else None
        done = tf.group([getattr(result, "op", result) for result in results])
        return WriteResult(self, done) if wants_value else done

    def _can_export(self, write: Write) -> bool:
        """Whether `write` to every component stays right when loading makes them one variable."""
        return False

    def _forbid_export(self) -> None:
        """Keeps a trace that uses every component out of a SavedModel, which loads only one."""
        if self._group.num_replicas > 1 and tf.inside_function():
            remedy = (
                "Save it without EXPAND_DISTRIBUTED_VARIABLES."
                if _context.saving_every_copy()
                else "Save the tf.function itself, with an input_signature, so that it is traced "
                "for saving."
            )
            _tf.ops.get_default_graph().mark_as_unsaveable(
                f"This concrete function uses every replica's copy of {self.name!r}. {remedy}"
            )
