"""Rules for slices, gathers and scatters."""

from collections.abc import Hashable

import tensorflow as tf

from strategies.partitioning.rules.query import (
    Query,
    Split,
    by_labels,
    is_exactly,
    rule,
    with_entry,
)
from strategies.placement.partition import zero_unless


@rule("Slice")
def _slice(query: Query) -> Split | None:
    if query.position > 0:
        return None
    axis, begin, size = query.axis, query.sizes(1), query.sizes(2)
    whole = query.op.inputs[0].shape[axis]
    if not is_exactly(begin[axis], 0) or not (
        is_exactly(size[axis], -1) or is_exactly(size[axis], whole)
    ):
        return None
    return query.only_first(
        axis,
        lambda local: tf.slice(local, with_entry(begin, axis, 0), with_entry(size, axis, -1)),
    )


@rule("StridedSlice")
def _strided_slice(query: Query) -> Split | None:
    if query.position > 0:
        return None
    strides = query.constant(3)
    if query.rank == 1 and _takes_first_entry(query):
        # The gradient of `tf.recompute_grad` starts so, only to order its operations.
        return query.only_first(
            None, lambda local: zero_unless(query.partition.start == 0, local[:1])
        )

    def flags(name: str) -> list[bool]:
        return [bool(query.op.get_attr(f"{name}_mask") >> i & 1) for i in range(len(strides))]

    ellipsis, new, shrink, begin, end = map(
        flags, ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
    )
    skipped = query.rank - sum(not (e or n) for e, n in zip(ellipsis, new, strict=True))
    source = target = 0
    for i, stride in enumerate(strides):
        taken = skipped if ellipsis[i] else 0 if new[i] else 1
        if query.axis < source + taken:
            untouched = ellipsis[i] or (begin[i] and end[i] and stride == 1 and not shrink[i])
            return query.only_first(target + query.axis - source) if untouched else None
        source += taken
        target += skipped if ellipsis[i] else 1 if new[i] else not shrink[i]
    return query.only_first(target + query.axis - source)


def _takes_first_entry(query: Query) -> bool:
    """Returns whether the slice is `[:1]`, of floating-point numbers."""
    op = query.op
    masks = [op.get_attr(f"{n}_mask") for n in ("begin", "end", "ellipsis", "new_axis")]
    if (
        masks != [1, 0, 0, 0]
        or op.get_attr("shrink_axis_mask")
        or not op.inputs[0].dtype.is_floating
    ):
        return False
    return query.constant(2).tolist() == query.constant(3).tolist() == [1]


@rule("GatherV2")
def _gather(query: Query) -> Split | None:
    params, indices = (tensor.shape.rank for tensor in query.op.inputs[:2])
    (axis,), shared = query.axes(2, params), query.op.get_attr("batch_dims")
    if shared < 0 or (query.position, query.axis) == (0, axis):
        return None
    table: list[Hashable] = list(range(params))
    picks = [("index", position) for position in range(shared, indices)]
    output = [*table[:axis], *picks, *table[axis + 1 :]]
    return by_labels(query, [table, [*table[:shared], *picks]], output)


@rule("GatherNd")
def _gather_nd(query: Query) -> Split | None:
    picks_rows = query.position == 1 and query.axis < query.rank - 1
    return Split({1: query.axis}, query.axis) if picks_rows else None


@rule("ScatterNd UnsortedSegmentSum")
def _scatter_sum(query: Query) -> Split | None:
    op = query.op
    shared = op.inputs[0].shape.rank - 1 if op.type == "ScatterNd" else op.inputs[1].shape.rank
    if query.position > 1 or query.axis >= shared or op.outputs[0].dtype.is_bool:
        return None
    return Split({0: query.axis, 1: query.axis}, None)
