"""Adds the operations that run on each replica's local tensors."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from strategies.partitioning import kernels, linearity, rules, sizes
from strategies.partitioning.global_tensor import Formula, GlobalTensor, Origin
from strategies.partitioning.pending_sums import needs_exchange
from strategies.partitioning.plan import Plan
from strategies.partitioning.view import GlobalView
from strategies.partitioning.weights import COSTLY
from strategies.placement import Partial, Partition, Replicate, Shard
from strategies.placement.partition import zero_unless
from strategies.replicas.gradients import is_recorded, record_operation
from strategies.runtime.graphs import Rewired

# Adds the operation that the step has asked for, with these inputs.
Create: TypeAlias = Callable[[Sequence[tf.Tensor]], tf.Operation]

_EXTREMES = {"Max": "MAX", "Any": "MAX", "Min": "MIN", "All": "MIN"}
# By the position of the input of which they treat each element by itself.
_STATEFUL = {"CheckNumerics": 0, "LookupTableFindV2": 1, "ResourceGather": 1}
# A smaller random tensor may be a filter, which would only have to be gathered again. So is the
# product with a total, such as the tokens that all replicas have dispatched to an expert.
_LEAST_ELEMENTS = {Origin.BATCH: 1 << 10, Origin.TOTAL: 1 << 14}


class ShardedOperations:
    """The ways to run an operation without its whole inputs.

    Each `on_` method takes the operation on the placeholders. If it applies, it places that
    operation's outputs and returns True.
    """

    def __init__(self, view: GlobalView) -> None:
        self._view = view

    def is_worth_sharding(self, op_type: str, inputs: Sequence[tf.Tensor]) -> bool:
        """Returns whether a costly operation is given a whole batch, such as a GAN's noise."""
        view, position = self._view, COSTLY.get(op_type)
        if position is None or not view.splits or any(map(view.shard, inputs)):
            return False
        shape, lineage = inputs[position].shape, view.lineage(inputs[position])
        least = _LEAST_ELEMENTS.get(lineage.origin)
        if least is None or (shape.rank or 0) < 2:
            return False
        return lineage.first_axis is not None or (shape.num_elements() or least) >= least

    def stateful(self, op_type: str, inputs: list[tf.Tensor], create: Create) -> Any:
        """Adds a lookup or a check of sharded values, or returns None for any other operation.

        A stateful operation would run even on placeholders, so it is added only once.
        """
        view, position = self._view, _STATEFUL.get(op_type)
        if position is None or (shard := view.shard(inputs[position])) is None:
            return None
        if any(tensor.shape.rank != 0 for tensor in inputs[position + 1 :]):
            return None
        rest = [view.whole(tensor) for tensor in inputs[position + 1 :]]
        op = record_operation(create([*inputs[:position], view.local(inputs[position]), *rest]))
        if op.type == "ResourceGather" and op.get_attr("batch_dims"):
            view.retrace(Plan.WHOLE, "a gather from a variable with batch_dims")
        if op.type == "LookupTableFindV2":  # With a scalar default, each key has a scalar value.
            op.outputs[0].set_shape(op.inputs[position].shape)
        result = GlobalTensor(op.outputs[0], shard, extent=view.extent(inputs[position]))
        return Rewired(op, outputs=[view.placeholder(result)])

    def on_sizes(self, op: tf.Operation) -> bool:
        """Follows the shape of a sharded tensor, and what is computed from that."""
        view = self._view
        if op.type in sizes.SHAPES:
            shapes = [self._shape(tensor) for tensor in op.inputs]
            if op.type == "Size" and shapes[0] is not None:
                shapes = [sizes.array(sizes.product(list(shapes[0]), op.outputs[0].dtype))]
            results = None if any(shape is None for shape in shapes) else shapes
        elif op.type in sizes.OPERATIONS and any(map(view.is_size, op.inputs)):
            results = sizes.evaluate(op, view.sizes)
        else:
            return False
        for output, entries in zip(op.outputs, results or (), strict=False):
            dtype = output.dtype
            cast = [entry.cast(dtype) for entry in entries.flat]
            view.place(output, sizes.array(cast if entries.ndim else cast[0]))
        return results is not None

    def on_rows(self, op: tf.Operation, create: Create) -> bool:
        """Runs an operation on each replica's rows, if it has a rule for that."""
        view = self._view
        shards = {i: shard for i, t in enumerate(op.inputs) if (shard := view.shard(t))}
        is_whole = self.is_worth_sharding(op.type, op.inputs)
        if is_whole:
            shards[COSTLY[op.type]] = Shard(0, view.partition_for(op.inputs[COSTLY[op.type]]))

        def is_at_hand(index: int) -> bool:  # Then it can be sharded in any other way for little.
            is_whole = getattr(view.find(op.inputs[index]), "whole", None) is not None
            return is_whole or not shards[index].partition.is_of_batch

        for index in sorted(shards, key=is_at_hand):
            shard, extent = shards[index], view.extent(op.inputs[index])
            query = rules.Query(op, index, shard.axis, shard.partition, view.sizes, extent)
            split = rules.find(query)
            if split is not None and not (is_whole and split.output != 0):
                results = self.local_outputs(op, split, shard.partition, create)
                for output, result in zip(op.outputs, results, strict=True):
                    view.place(output, self._result(result, split, query))
                return True
            if op.type in _EXTREMES and index == 0 and not is_recorded(view.local(op.inputs[0])):
                return self._extreme(op, shard, create)
        return False

    def on_sums(self, op: tf.Operation, create: Create) -> bool:
        """Puts off the all-reduce of partial sums, if the operation is linear in them."""
        view = self._view
        if any(view.find(tensor, Shard) for tensor in op.inputs):
            return False
        for index, tensor in enumerate(op.inputs):
            value = view.find(tensor, Partial)
            if value is None or not (linear := linearity.linear_inputs(op, index)):
                continue
            view.sum_together([t for i, t in enumerate(op.inputs) if i not in linear])
            factors = {
                i: view.whole(t, op.type) for i, t in enumerate(op.inputs) if i not in linear
            }
            # A factor that comes from the batch may be 0 or infinite, and the parts then NaN.
            is_safe = all(view.lineage(t).origin is Origin.WEIGHTS for t in factors.values())
            # With uneven widths, a factor that comes from a shape fits only this replica's part.
            if not view.own_batches and not (is_safe and needs_exchange(value)):
                continue
            inputs = [factors.get(i, tensor) for i, tensor in enumerate(op.inputs)]
            sources = [view.find(t, Partial) or view.whole(t) for t in inputs]
            parts = [
                view.partial(t) if i in linear else view.shared(t) for i, t in enumerate(inputs)
            ]
            formula = Formula(lambda *totals: create(totals).outputs[0], sources)
            result = record_operation(create(parts)).outputs[0]
            view.place(op.outputs[0], self._partial(result, formula))
            return True
        return False

    def local_outputs(
        self, op: tf.Operation, split: rules.Split, partition: Partition, create: Create
    ) -> Sequence[tf.Tensor]:
        """Computes this replica's part of an operation's outputs, as a rule has said."""
        view = self._view
        view.sum_together(op.inputs)

        def local(index: int) -> tf.Tensor:
            if index == 0 and split.shape is not None:
                return split.shape()
            if index in split.inputs:
                return view.rows(op.inputs[index], Shard(split.inputs[index], partition), op.type)
            return view.shared(op.inputs[index], op.type)

        if split.build is not None:
            return [split.build(local(0))]
        return kernels.outputs(view, op, [local(i) for i in range(len(op.inputs))], create)

    def _result(self, local: tf.Tensor, split: rules.Split, query: rules.Query) -> GlobalTensor:
        partition = query.partition
        if split.output is not None:
            extent = query.extent if split.length is None else split.length.extent or object()
            return GlobalTensor(local, Shard(split.output, partition), extent=extent)
        own = GlobalTensor(zero_unless(partition.has_rows, local), Partial())
        if split.finish is None:
            return own
        return self._partial(split.finish(own.local), Formula(split.finish, [own]))

    def _partial(self, local: tf.Tensor, formula: Formula) -> GlobalTensor:
        """Batches that cannot be joined have no one-device formula."""
        return GlobalTensor(local, Partial(), formula=None if self._view.own_batches else formula)

    def _shape(self, tensor: tf.Tensor) -> Any:
        view = self._view
        if (shard := view.shard(tensor)) and tensor.shape.rank is not None:
            local, extent = view.local(tensor), view.extent(tensor)
            return sizes.array(sizes.of_sharded(tensor.shape, local, shard, extent))
        if view.is_size(tensor) or view.find(tensor, Shard):
            return None
        return sizes.of_tensor(tf.shape(view.local(tensor)))

    def _extreme(self, op: tf.Operation, shard: Shard, create: Create) -> bool:
        """Takes a maximum or minimum over the rows. Its gradient would need all equal entries."""
        view, axes = self._view, sizes.constant(op.inputs[1])
        if axes is None or op.inputs[0].shape.rank is None:
            return False
        rows = shard.partition.without_copy(view.local(op.inputs[0]), shard.axis)
        own = create([rows, tf.constant(axes, op.inputs[1].dtype)])
        with view.at_top_level():
            (result,) = view.replica.reduce(_EXTREMES[op.type], own.outputs, "extreme of the batch")
        view.place(op.outputs[0], GlobalTensor(view.mark(result, Origin.TOTAL), Replicate()))
        return True
