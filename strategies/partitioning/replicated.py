"""Adds the operations that every replica runs whole, and notes what their outputs come from."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from strategies.partitioning import rules, sparse_gradients
from strategies.partitioning.effects import calls_functions
from strategies.partitioning.global_tensor import GlobalTensor, Origin
from strategies.partitioning.random import slices
from strategies.partitioning.sharded import Create, ShardedOperations
from strategies.partitioning.view import GlobalView
from strategies.placement import Partition, Replicate
from strategies.replicas.gradients import record_operation
from strategies.runtime.graphs import Rewired
from strategies.runtime.patching import setting

# Their results may differ between replicas that give them the same inputs.
UNREPEATABLE = ("EagerPyFunc", "PyFunc", "RngReadAndSkip", "Timestamp")

_OwnRows = Callable[[Partition], tf.Tensor | None]


class ReplicatedOperations:
    """Runs operations on whole inputs, which may take an all-gather or an all-reduce first."""

    def __init__(self, view: GlobalView, sharded: ShardedOperations) -> None:
        self._view, self._sharded = view, sharded

    def add(self, op_type: str, seen: list[tf.Tensor], create: Create) -> Any:
        """Adds an operation, given its inputs as the step sees them."""
        view = self._view
        view.sum_together(seen)
        follows_gather = any(view.lineage(tensor).follows_gather for tensor in seen)
        with setting(view.report, is_consequence=follows_gather):
            inputs = [view.whole(tensor, op_type) for tensor in seen]
        op, lineages = create(inputs), list(map(view.lineage, inputs))
        origin = max((lineage.origin for lineage in lineages), default=Origin.WEIGHTS)
        recorded = inputs
        if sparse_gradients.may_look_up(op.op_def):
            recorded = [sparse_gradients.reported_once(view, tensor) for tensor in inputs]
        has_aliases = any(a is not b for a, b in zip(inputs, recorded, strict=True))
        view.calls_functions |= (calls := calls_functions(op.op_def))
        if has_aliases or calls:
            origin = max(origin, Origin.TOTAL)
        if slices.is_draw(op_type) and op_type != slices.KEY_FROM_SEED:
            self._mark_draw(op, seen)
        elif op_type == "Fill" and (shape := view.sizes(seen[0])) is not None and shape.size:
            view.mark(op.outputs[0], origin, first_axis=shape[0].partition)
        elif origin is not Origin.WEIGHTS:
            known = {
                "first_axis": self._first_axis(op, inputs),
                "own_rows": self._from_own_rows(op, inputs, create),
                "follows_gather": any(lineage.follows_gather for lineage in lineages),
            }
            for output in op.outputs:
                view.mark(output, origin, **known)
        elif any(each.again for each in lineages) and len(op.outputs) == 1 and not op._is_stateful:

            def again() -> tf.Tensor:
                pairs = zip(inputs, lineages, strict=True)
                anew = [lineage.again() if lineage.again else tensor for tensor, lineage in pairs]
                return record_operation(create(anew)).outputs[0]

            view.mark(op.outputs[0], origin, again=again)
        if op.outputs and _is_unrepeatable(op):
            self._take_from_first_replica(op)
        return Rewired(op, inputs=recorded) if has_aliases else op

    def _mark_draw(self, op: tf.Operation, seen: Sequence[tf.Tensor]) -> None:
        view, compiled = self._view, self._view.compiled
        takes_shape = bool(seen) and op.op_def.input_arg[0].name == "shape"
        shape = view.sizes(seen[0]) if takes_shape else None
        known: dict[str, Any] = {}
        if shape is not None and shape.ndim and shape.size:
            known["first_axis"] = shape[0].partition

            def own_rows(partition: Partition) -> tf.Tensor:
                return slices.rows_of(op, list(shape), *partition.bounds(shape[0].value), compiled)

            if slices.can_slice(op, compiled):
                known["own_rows"] = functools.cache(own_rows)
        for output in op.outputs:
            view.mark(output, Origin.BATCH, **known)

    def _first_axis(self, op: tf.Operation, inputs: Sequence[tf.Tensor]) -> Partition | None:
        view = self._view
        for index, tensor in enumerate(inputs):
            if partition := view.lineage(tensor).first_axis:
                split = rules.find(rules.Query(op, index, 0, partition, view.sizes))
                return partition if split is not None and split.output == 0 else None
        return None

    def _from_own_rows(
        self, op: tf.Operation, inputs: Sequence[tf.Tensor], create: Create
    ) -> _OwnRows | None:
        """Lets a replica apply an elementwise operation to just its own rows of a draw."""
        view = self._view
        drawn = [i for i, tensor in enumerate(inputs) if view.lineage(tensor).own_rows]
        if not drawn or not rules.is_elementwise(op.type):
            return None

        def own_rows(partition: Partition) -> tf.Tensor | None:
            split = rules.find(rules.Query(op, drawn[0], 0, partition, view.sizes))
            if split is None or split.output != 0:
                return None
            return self._sharded.local_outputs(op, split, partition, create)[0]

        return functools.cache(own_rows)

    def _take_from_first_replica(self, op: tf.Operation) -> None:
        view = self._view
        with view.at_top_level():
            firsts = view.replica.reduce("FIRST", op.outputs, op.type)
        for output, first in zip(op.outputs, firsts, strict=True):
            view.place(output, GlobalTensor(output, Replicate(), whole=first))


def _is_unrepeatable(op: tf.Operation) -> bool:
    if op.type in UNREPEATABLE:
        return True
    # `tf.raw_ops` draws with no seeds, unless it is given some.
    has_seeds = slices.is_draw(op.type) and "seed2" in op.node_def.attr
    return has_seeds and not op.get_attr("seed") and not op.get_attr("seed2")
