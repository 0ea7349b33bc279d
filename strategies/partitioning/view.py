"""The global view: on every replica, the step is the one-device program on the whole batch.

In a trace, most tensors that the step sees are placeholders that are never computed. A
`GlobalTensor` says what the replicas hold instead of each. `tracer.py` keeps operations on those
local tensors where a rule allows it, and asks the view for the whole tensor where none does.
"""

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn, cast

import numpy as np
import tensorflow as tf

from strategies.partitioning import report, sizes
from strategies.partitioning.global_tensor import GlobalTensor, Lineage, Origin
from strategies.partitioning.pending_sums import PendingSums
from strategies.partitioning.plan import Plan, Retrace
from strategies.partitioning.summed import SummedVariables
from strategies.partitioning.weights import ShardedWeights
from strategies.placement import Partial, Partition, Replicate, Shard, redistribute
from strategies.placement.partition import length
from strategies.placement.redistribute import for_local_use, with_gradient
from strategies.replicas.context import ReplicaContext, current_replica
from strategies.replicas.gradients import is_recorded
from strategies.runtime import graphs, patching, user_code
from tfdist_values import _tf


class Scope(enum.Enum):
    """Whose code is running."""

    GLOBAL = enum.auto()  # The step's, on the whole batch.
    LOCAL = enum.auto()  # A layer's or function's, on this replica's rows.
    INTERNAL = enum.auto()  # This package's, or a backward pass.


class GlobalView:
    """One replica's state during one trace, or one eager call, of a step.

    Attributes:
        lazy: Whether there are placeholders. If not, every tensor that the step sees is whole.
        compiled: Whether one device would run the code in progress with XLA.
        partitions: Those of the batch's leaves.
        own_batches: Whether the replicas' batches cannot be joined into one.
        region: The partition of the rows on which local code is running.
        reduction: What a scalar of local code is over its rows: a "mean" or a "sum".
        draws_by_row: Whether all that local code draws at random has its rows first.
        piece: The layer or function that is running, for the report.
        splits: Whether whole tensors may be sharded again here. `whole_batch` turns it off.
        may_defer: Whether an optimizer's update may be traced later than it is asked for, so that
            the metrics' sums can travel with the gradients.
        checks_drift: Whether an optimizer is to compare the workers' weights now and again.
        deferred: Traces that update, and returns the sums of the tensors that it is given.
    """

    def __init__(self, replica: ReplicaContext, plan: Plan, compiled: bool = False) -> None:
        self.replica, self.plan, self.compiled = replica, plan, compiled
        self.graph: Any = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        self.lazy = self.graph is not None and plan not in (Plan.WHOLE, Plan.ALONE)
        self.splits = self.joins_others = plan is not Plan.ALONE
        self.scope, self.own_batches = Scope.GLOBAL, False
        self.partitions: list[Partition] = []
        self.region: Partition | None = None
        self.piece: str | None = None
        self.reduction, self.draws_by_row = "mean", False
        self.next_plan: tuple[Plan, str] | None = None
        self.report, self.summed = report.Report(), SummedVariables(self)
        self.sums, self.weights = PendingSums(self._all_reduce), ShardedWeights(self)
        self.local_variables: set[int] | None = None
        self.calls_functions, self.gradient_scale = False, 1
        self.may_defer = self.checks_drift = False
        self.deferred: Callable[[Sequence[tf.Tensor]], list[tf.Tensor]] | None = None
        # These hold their tensors, so that no id is used twice.
        self._placeholders: dict[int, tuple[Any, GlobalTensor | np.ndarray]] = {}
        self._lineages: dict[int, tuple[Any, Lineage]] = {}

    def trace_key(self) -> Hashable:
        """Returns what a nested function's trace depends on."""
        runs = [(p.rows, p.start, p.size, p.has_rows) for p in self.partitions if not self.graph]
        return (self.plan, self.scope, self.splits, self.compiled, self.own_batches, tuple(runs))

    def setting(self, **attributes: Any) -> contextlib.AbstractContextManager[None]:
        """Changes attributes of the view for a while."""
        return patching.setting(self, **attributes)

    def internal(self) -> contextlib.AbstractContextManager[None]:
        """Makes operations act on the very tensors that they are given, for a while."""
        return self.setting(scope=Scope.INTERNAL)

    @contextlib.contextmanager
    def at_top_level(self) -> Iterator[None]:
        """Adds operations outside any branch, and on the replica's device, as exchanges need."""
        graph, device = self.graph, self.replica.device
        place = tf.device(device) if graph is None else graphs.at_top_level(graph, device)
        with self.internal(), place:
            yield

    def is_tracing(self) -> bool:
        """Returns whether new operations join the step's own graph, and so may use placeholders."""
        return self.lazy and self.is_top_level()

    def is_top_level(self) -> bool:
        """Returns whether the step is outside its branches, loops and nested functions."""
        return self.graph is (None if tf.executing_eagerly() else tf.compat.v1.get_default_graph())

    def sees_own_batches(self) -> bool:
        """Returns whether every layer is to be called with the replica's own batch."""
        return self.own_batches and (not self.lazy or self.plan is Plan.SPLIT_LAYERS)

    def draws_apart(self) -> bool:
        """Returns whether each replica is to draw numbers of its own, for a batch of its own."""
        return self.own_batches and self.region is not None

    def retrace(self, plan: Plan, cause: str) -> NoReturn:
        """Gives up this trace, so that the step is traced again under another plan."""
        self.next_plan = (plan, cause + user_code.place())
        raise Retrace(cause)

    def check_reverse_mode(self, tensors: Sequence[tf.Tensor]) -> None:
        """Retraces under a `ForwardAccumulator`, whose tangents would not follow local tensors."""
        if self.lazy and _tf.pywrap_tfe.TFE_Py_PackJVPs(list(tensors))[0]:
            self.retrace(Plan.WHOLE, "forward-mode differentiation")

    def run_deferred(self, parts: Sequence[tf.Tensor] = ()) -> list[tf.Tensor]:
        """Traces the deferred update, if there is one. Only then it returns the sums of `parts`."""
        update, self.deferred = self.deferred, None
        if update is None:
            return []
        with (
            self.at_top_level(),
            self.setting(region=None),
            tf.control_dependencies(None),
            _tf.record.stop_recording(),
        ):
            return update(parts)

    # What is known about a tensor

    def is_placeholder(self, tensor: Any) -> bool:
        """Returns whether a tensor only stands for a value, and must never be computed."""
        return id(tensor) in self._placeholders

    def find(self, tensor: Any, placement: type = object) -> GlobalTensor | None:
        """Returns what the replicas hold for a tensor, if that has such a placement."""
        found = self._placeholders.get(id(tensor), (None, None))[1]
        is_match = isinstance(found, GlobalTensor) and isinstance(found.placement, placement)
        return cast(GlobalTensor, found) if is_match else None

    def shard(self, tensor: Any) -> Shard | None:
        """Returns a tensor's placement, if it is sharded in a way that the trace can follow."""
        placement = getattr(self.find(tensor), "placement", None)
        is_known = isinstance(placement, Shard) and placement.partition.rows is not None
        return placement if is_known else None

    def local(self, tensor: Any) -> Any:
        """Returns what this replica holds of a tensor."""
        found = self.find(tensor)
        return tensor if found is None else found.local

    def extent(self, tensor: Any) -> object:
        """Returns a sharded tensor's `GlobalTensor.extent`, or else a new one."""
        return getattr(self.find(tensor), "extent", None) or object()

    def is_size(self, tensor: Any) -> bool:
        """Returns whether a tensor was computed from the shape of a sharded one."""
        return self.is_placeholder(tensor) and self.find(tensor) is None

    def sizes(self, tensor: tf.Tensor) -> np.ndarray | None:
        """Returns the entries of a shape, as an array of `Size`, or None if they are not known."""
        if self.is_placeholder(tensor):
            return cast(Any, self._placeholders[id(tensor)][1]) if self.is_size(tensor) else None
        with self.internal():
            return sizes.of_tensor(tensor)

    def place(self, tensor: tf.Tensor, value: GlobalTensor | np.ndarray) -> tf.Tensor:
        """Makes `tensor` the placeholder of a global tensor, or of the entries of a shape."""
        self._placeholders[id(tensor)] = (tensor, value)
        self.sum_together([tensor])
        if self.shard(tensor):
            self.weights.latest_rows = [self.local(tensor)]
        return tensor

    def placeholder(self, value: GlobalTensor) -> tf.Tensor:
        """Returns a new placeholder for the step to see. Running it by mistake is an error."""
        shape, placement = value.local.shape, value.placement
        with self.internal():
            if layout := getattr(getattr(placement, "partition", None), "layout", None):
                shape = layout.shape
            elif isinstance(placement, Shard) and shape.rank is not None:
                lengths, partition = shape.as_list(), placement.partition
                own = lengths[placement.axis]
                is_known = own is not None and isinstance(partition.rows, int)
                lengths[placement.axis] = partition.whole_length(own) if is_known else None
                shape = tf.TensorShape(lengths)
            return self.place(tf.raw_ops.Placeholder(dtype=value.local.dtype, shape=shape), value)

    def lineage(self, tensor: Any) -> Lineage:
        """Returns what is known about a tensor that every replica computes whole."""
        return self._lineages.get(id(tensor), (None, Lineage()))[1]

    def mark(self, tensor: Any, origin: Origin, **known: Any) -> Any:
        """Notes the origin of a whole tensor and other fields of its `Lineage`, and returns it."""
        lineage = dataclasses.replace(self.lineage(tensor), origin=origin, **known)
        self._lineages[id(tensor)] = (tensor, lineage)
        return tensor

    def partition_for(self, value: Any) -> Partition:
        """Returns the partition by which to shard the first axis of a tensor."""
        if (shard := self.shard(value)) and shard.axis == 0:
            return shard.partition
        lineage = self.lineage(index := first_axis_of(value))
        if lineage.first_axis is not None:
            return lineage.first_axis
        with self.internal():
            rows = length(self.all_whole(value, "a layer's input"))
            rows = int(rows) if tf.executing_eagerly() else rows
            known = {p.rows: p for p in self.partitions if isinstance(p.rows, int)}
            found = known.get(rows) if isinstance(rows, int) else None
            partition = found or Partition.even(self.replica, rows)
            partition.is_of_batch = found is not None or lineage.origin is not Origin.TOTAL
        self.mark(index, lineage.origin, first_axis=partition)
        return partition

    # From one placement to another

    def whole(self, tensor: Any, cause: str | None = None) -> Any:
        """Returns the value of a tensor on every replica. A gather is reported with `cause`."""
        if not self.lazy or not self.is_placeholder(tensor):
            return tensor
        with self.at_top_level():
            if (value := self.find(tensor)) is None:
                return sizes.to_tensor(self.sizes(tensor), tensor.dtype)
            if self.weights.find(tensor):
                result = self.weights.whole(value)
            elif isinstance(value.placement, Shard):
                result = self._gather(tensor, value, value.placement, cause)
            elif isinstance(value.placement, Partial):
                total = [self.sums.total(value)]
                total = redistribute(
                    self.replica, [value.local], Partial(), Replicate(), results=total
                )
                result = self.mark(total[0], Origin.TOTAL)
            elif value.whole is None:
                return value.local
            else:
                result = with_gradient(self.replica, value.local, value.whole, lambda grad: grad)
                self.mark(result, Origin.BATCH)
        result.set_shape(tensor.shape)
        return result

    def all_whole(self, structure: Any, cause: str | None = None) -> Any:
        """Does `whole` for each tensor in a nest, and leaves the rest of it alone."""

        def convert(leaf: Any) -> Any:
            if isinstance(leaf, (tf.RaggedTensor, tf.SparseTensor, tf.IndexedSlices)):
                parts = [self.whole(t, cause) for t in tf.nest.flatten(leaf, True)]
                result = tf.nest.pack_sequence_as(leaf, parts, expand_composites=True)
                if isinstance(leaf, tf.SparseTensor):
                    result.set_shape(leaf.shape)
                return result
            return self.whole(leaf, cause)

        return tf.nest.map_structure(convert, structure)

    def shared(self, tensor: tf.Tensor, cause: str | None = None) -> tf.Tensor:
        """Returns the whole tensor, for use together with this replica's rows."""
        whole = self.whole(tensor, cause)
        if self.lazy and self.lineage(whole).origin is Origin.WEIGHTS:
            return whole
        with self.internal():
            return for_local_use(self.replica, whole)

    def rows(self, tensor: Any, shard: Shard, cause: str | None = None) -> Any:
        """Returns this replica's part of a tensor under `shard`, whatever its placement is."""
        value = self.find(tensor)
        if value is not None and value.placement == shard:
            if tensor.shape.rank is not None and self.lazy:  # The step may have set its shape.
                known = [None if i == shard.axis else size for i, size in enumerate(tensor.shape)]
                value.local.set_shape(known)
            return value.local
        if (own := self._own_rows(tensor, shard)) is not None:
            return own
        if isinstance(tensor, tf.Tensor):
            whole = self.shared(tensor, cause if value is None or value.whole is None else None)
        elif isinstance(whole := self.all_whole(tensor, cause), tf.RaggedTensor):
            whole = whole.with_flat_values(self.shared(whole.flat_values))
        elif is_recorded(whole.values):
            whole = whole.with_values(self.shared(whole.values))
        with self.internal():
            return redistribute(self.replica, [whole], Replicate(), shard)[0]

    def partial(self, tensor: tf.Tensor, cause: str | None = None) -> tf.Tensor:
        """Returns a tensor whose sum over the replicas is `tensor`, whatever its placement is."""
        if value := self.find(tensor, Partial):
            self.sums.discard(value)
            return value.local
        whole = self.shared(tensor, cause)
        with self.internal():
            return redistribute(self.replica, [whole], Replicate(), Partial())[0]

    def sum_together(self, tensors: Sequence[Any]) -> None:
        """Has the next all-reduce include those of the tensors that are partial sums."""
        for tensor in tensors:
            if value := self.find(tensor, Partial):
                self.sums.add(value)

    def _all_reduce(self, parts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return self.run_deferred(parts) or redistribute(
            self.replica, parts, Partial(), Replicate(), "sums over the batch"
        )

    def _own_rows(self, tensor: Any, shard: Shard) -> tf.Tensor | None:
        compute = self.lineage(tensor).own_rows
        if compute is None or shard.axis != 0 or is_recorded(tensor):
            return None
        with self.internal(), _tf.record.stop_recording():
            return compute(shard.partition)

    def _gather(
        self, tensor: tf.Tensor, value: GlobalTensor, shard: Shard, cause: str | None
    ) -> tf.Tensor:
        partition, is_known = shard.partition, value.whole is not None
        if cause is not None and partition.rows is not None and partition.is_of_batch:
            if self.own_batches and not self.sees_own_batches():
                self.retrace(Plan.SPLIT_LAYERS, cause)
            self.report.add(self.piece, cause, None if is_known else tensor)
        results = [value.whole] if is_known else None
        (result,) = redistribute(
            self.replica, [value.local], shard, Replicate(), "the whole batch", results=results
        )
        if partition.rows is None or partition.uneven_widths:
            return self.mark(result, Origin.BATCH if partition.uneven_widths else Origin.TOTAL)
        if not is_known:
            with _tf.record.stop_recording():  # A later use must get a gradient of its own.
                value.whole = tf.identity(result)
        first_axis = partition if shard.axis == 0 else None
        return self.mark(result, Origin.BATCH, first_axis=first_axis, follows_gather=bool(cause))


def first_axis_of(value: Any) -> tf.Tensor:
    """Returns the tensor that stands for a value's first axis, and that a cast leaves as it is."""
    if isinstance(value, tf.RaggedTensor):
        return value.row_splits
    return value.dense_shape if isinstance(value, tf.SparseTensor) else value


def current_view() -> GlobalView | None:
    """Returns the view of the replica in progress, if it is running a step in one."""
    replica = current_replica()
    return None if replica is None else cast(GlobalView | None, replica.view)
