"""Gives a step its batch in the global view: from a whole batch, or from each replica's own."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from strategies.cluster.devices import is_gpu
from strategies.collectives.communicator import Communicator
from strategies.inputs import card_prefetch
from strategies.partitioning import partition as moves
from strategies.partitioning.partition import Partition
from strategies.partitioning.placements import Rows
from strategies.partitioning.regions import index_of, tensors_with_rows
from strategies.partitioning.view import GlobalView, Origin
from tfdist_values import PerReplica, PerReplicaSpec, select_replica

_Shape = tuple[int | None, ...]


class Sliced(NamedTuple):
    """A whole batch on the host, and each leaf's slices on the cards."""

    batch: Any
    slices: Sequence[Any]


class _Slices(PerReplica):
    """Hides its sizes, which differ between workers, so that they all trace at the same steps."""

    @property
    def _type_spec(self) -> PerReplicaSpec:
        return PerReplicaSpec(*(tf.TensorSpec([None] * v.ndim, v.dtype) for v in self.values))


def sliced(communicator: Communicator, batch: Any) -> Any:
    """Returns an eager batch as `Sliced` if all replicas are cards with rows, and else as it is."""
    leaves = [leaf for leaf in tf.nest.flatten(batch) if leaf is not None]
    if not is_gpu(communicator.devices[0]) or not all(map(_is_eager, leaves)):
        return batch
    if not card_prefetch.can_prefetch(communicator, list(map(tf.TensorSpec.from_tensor, leaves))):
        return batch
    sizes = {leaf.shape[0] for leaf in leaves}
    if len(sizes) != 1 or min(sizes) < communicator.num_replicas:
        return batch
    return Sliced(batch, [_Slices(card_prefetch.slices_on_cards(v, communicator)) for v in leaves])


def _is_eager(leaf: Any) -> bool:
    return isinstance(leaf, tf.Tensor) and not tf.is_symbolic_tensor(leaf)


def from_whole(view: GlobalView, batch: Any) -> Any:
    """For a batch that every replica has all of, which may be `Sliced`."""
    batch, slices = batch if isinstance(batch, Sliced) else (batch, ())
    leaves = [leaf for leaf in tensors_with_rows(batch) if leaf.shape.rank]
    if not leaves:
        return batch
    # A leaf of another size, such as the edges beside a graph's nodes, is not divided with these.
    sizes = [leaf.shape[0] for leaf in leaves]
    size = None if None in sizes else sizes[0]
    divided = [leaf for leaf, own in zip(leaves, sizes, strict=True) if own == size]
    with view.internal(), tf.device(view.replica.host):
        rows, *others = map(moves.length, divided)
        if size is None and others:  # If they differ, the batch is one row, which all compute.
            rows = tf.where(tf.reduce_all(tf.equal(others, rows)), rows, 1)
        partition = Partition.even(view.replica, int(rows) if view.graph is None else rows)
        view.partitions.append(partition)
        seen = {}
        for position, leaf in enumerate(leaves if view.lazy else ()):
            is_divided = any(leaf is other for other in divided)
            if is_divided and isinstance(leaf, tf.Tensor):
                own = partition.own(leaf)
                if slices:
                    slices[position].set_shape(own.shape)
                    own = slices[position]
                seen[id(leaf)] = view.stand_in(Rows(own, 0, partition, leaf))
            else:
                _mark_whole(view, leaf, partition if is_divided else None)
    return tf.nest.map_structure(lambda leaf: seen.get(id(leaf), leaf), batch)


def _mark_whole(view: GlobalView, leaf: Any, partition: Partition | None) -> None:
    for part in tf.nest.flatten(leaf, expand_composites=True):
        view.mark(part, Origin.BATCH)
    view.mark(index_of(leaf), Origin.BATCH, partition)


class Signature(NamedTuple):
    """What all workers know about the replicas' own batches. One trace serves each signature.

    Attributes:
        counts: For each leaf with rows, each replica's number of them, unless that varies.
        widths: The rest of each such leaf's shape.
        groups: For each, the first leaf that has always had as many rows as it.
        uneven_widths: Whether the replicas' widths have ever differed in one step.
    """

    counts: tuple[tuple[int, ...] | None, ...]
    widths: tuple[_Shape, ...]
    groups: tuple[int, ...]
    uneven_widths: bool

    @property
    def joins(self) -> bool:
        """Whether the batches are the parts of one, which one device could have been given."""
        return len(set(self.groups)) == 1 and not self.uneven_widths

    def relaxed(self, other: "Signature") -> "Signature":
        """The most specific signature that covers both."""
        pairs = list(zip(self.groups, other.groups, strict=True))
        same_counts = self.counts == other.counts
        return Signature(
            self.counts if same_counts else (None,) * len(self.counts),
            tuple(map(_common_shape, self.widths, other.widths)),
            tuple(map(pairs.index, pairs)),
            self.uneven_widths or other.uneven_widths,
        )


def _common_shape(a: _Shape, b: _Shape) -> _Shape:
    return tuple(n if n == m else None for n, m in zip(a, b, strict=True))


class OwnBatches(NamedTuple):
    """One step's input. `counts` has a row for each leaf, and a column for each replica."""

    batches: list[Any]
    counts: tf.Tensor
    signature: Signature


def compare(communicator: Communicator, element: Any) -> OwnBatches:
    """Exchanges the shapes of each replica's batch, and gives an empty replica a copy of one."""
    workers = communicator.workers
    batches = [select_replica(index, element) for index in range(len(communicator.devices))]
    mine = [[_shape(leaf) for leaf in tensors_with_rows(batch)] for batch in batches]
    by_worker = workers.gather_json("the shapes of the batch", mine)
    shapes = [replica for worker in by_worker for replica in worker]
    empty = [not any(shape[0] for shape in replica) for replica in shapes]
    if any(empty) and not all(empty):
        copy = _copy_from(communicator, batches, empty.index(False))
        own = empty[communicator.first_replica :]
        batches = [copy if is_empty else b for b, is_empty in zip(batches, own, strict=False)]
    counts = tuple(tuple(shape[0] for shape in leaf) for leaf in zip(*shapes, strict=True))
    filled = list(itertools.compress(shapes, [not e or all(empty) for e in empty]))
    by_leaf = [{tuple(shape[1:]) for shape in leaf} for leaf in zip(*filled, strict=True)]
    widths = tuple(
        tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*leaf, strict=True))
        for leaf in by_leaf
    )
    uneven = any(len(leaf) > 1 for leaf in by_leaf)
    signature = Signature(counts, widths, tuple(map(counts.index, counts)), uneven)
    return OwnBatches(batches, tf.constant(counts, tf.int32), signature)


def _shape(leaf: Any) -> list[int | None]:
    """A ragged or sparse leaf can be joined whatever its widths."""
    if isinstance(leaf, tf.Tensor):
        return leaf.shape.as_list()
    return [int(moves.length(leaf))]


def _copy_from(communicator: Communicator, batches: Sequence[Any], replica: int) -> Any:
    ends = list(itertools.accumulate(communicator.replicas_by_worker))
    worker = next(index for index, end in enumerate(ends) if replica < end)
    is_own = worker == communicator.workers.index
    batch = batches[replica - communicator.first_replica if is_own else 0]
    parts = tf.nest.flatten(batch, expand_composites=True)
    arrays = [part._numpy() for part in parts if part is not None]
    arrays = [np.asarray(array, object if isinstance(array, bytes) else None) for array in arrays]
    received = iter(communicator.workers.broadcast_arrays("a batch to copy", arrays, worker))
    parts = [None if part is None else tf.constant(next(received), part.dtype) for part in parts]
    return _packed_like(batch, parts)


def _packed_like(batch: Any, parts: Sequence[Any]) -> Any:
    specs = tf.nest.map_structure(lambda leaf: _spec(leaf, None, ()), batch)
    return tf.nest.pack_sequence_as(specs, parts, expand_composites=True)


def _spec(leaf: Any, rows: int | None, widths: _Shape) -> Any:
    if leaf is None:
        return None
    if isinstance(leaf, tf.RaggedTensor):
        shape = [None] * (leaf.ragged_rank + 1) + leaf.flat_values.shape.as_list()[1:]
        return tf.RaggedTensorSpec(shape, leaf.dtype, leaf.ragged_rank, leaf.row_splits.dtype)
    if isinstance(leaf, tf.SparseTensor):
        return tf.SparseTensorSpec([None, *leaf.shape[1:]], leaf.dtype)
    return tf.TensorSpec([rows, *widths] if leaf.shape.rank else [], leaf.dtype)


def specs(batch: Any, signature: Signature, replica: int) -> Any:
    """The types of one replica's batch, which depend on nothing that another worker lacks."""
    known = zip(signature.counts, signature.widths, strict=True)
    shapes = dict(zip(map(id, tensors_with_rows(batch)), known, strict=True))
    filled = [any(by_leaf) for by_leaf in zip(*(c or () for c in signature.counts), strict=False)]
    source = replica if not any(filled) or filled[replica] else filled.index(True)

    def spec(leaf: Any) -> Any:
        counts, widths = shapes.get(id(leaf), (None, ()))
        return _spec(leaf, None if counts is None else counts[source], widths)

    return tf.nest.map_structure(spec, batch)


def from_own(view: GlobalView, batch: Any, counts: tf.Tensor, signature: Signature) -> Any:
    """For a batch of which each replica has only its own rows."""
    view.own_batches, partitions = not signature.joins, {}
    with view.internal():
        for group in dict.fromkeys(signature.groups):
            known = signature.counts[group] or counts[group]
            partitions[group] = Partition.of_counts(view.replica, known, signature.uneven_widths)
        view.partitions += partitions.values()
        groups = iter(signature.groups)

        def seen(leaf: Any) -> Any:
            if not tensors_with_rows(leaf):
                return leaf
            partition = partitions[next(groups)]
            if view.lazy and isinstance(leaf, tf.Tensor):
                return view.stand_in(Rows(leaf, 0, partition))
            whole = partition.gather_any(leaf)
            if isinstance(whole, tf.Tensor) and isinstance(partition.rows, int):
                whole.set_shape([partition.rows, *whole.shape[1:]])
            _mark_whole(view, whole, partition)
            return whole if view.lazy else view.place(whole, Rows(leaf, 0, partition))

        return tf.nest.map_structure(seen, batch)
