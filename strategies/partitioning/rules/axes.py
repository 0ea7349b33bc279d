"""Rules for operations that add, remove, reorder, join or extend axes."""

import numpy as np
import tensorflow as tf

from strategies.partitioning.rules.query import (
    Query,
    Split,
    after_removal,
    is_exactly,
    rule,
    with_entry,
)


@rule("Split")
def _split(query: Query) -> Split | None:
    return None if query.axis in query.axes(0) else Split({1: query.axis}, query.axis)


@rule("ConcatV2")
def _concat(query: Query) -> Split | None:
    parts = dict.fromkeys(range(len(query.op.inputs) - 1), query.axis)
    return None if query.axis in query.axes(-1) else Split(parts, query.axis)


def _after_insertion(query: Query, new_axis: int) -> int:
    return query.axis + (new_axis % (query.rank + 1) <= query.axis)


@rule("Pack")
def _pack(query: Query) -> Split | None:
    parts = dict.fromkeys(range(len(query.op.inputs)), query.axis)
    return Split(parts, _after_insertion(query, query.op.get_attr("axis")))


@rule("OneHot")
def _one_hot(query: Query) -> Split | None:
    return query.only_first(_after_insertion(query, query.op.get_attr("axis")))


@rule("ExpandDims")
def _expand_dims(query: Query) -> Split | None:
    return query.only_first(_after_insertion(query, query.constant(1).item()))


@rule("Unpack")
def _unpack(query: Query) -> Split | None:
    axis = query.op.get_attr("axis") % query.rank
    return None if axis == query.axis else query.only_first(after_removal(query, [axis]))


@rule("Squeeze")
def _squeeze(query: Query) -> Split | None:
    """With no axes given, a replica that has one row would lose that axis too."""
    ones = [axis for axis, size in enumerate(query.op.inputs[0].shape) if size == 1]
    axes = [axis % query.rank for axis in query.op.get_attr("squeeze_dims")] or ones
    if query.axis in axes:
        return None
    output = after_removal(query, axes)
    return query.only_first(output, lambda local: tf.squeeze(local, axes) if axes else local)


@rule("Transpose")
def _transpose(query: Query) -> Split | None:
    return query.only_first(query.axes(1).index(query.axis)) if query.position == 0 else None


@rule("MirrorPad Pad PadV2")
def _pad(query: Query) -> Split | None:
    if query.position > 0:
        return None
    known = tf.get_static_value(query.op.inputs[1], partial=True)
    unpadded = known is not None and np.array_equal(known[query.axis], [0, 0])
    return query.only_first(query.axis) if unpadded else None


@rule("Tile")
def _tile(query: Query) -> Split | None:
    once = query.position == 0 and is_exactly(query.sizes(1)[query.axis], 1)
    return query.only_first(query.axis) if once else None


@rule("BroadcastTo")
def _broadcast_to(query: Query) -> Split | None:
    if query.position > 0:
        return None
    shape = query.sizes(1)
    axis = query.axis + len(shape) - query.rank

    def broadcast(local: tf.Tensor) -> tf.Tensor:
        own = query.partition.local_length(shape[axis].value)
        return tf.broadcast_to(local, with_entry(shape, axis, own))

    return Split({0: query.axis}, axis, broadcast, length=shape[axis])
