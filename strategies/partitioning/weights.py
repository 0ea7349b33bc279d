"""Sharded weights in a traced step. Each is gathered for one operation, and then freed.

The step's read of such a weight is a placeholder, whose local tensor is the replica's shard. A
lookup in it, arithmetic on its elements and their sum all stay on the shards. For anything else the
weight is all-gathered, and its gradient is reduce-scattered as soon as the backward pass has it.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from strategies.partitioning import rules, sizes
from strategies.partitioning.global_tensor import GlobalTensor, Origin
from strategies.partitioning.plan import Plan
from strategies.placement import Partial, Partition, Replicate, Shard, redistribute
from strategies.placement.dealt import Dealt
from strategies.placement.partition import length
from strategies.replicas.gradients import is_recorded, record_operation
from strategies.runtime import allocator, graphs
from strategies.runtime.graphs import Rewired
from strategies.variables.gathered_weights import GatheredWeights
from strategies.variables.sharded_weight import ShardedWeight
from tfdist_values import _tf

_Create = Callable[[Sequence[tf.Tensor]], tf.Operation]
_WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
# The operations that take most of a step's time, by the position of their activations.
COSTLY = {
    **dict.fromkeys(("BatchMatMulV2", "BatchMatMulV3", "Einsum", "MatMul"), 0),
    **dict.fromkeys(("Conv2D", "Conv3D", "DepthwiseConv2dNative"), 0),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), 2),
}


@dataclasses.dataclass(eq=False)
class _Use:
    """An operation on a gathered weight, as its backward pass sees it.

    Attributes:
        wanted: The positions of the inputs whose gradients a tape may ask for.
        inputs: The inputs for the backward pass, if they have been gathered ahead of it.
    """

    op: tf.Operation
    wanted: list[int]
    inputs: list[tf.Tensor] | None = None


class ShardedWeights:
    """Follows the sharded weights through one trace of one replica's `view`.

    Attributes:
        latest_rows: The latest activation. Gathers wait for earlier ones, so as not to run ahead.
    """

    def __init__(self, view: Any) -> None:
        self._view, self._replica = view, view.replica
        self.latest_rows: list[tf.Tensor] = []
        self._rows_at_last_gather: list[tf.Tensor] = []
        self._reads: dict[int, list[tf.Tensor]] = {}
        # The handle of the weight that a local tensor is, but for its dtype.
        self._handles: dict[GlobalTensor, tf.Tensor] = {}
        self._uses: list[_Use] = []
        self._fetches_ahead = self._replica.strategy._fetches_ahead
        self._last_gradient: list[tf.Tensor] = []
        self._last_results: list[tf.Operation] = []

    def find(self, tensor: Any) -> GlobalTensor | None:
        """Returns what the replicas hold for a tensor, if that is dealt out like a weight."""
        value = self._view.find(tensor, Shard)
        return value if value and isinstance(value.placement.partition, Dealt) else None

    # The tracer's operations

    def on_handle(
        self, op_type: str, inputs: Sequence[tf.Tensor], create: _Create, is_global: bool
    ) -> Any:
        """Adds a read or a write of a shard. For any other use, it fills the weight's buffer."""
        weights = [_weight_of(self._view.graph, t) for t in inputs if t.dtype == tf.resource]
        if all(w is None or w in self._replica.state(GatheredWeights) for w in weights):
            return None
        weight, view = weights[0], self._view
        is_known = op_type in ("ReadVariableOp", "ResourceGather", "DisableCopyOnRead", *_WRITES)
        if weight is None or not is_known or (op_type == "ResourceGather" and not is_global):
            for each in weights:
                if each is not None:
                    self._replica.state(GatheredWeights).fill(each)
            return None
        shard = weight.shards._values[self._replica.index]
        partition = weight.shards.partition(self._replica)
        with view.internal():
            if op_type == "DisableCopyOnRead":
                return create([shard.handle])
            if op_type in _WRITES:
                own = self.own_rows(inputs[1], partition)
                return create([shard.handle, partition.padded(own)])
            # The caller reads this operation's attributes, and nothing uses its output.
            op = create([shard.handle, *(tf.zeros([0], ids.dtype) for ids in inputs[1:])])
            value = self._read(weight, partition)
            if op_type == "ReadVariableOp":
                return Rewired(op, outputs=[view.placeholder(value)])
            if op.get_attr("batch_dims"):
                view.retrace(Plan.WHOLE, "a gather from a variable with batch_dims")
            return Rewired(op, outputs=[self._look_up(value, inputs[1])])

    def on_shards(self, op_type: str, inputs: list[tf.Tensor], create: _Create) -> Any:
        """Adds an operation on dealt tensors that needs no gather, or else returns None."""
        view, values = self._view, list(map(self.find, inputs))
        if (first := next(filter(None, values), None)) is None:
            return None
        partition: Any = first.placement.partition  # type: ignore[union-attr]
        if op_type == "GatherV2" and values[0] in self._handles and not any(values[1:]):
            op = create(inputs)
            if op.get_attr("batch_dims") or sizes.constant(inputs[2]) != 0:
                return None
            view.place(op.outputs[0], view.find(self._look_up(first, inputs[1])))
            return op
        if rules.is_elementwise(op_type):
            if not all(
                v.placement.partition.layout == partition.layout if v else t.shape.rank == 0  # type: ignore[union-attr]
                for v, t in zip(values, inputs, strict=True)
            ):
                return None
            local = [v.local if v else view.shared(t) for v, t in zip(values, inputs, strict=True)]
            result = GlobalTensor(record_operation(create(local)).outputs[0], first.placement)
            if op_type in ("Cast", "Identity") and first in self._handles:
                self._handles[result] = self._handles[first]
        elif op_type == "L2Loss":
            result = GlobalTensor(tf.nn.l2_loss(first.local), Partial())
        elif op_type == "Sum" and create(inputs).outputs[0].shape.rank == 0:
            result = GlobalTensor(tf.reduce_sum(first.local), Partial())
        else:
            return None
        view.place((op := create(inputs)).outputs[0], result)
        return op

    def _read(self, weight: ShardedWeight, partition: Dealt) -> GlobalTensor:
        shard, handle = weight.shards._values[self._replica.index], weight.handle
        with _tf.record.stop_recording():
            # After a sparse update, TensorFlow would otherwise copy the shard for each read.
            tf.raw_ops.DisableCopyOnRead(resource=shard.handle)
            local = tf.identity(partition.unpadded(shard.value()))
        # A tape that watches the weight thereby follows the shard, whose gradient `tape.py` takes.
        _tf.record.record_operation("tfdist", [local], [handle], lambda _: [None])
        self._reads.setdefault(id(weight), []).append(local)
        self._handles[value := GlobalTensor(local, Shard(0, partition))] = handle
        return value

    def _look_up(self, table: GlobalTensor, ids: tf.Tensor) -> tf.Tensor:
        """Returns the placeholder of a table's rows. Their gradient is sparse, as on one device."""
        view, handle = self._view, self._handles[table]
        partition: Any = table.placement.partition  # type: ignore[union-attr]
        shape, dtype = partition.layout.shape, _weight_of(view.graph, handle).dtype
        if shard := view.shard(ids):
            own = view.rows(ids, shard)
        else:
            whole = view.whole(ids, "a lookup")
            flat = tf.reshape(whole, [-1])
            rows = Partition.even(self._replica, length(flat))
            own = rows.own(flat)
        with _tf.record.stop_recording(), graphs.not_colocated(self._replica.device):
            found = partition.look_up(table.local, own)

        def backward(grad: Any) -> list[tf.IndexedSlices]:
            values = tf.reshape(tf.cast(tf.convert_to_tensor(grad), dtype), [-1, *shape[1:]])
            return [tf.IndexedSlices(values, tf.reshape(own, [-1]), tf.constant(shape))]

        _tf.record.record_operation("tfdist", [found], [handle], backward)
        if shard:
            return view.placeholder(GlobalTensor(found, shard))
        (result,) = redistribute(self._replica, [found], Shard(0, rows), Replicate(), "a lookup")
        result = tf.reshape(
            result, tf.concat([tf.shape(whole), tf.constant(shape[1:], "int32")], 0)
        )
        result.set_shape(whole.shape.concatenate(shape[1:]))
        return view.placeholder(GlobalTensor(view.mark(result, Origin.BATCH), Replicate()))

    def own_rows(self, tensor: tf.Tensor, partition: Dealt) -> tf.Tensor:
        """Returns this replica's rows of a tensor that has a weight's shape."""
        if (value := self.find(tensor)) is not None:
            return value.local
        return partition.layout.own(self._view.whole(tensor), self._replica.global_index)

    # Gathering

    def whole(self, value: GlobalTensor) -> tf.Tensor:
        """All-gathers a weight, once the activations for the one before it are there."""
        allocator.trim_at_next_exchange()  # Tracing and optimising leave tens of MiB there.
        after, self._rows_at_last_gather = self._rows_at_last_gather, self.latest_rows
        with tf.control_dependencies(after if self._fetches_ahead else self.latest_rows):
            return self._gather(value)

    def _gather(self, value: GlobalTensor) -> tf.Tensor:
        partition: Any = value.placement.partition  # type: ignore[union-attr]
        with _tf.record.stop_recording():
            whole = partition.gather_any(value.local)
        handles = [self._handles[value]] if value in self._handles else []

        def backward(grad: Any) -> list[Any]:
            if isinstance(grad, tf.IndexedSlices) and handles:  # The optimizer must see it sparse.
                return [None, tf.cast(grad, _weight_of(self._view.graph, handles[0]).dtype)]
            with tf.control_dependencies(self._last_results):  # By then the weight is freed.
                self._last_gradient = [partition.sum_own(tf.convert_to_tensor(grad))]
            return [*self._last_gradient, *[None] * len(handles)]

        if is_recorded(value.local):
            order = self._replica.backward_order
            (whole,) = order.record([value.local, *handles], [whole], backward)
        return self._view.mark(whole, Origin.WEIGHTS, again=lambda: self._gather(value))

    def can_gather_again(self, op: tf.Operation) -> bool:
        """Returns whether a tape would otherwise keep a gathered weight for this operation."""
        has_weights = op.type in COSTLY and any(self._view.lineage(t).again for t in op.inputs)
        return has_weights and any(map(is_recorded, op.inputs))

    def record_use(self, op: tf.Operation) -> Sequence[tf.Tensor]:
        """Shows the tapes an operation whose backward pass is to gather its weights again."""
        earlier = self._uses[-1:] if self._fetches_ahead else []
        use = _Use(op, [i for i, tensor in enumerate(op.inputs) if is_recorded(tensor)])
        self._uses.append(use)

        def backward(*grads: Any) -> Sequence[Any]:
            grads = tuple(map(tf.convert_to_tensor, grads))
            with tf.control_dependencies([*grads, *self._last_gradient]):
                inputs, use.inputs = use.inputs or self._backward_inputs(use), None
            seen = Rewired(op, inputs=inputs, outputs=outputs)
            results = _tf.ops.get_gradient_function(op)(seen, *grads)
            if not self._fetches_ahead:
                self._last_results = graphs.producers([results[i] for i in use.wanted], op.graph)
            with tf.control_dependencies(grads):  # The next weight travels while this one is used.
                for each in earlier:
                    each.inputs = each.inputs or self._backward_inputs(each)
            return results

        outputs = self._replica.backward_order.record(list(op.inputs), op.outputs, backward)
        return outputs

    def _backward_inputs(self, use: _Use) -> list[tf.Tensor]:
        """Returns the inputs for an operation's gradient, and gathers the weights that it reads.

        The last operation keeps its weights, as the backward pass starts there. And the gradient
        of one factor of a product reads only the others, so a first layer's needs no weight.
        """
        inputs = list(use.op.inputs)
        if use is self._uses[-1]:
            return inputs
        for position, tensor in enumerate(inputs):
            again = self._view.lineage(tensor).again
            if again is not None and use.wanted != [position]:
                inputs[position] = again()
        return inputs

    # Gradients

    def reads(self, source: Any) -> list[tf.Tensor]:
        """Returns the local tensors through which a tape's source has been read, if sharded."""
        # A copy, as a backward pass that recomputes its forward pass reads the weight again.
        return list(self._reads.get(id(getattr(source, "_value", source)), ()))

    def end_backward_pass(self) -> None:
        """Forgets what was gathered ahead, as another backward pass may be under other tapes."""
        self._last_gradient, self._last_results = [], []
        for use in self._uses:
            use.inputs = None

    def gradient(self, source: Any, whole_part: Any, shard_parts: Sequence[Any]) -> GlobalTensor:
        """Returns a weight's gradient, given those of its handle and of its `reads`."""
        partition = getattr(source, "_value", source).shards.partition(self._replica)
        parts = [tf.convert_to_tensor(part) for part in shard_parts if part is not None]
        if isinstance(whole_part, tf.IndexedSlices):
            parts.append(partition.unpadded(tf.convert_to_tensor(partition.to_owners(whole_part))))
        elif whole_part is not None:
            parts.append(partition.sum_own(whole_part))
        local = tf.add_n(parts) if len(parts) > 1 else parts[0]
        local.set_shape(
            [partition.layout.rows_of(self._replica.global_index), *partition.layout.row_shape]
        )
        return GlobalTensor(local, Shard(0, partition))


def _weight_of(graph: Any, handle: tf.Tensor) -> Any:
    """Returns the sharded weight of whose buffer this is the handle, or else None."""
    if tf.is_symbolic_tensor(handle):
        handle = next((outer for outer, inner in graph.captures if inner is handle), None)
    return getattr(handle, "_tfdist_weight", lambda: None)()
