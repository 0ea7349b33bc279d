"""The update under `shard_optimizer=True`: reduce-scatter, update one shard, all-gather."""

import collections
import math
from collections.abc import Hashable, Sequence

import tensorflow as tf

from strategies.collectives.bucketing import LARGE, buckets, joined
from strategies.optimization import fused, phases
from strategies.optimization.fused import Rule, Update
from strategies.placement import Partial, Partition, Replicate, Shard, redistribute
from strategies.replicas.context import ReplicaContext
from strategies.runtime.graphs import nbytes
from strategies.variables.sharded import as_shards, from_shards, shard_size


def update(replica: ReplicaContext, rule: Rule, updates: Sequence[Update], summed: bool) -> None:
    """Updates variables whose slots are `ShardedVariable`s.

    Args:
        replica: The replica in progress.
        rule: What to apply to its shard.
        updates: In the model's order.
        summed: Whether the dense gradients are summed already. Sparse ones must be.
    """
    limit = replica.communicator.bytes_per_pack
    groups = _groups(updates, limit)
    sizes = {i: sum(nbytes(each.variable) for each in group) for i, group in enumerate(groups)}
    exchanges = [[groups[position] for position in bucket] for bucket in buckets(sizes, limit)]
    # All gradients leave first, as they would in an all-reduce, while later ones are computed.
    with phases.next_phase(replica, [each.gradient for each in updates]):
        gradients = [own for bucket in exchanges for own in _own_gradients(replica, bucket, summed)]
    with phases.next_phase(replica, gradients):
        pairs = zip(groups, gradients, strict=True)
        shards = [_update_shard(replica, rule, group, gradient) for group, gradient in pairs]
    with phases.next_phase(replica, shards):
        for bucket in exchanges:
            own, shards = shards[: len(bucket)], shards[len(bucket) :]
            rows = [shard[None] for shard in own]
            gathered = redistribute(
                replica, rows, _sharded(replica), Replicate(), "weight all_gather"
            )
            for group, weights in zip(bucket, gathered, strict=True):
                _write_weights(group, weights, replica.count)


def _sharded(replica: ReplicaContext) -> Shard:
    """Returns the placement of a slot, once `as_shards` has given it a row for each replica."""
    return Shard(0, Partition.one_row_each(replica))


def _groups(updates: Sequence[Update], limit: int) -> list[list[Update]]:
    """Last layer first. Small variables are joined, and a large one is not copied."""
    groups, sizes = [], collections.defaultdict[Hashable, dict[int, int]](dict)
    for position, each in reversed(list(enumerate(updates))):
        size = nbytes(each.variable)
        if size >= limit // 8 or isinstance(each.gradient, tf.IndexedSlices):
            groups.append([position])
        else:
            sizes[each.variable.dtype, each.decays][position] = size
    groups += [group for alike in sizes.values() for group in buckets(alike, limit)]
    return [[updates[i] for i in group] for group in sorted(groups, key=min, reverse=True)]


def _own_gradients(
    replica: ReplicaContext, bucket: Sequence[Sequence[Update]], summed: bool
) -> list[tf.Tensor | tf.IndexedSlices]:
    """Returns this replica's shard of each group's summed gradient, after at most one exchange."""
    is_sparse = [isinstance(group[0].gradient, tf.IndexedSlices) for group in bucket]
    dense = [
        tf.concat([as_shards(each.gradient, each.size, replica.count) for each in group], 1)
        for group, sparse in zip(bucket, is_sparse, strict=True)
        if not sparse
    ]
    source, name = Replicate() if summed else Partial(), "gradient reduce_scatter"
    rows = redistribute(replica, dense, source, _sharded(replica), name, is_gradient=True)
    own = [tf.squeeze(row, 0) for row in rows]
    return [
        _own_elements(replica, group[0]) if sparse else own.pop(0)
        for group, sparse in zip(bucket, is_sparse, strict=True)
    ]


def _own_elements(replica: ReplicaContext, update: Update) -> tf.IndexedSlices:
    """The part of a sparse gradient that lies in this replica's shard. Repeats stay apart."""
    size, width = shard_size(update.size, replica.count), math.prod(update.variable.shape[1:])
    starts = tf.cast(update.gradient.indices, tf.int64) * width - replica.global_index * size
    places = starts[:, None] + tf.range(width, dtype=tf.int64)
    inside = (places >= 0) & (places < size)
    values = tf.reshape(update.gradient.values, [-1, width])
    return tf.IndexedSlices(values[inside], places[inside], tf.constant([size], tf.int64))


def _update_shard(
    replica: ReplicaContext,
    rule: Rule,
    group: Sequence[Update],
    gradient: tf.Tensor | tf.IndexedSlices,
) -> tf.Tensor:
    """Writes the slots, and returns this replica's part of the next weights."""
    sizes = [shard_size(each.size, replica.count) for each in group]
    weights = [as_shards(fused.read(each.variable), each.size, replica.count) for each in group]
    columns = [
        [slot.values[replica.index] for slot in column]
        for column in zip(*(each.slots for each in group), strict=True)
    ]
    own, decays = tf.concat(weights, 1)[replica.global_index], group[0].decays
    compiled = sum(sizes) >= LARGE and not isinstance(gradient, tf.IndexedSlices)
    if compiled and len(group) == 1:
        (own,) = rule.in_place(gradient, [own, *(slot.handle for (slot,) in columns)], decays)
    else:
        state = [own, *(joined(list(map(fused.read, column))) for column in columns)]
        own, *slots = rule.on_values(gradient, state, decays, compiled)
        for column, value in zip(columns, slots, strict=True):
            fused.write_joined(column, value)
    own.set_shape([sum(sizes)])
    return own


def _write_weights(group: Sequence[Update], shards: tf.Tensor, count: int) -> None:
    sizes = [shard_size(each.size, count) for each in group]
    parts = [shards] if len(group) == 1 else tf.split(shards, sizes, 1)
    for each, part in zip(group, parts, strict=True):
        fused.write(each.variable, from_shards(part, each.variable.shape))
