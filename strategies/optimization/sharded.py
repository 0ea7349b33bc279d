"""The update under `shard_optimizer=True`: reduce-scatter, update one shard, all-gather."""

import collections
import math
from collections.abc import Hashable, Sequence

import tensorflow as tf

from strategies.collectives import request
from strategies.collectives.bucketing import buckets
from strategies.optimization import fused, phases
from strategies.optimization.fused import Rule, Update
from strategies.replicas.context import ReplicaContext
from strategies.variables.sharded import as_shards, from_shards, shard_size


def update(replica: ReplicaContext, rule: Rule, updates: Sequence[Update], summed: bool) -> None:
    """Updates variables whose slots are `ShardedVariable`s.

    Args:
        replica: The replica in progress.
        rule: What to apply to its shard.
        updates: In the model's order.
        summed: Whether the dense gradients are summed already. Sparse ones must be.
    """
    groups = _groups(updates, replica.communicator.bytes_per_pack)
    # All gradients leave first, as they would in an all-reduce, while later ones are computed.
    with phases.next_phase(replica, [each.gradient for each in updates]):
        gradients = [_own_gradients(replica, group, summed) for group in groups]
    with phases.next_phase(replica, gradients):
        pairs = zip(groups, gradients, strict=True)
        shards = [_update_shard(replica, rule, group, gradient) for group, gradient in pairs]
    with phases.next_phase(replica, shards):
        for group, shard in zip(groups, shards, strict=True):
            _gather_weights(replica, group, shard)


def _groups(updates: Sequence[Update], limit: int) -> list[list[Update]]:
    """Last layer first. A variable that is worth an exchange of its own is not copied."""
    groups, sizes = [], collections.defaultdict[Hashable, dict[int, int]](dict)
    for position, each in reversed(list(enumerate(updates))):
        size = each.size * each.variable.dtype.size
        if size >= limit // 8 or isinstance(each.gradient, tf.IndexedSlices):
            groups.append([position])
        else:
            sizes[each.variable.dtype, each.decays][position] = size
    groups += [group for alike in sizes.values() for group in buckets(alike, limit)]
    return [[updates[i] for i in group] for group in sorted(groups, key=min, reverse=True)]


def _own_gradients(
    replica: ReplicaContext, group: Sequence[Update], summed: bool
) -> tf.Tensor | tf.IndexedSlices:
    if isinstance(group[0].gradient, tf.IndexedSlices):
        return _own_elements(replica, group[0])
    shards = fused.joined([as_shards(u.gradient, u.size, replica.count) for u in group], 1)
    if summed:
        return shards[replica.global_index]
    asked = request.scattering([shards], "gradient reduce_scatter")
    asked.is_gradient = True
    return replica.exchange(asked)[0]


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
    own, decays = fused.joined(weights, 1)[replica.global_index], group[0].decays
    is_large = sum(sizes) >= fused.LARGE
    if is_large and len(group) == 1 and not isinstance(gradient, tf.IndexedSlices):
        (own,) = rule.in_place(gradient, [own, *(slot.handle for (slot,) in columns)], decays)
    else:
        state = [own, *(fused.joined(list(map(fused.read, column))) for column in columns)]
        own, *slots = rule.on_values(gradient, state, decays, is_large)
        for column, value in zip(columns, slots, strict=True):
            fused.write_joined(column, value)
    own.set_shape([sum(sizes)])
    return own


def _gather_weights(replica: ReplicaContext, group: Sequence[Update], own: tf.Tensor) -> None:
    sizes = [shard_size(each.size, replica.count) for each in group]
    (shards,) = replica.exchange(request.stacking([own], "weight all_gather"))
    parts = [shards] if len(group) == 1 else tf.split(shards, sizes, 1)
    for each, part in zip(group, parts, strict=True):
        fused.write(each.variable, from_shards(part, each.variable.shape))
