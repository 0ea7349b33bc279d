"""Joins the rows that each replica brings to a step into one global batch, without moving them.

The workers must trace at the same steps, and with the same knowledge of shapes. So before each
step they exchange their shapes, and what all of them know forms the trace's `Signature`.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.collectives.communicator import Communicator
from strategies.partitioning.batches import mark_whole
from strategies.partitioning.global_tensor import GlobalTensor
from strategies.partitioning.random.state import common_shape
from strategies.partitioning.view import GlobalView
from strategies.placement import Partition, Shard
from strategies.placement.partition import length
from tfdist_values import PerReplica, PerReplicaSpec

_Shape = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class Signature:
    """What all workers know about the replicas' rows. One trace serves each signature.

    Attributes:
        counts: For each leaf, each replica's number of rows, unless that varies between steps.
        widths: The rest of each leaf's shape.
        groups: For each leaf, the first one that has always had as many rows as it.
        uneven_widths: Whether the replicas' widths have ever differed in one step.
    """

    counts: tuple[tuple[int, ...] | None, ...]
    widths: tuple[_Shape, ...]
    groups: tuple[int, ...]
    uneven_widths: bool

    def relaxed(self, other: "Signature") -> "Signature":
        """Returns the most specific signature that covers both."""
        pairs = list(zip(self.groups, other.groups, strict=True))
        return Signature(
            self.counts if self.counts == other.counts else (None,) * len(self.counts),
            tuple(map(common_shape, self.widths, other.widths)),
            tuple(map(pairs.index, pairs)),
            self.uneven_widths or other.uneven_widths,
        )

    def whole_shapes(self) -> tuple[_Shape, ...]:
        """Returns the shapes that the leaves have on one device."""
        pairs = zip(self.counts, self.widths, strict=True)
        return tuple((sum(counts) if counts else None, *widths) for counts, widths in pairs)


class _Rows(PerReplica):
    """Shows a `tf.function` no more of its shapes than a signature holds."""

    def __init__(self, values: Sequence[Any], knows_rows: bool, widths: _Shape) -> None:
        super().__init__(values)
        specs = (_spec(value, value.shape[0] if knows_rows else None, widths) for value in values)
        self._known = PerReplicaSpec(*specs)

    @property
    def _type_spec(self) -> PerReplicaSpec:
        return self._known


def as_specified(leaves: Sequence[PerReplica], signature: Signature) -> list[PerReplica]:
    """Returns the leaves with types that depend on nothing that another worker lacks."""
    known = zip(leaves, signature.counts, signature.widths, strict=True)
    return [_Rows(leaf.values, counts is not None, widths) for leaf, counts, widths in known]


def compare(
    communicator: Communicator, leaves: Sequence[PerReplica], is_one_batch: bool
) -> tuple[list[PerReplica], Signature]:
    """Exchanges the shapes of eager leaves, and gives a replica with no rows a copy of another's.

    Args:
        communicator: The replicas.
        leaves: This worker's rows.
        is_one_batch: Whether a replica's leaves belong together, as a graph's nodes and edges do.
            It then gets a copy of all of them, and only if all of its own are empty.
    """
    mine = [[[v.dtype.name, *_shape(v)] for v in leaf.values] for leaf in leaves]
    by_worker = communicator.workers.gather_json("the shapes of the batch", mine)
    _check_types(by_worker)
    shapes = [[s[1:] for own in leaf for s in own] for leaf in zip(*by_worker, strict=True)]
    counts = tuple(tuple(shape[0] for shape in leaf) for leaf in shapes)
    has_any = list(map(any, zip(*counts, strict=True)))
    filled, widths = [], []
    for leaf, leaf_shapes, leaf_counts in zip(leaves, shapes, counts, strict=True):
        has_rows = has_any if is_one_batch else list(map(bool, leaf_counts))
        if any(has_rows) and not all(has_rows):
            copy = _copy_from(communicator, leaf, has_rows.index(True))
            pairs = zip(leaf.values, has_rows[communicator.first_replica :], strict=False)
            leaf = PerReplica([own if keeps else copy for own, keeps in pairs])
            leaf_shapes = list(itertools.compress(leaf_shapes, has_rows))
        filled.append(leaf)
        widths.append({tuple(shape[1:]) for shape in leaf_shapes})
    common = tuple(_common(each) for each in widths)
    uneven = any(len(each) > 1 for each in widths)
    return filled, Signature(counts, common, tuple(map(counts.index, counts)), uneven)


def of_symbolic(leaves: Sequence[PerReplica]) -> Signature:
    """Returns the signature of leaves in a traced loop, which cannot be compared beforehand."""
    widths = [_common({tuple(_shape(v)[1:]) for v in leaf.values}) for leaf in leaves]
    return Signature((None,) * len(leaves), tuple(widths), (0,) * len(leaves), False)


def from_own(
    view: GlobalView, leaves: Sequence[Any], counts: tf.Tensor | None, signature: Signature
) -> list[Any]:
    """Returns a replica's leaves as the step is to see them.

    `counts` has a row for each leaf and a column for each replica. It is None in a traced loop.
    """
    with view.internal():
        if counts is None:
            leaves, partition = _compare_in_graph(view, leaves)
            partitions = {0: partition}
        else:
            partitions = {
                group: Partition.of_counts(
                    view.replica, signature.counts[group] or counts[group], signature.uneven_widths
                )
                for group in dict.fromkeys(signature.groups)
            }
        view.partitions += partitions.values()
        pairs = zip(leaves, signature.groups, strict=True)
        return [_seen(view, leaf, partitions[group]) for leaf, group in pairs]


def _seen(view: GlobalView, leaf: Any, partition: Partition) -> Any:
    value = GlobalTensor(leaf, Shard(0, partition), extent=partition)
    if view.lazy and isinstance(leaf, tf.Tensor):
        return view.placeholder(value)
    whole = partition.gather_any(leaf)
    if isinstance(whole, tf.Tensor) and isinstance(partition.rows, int):
        whole.set_shape([partition.rows, *whole.shape[1:]])
    mark_whole(view, whole, partition)
    return whole if view.lazy else view.place(whole, value)


def _compare_in_graph(view: GlobalView, leaves: Sequence[Any]) -> tuple[list[Any], Partition]:
    """Does the work of `compare` with one all-gather. An empty replica copies the first row."""
    replica, dense = view.replica, [leaf for leaf in leaves if isinstance(leaf, tf.Tensor)]
    own = tf.stack([length(leaf) for leaf in leaves])[None]
    with tf.name_scope("rows"):
        firsts = [tf.stop_gradient(leaf[:1]) for leaf in dense]
        counts, *firsts = replica.gather([own, *firsts], 0, name="the shapes of the batch")
    problem = (
        "In a traced loop, all distributed arguments of a strategy.function must have the same "
        "number of rows. Call it from Python."
    )
    check = tf.raw_ops.Assert(
        condition=tf.reduce_all(counts == counts[:, :1]), data=[tf.constant(problem)]
    )
    with tf.control_dependencies([check]):
        counts = counts[:, 0]
    index, rows = replica.global_index, tf.reduce_sum(counts)
    has_rows = counts[index] > 0
    copied = tf.where(has_rows, 0, tf.minimum(rows, 1))
    start = tf.where(has_rows, tf.reduce_sum(counts[:index]), 0)
    pairs = zip(dense, firsts, strict=True)
    filled = {id(leaf): tf.concat([leaf, first[:copied]], 0) for leaf, first in pairs}
    partition = Partition(replica, rows, start, counts[index] + copied, has_rows)
    return [filled.get(id(leaf), leaf) for leaf in leaves], partition


def _check_types(by_worker: Sequence[Sequence[Sequence[Sequence[Any]]]]) -> None:
    kinds = [
        [sorted({f"{s[0]} of rank {len(s) - 1}" for s in leaf}) for leaf in w] for w in by_worker
    ]
    for worker, own in enumerate(kinds):
        if own != kinds[0] or any(len(leaf) > 1 for leaf in own):
            raise ValueError(
                f"The replicas' rows cannot be joined: worker 0 has {kinds[0]}, and worker "
                f"{worker} has {own}. Give every replica's tensors the same dtypes and ranks, even "
                "where they have no rows."
            )


def _common(shapes: set[_Shape]) -> _Shape:
    return tuple(each[0] if len(set(each)) == 1 else None for each in zip(*shapes, strict=True))


def _shape(value: Any) -> list[int | None]:
    """Leaves out the widths of a ragged or sparse value, which can be joined whatever they are."""
    if isinstance(value, tf.Tensor):
        return value.shape.as_list()
    return [int(length(value)) if tf.executing_eagerly() else None]


def _copy_from(communicator: Communicator, leaf: PerReplica, replica: int) -> Any:
    ends = list(itertools.accumulate(communicator.replicas_by_worker))
    worker = next(index for index, end in enumerate(ends) if replica < end)
    is_own = worker == communicator.workers.index
    value = leaf.values[replica - communicator.first_replica if is_own else 0]
    parts = tf.nest.flatten(value, expand_composites=True)
    arrays = [part._numpy() for part in parts]
    arrays = [np.asarray(array, object if isinstance(array, bytes) else None) for array in arrays]
    received = communicator.workers.broadcast_arrays("a batch to copy", arrays, worker)
    parts = [tf.constant(array, part.dtype) for array, part in zip(received, parts, strict=True)]
    return tf.nest.pack_sequence_as(_spec(value, None, ()), parts, expand_composites=True)


def _spec(value: Any, rows: int | None, widths: _Shape) -> tf.TypeSpec:
    if isinstance(value, tf.RaggedTensor):
        shape = [None] * (value.ragged_rank + 1) + value.flat_values.shape.as_list()[1:]
        return tf.RaggedTensorSpec(shape, value.dtype, value.ragged_rank, value.row_splits.dtype)
    if isinstance(value, tf.SparseTensor):
        return tf.SparseTensorSpec([None, *value.shape[1:]], value.dtype)
    return tf.TensorSpec([rows, *widths], value.dtype)
