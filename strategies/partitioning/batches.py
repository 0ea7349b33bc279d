"""Shards a global batch that every worker holds whole, which takes no exchange."""

import collections
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from strategies.cluster.devices import is_gpu
from strategies.collectives.communicator import Communicator
from strategies.inputs import gpu_prefetch
from strategies.partitioning.global_tensor import GlobalTensor, Origin
from strategies.partitioning.regions import tensors_with_rows
from strategies.partitioning.view import GlobalView, first_axis_of
from strategies.placement import Partition, Shard
from strategies.placement.partition import length
from tfdist_values import PerReplica, PerReplicaSpec


class _Slices(PerReplica):
    """Hides its sizes, which differ between workers, so that they all trace at the same steps."""

    @property
    def _type_spec(self) -> PerReplicaSpec:
        return PerReplicaSpec(*(tf.TensorSpec([None] * v.ndim, v.dtype) for v in self.values))


def slices_on_gpus(communicator: Communicator, batch: Any) -> list[PerReplica]:
    """Returns each leaf's slices on the GPUs, if an eager batch has rows for every GPU."""
    leaves = [leaf for leaf in tf.nest.flatten(batch) if leaf is not None]
    if not is_gpu(communicator.devices[0]) or not all(map(_is_eager, leaves)):
        return []
    if not gpu_prefetch.can_prefetch(communicator, list(map(tf.TensorSpec.from_tensor, leaves))):
        return []
    sizes = {leaf.shape[0] for leaf in leaves}
    if len(sizes) != 1 or min(sizes) < communicator.num_replicas:
        return []
    return [_Slices(gpu_prefetch.slices_on_gpus(leaf, communicator)) for leaf in leaves]


def _is_eager(leaf: Any) -> bool:
    return isinstance(leaf, tf.Tensor) and not tf.is_symbolic_tensor(leaf)


def from_whole(view: GlobalView, batch: Any, slices: Sequence[PerReplica]) -> Any:
    """Returns a batch as the step is to see it. `slices` is what `slices_on_gpus` has returned."""
    leaves = [leaf for leaf in tensors_with_rows(batch) if leaf.shape.rank]
    if not leaves:
        return batch
    # A leaf of another size, such as the edges beside a graph's nodes, is not sharded with these.
    sizes = [leaf.shape[0] for leaf in leaves]
    size = None if None in sizes else collections.Counter(sizes).most_common(1)[0][0]
    sharded = [leaf for leaf, own in zip(leaves, sizes, strict=True) if own == size]
    with view.internal(), tf.device(view.replica.host):
        rows, *others = map(length, sharded)
        if size is None and others:  # If they differ, the batch is one row, which all compute.
            rows = tf.where(tf.reduce_all(tf.equal(others, rows)), rows, 1)
        partition = Partition.even(view.replica, int(rows) if view.graph is None else rows)
        view.partitions.append(partition)
        seen = {}
        for position, leaf in enumerate(leaves if view.lazy else ()):
            is_sharded = any(leaf is other for other in sharded)
            if is_sharded and isinstance(leaf, tf.Tensor):
                own = partition.own(leaf)
                if slices:
                    own, shape = slices[position].values[view.replica.index], own.shape
                    own.set_shape(shape)
                seen[id(leaf)] = view.placeholder(GlobalTensor(own, Shard(0, partition), leaf))
            else:
                mark_whole(view, leaf, partition if is_sharded else None)
    return tf.nest.map_structure(lambda leaf: seen.get(id(leaf), leaf), batch)


def mark_whole(view: GlobalView, leaf: Any, partition: Partition | None) -> None:
    """Notes that every replica holds all of a leaf of the batch."""
    for part in tf.nest.flatten(leaf, expand_composites=True):
        view.mark(part, Origin.BATCH)
    view.mark(first_axis_of(leaf), Origin.BATCH, first_axis=partition)
