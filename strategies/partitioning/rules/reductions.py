"""Rules for sums, means and other reductions."""

import tensorflow as tf

from strategies.partitioning import sizes
from strategies.partitioning.rules.query import Query, Split, after_removal, rule
from strategies.placement import Shard


@rule("All Any ArgMax ArgMin EuclideanNorm Max Mean Min Prod Sum")
def _reduction(query: Query) -> Split | None:
    if query.position > 0:
        return None
    op, axes = query.op, query.axes(1)
    keeps = not op.type.startswith("Arg") and op.get_attr("keep_dims")
    if query.axis not in axes:
        return query.only_first(query.axis if keeps else after_removal(query, axes))
    if op.type == "Sum":
        return query.only_first(None)
    is_mean = op.type == "Mean" and op.outputs[0].dtype.is_floating
    return _mean(query, axes, keeps) if is_mean else None


def _mean(query: Query, axes: list[int], keeps: bool) -> Split | None:
    """Sums first and divides afterwards, as the kernel does, so that a mean of ones is 1."""
    dtype = query.op.outputs[0].dtype
    wide = tf.float32 if dtype.size < 4 else dtype
    reduced: list[sizes.Size] = []

    def total(local: tf.Tensor) -> tf.Tensor:
        shard = Shard(query.axis, query.partition)
        shape = sizes.of_sharded(query.op.inputs[0].shape, local, shard)
        reduced.extend(shape[axis] for axis in sorted(set(axes)))
        return tf.reduce_sum(tf.cast(local, wide), axes, keeps)

    def divide(total: tf.Tensor) -> tf.Tensor:
        count = tf.convert_to_tensor(sizes.product(reduced, tf.int64).value, tf.int64)
        return tf.cast(total / tf.cast(count, wide), dtype)

    return query.only_first(None, total, divide)


@rule("L2Loss")
def _l2_loss(query: Query) -> Split | None:
    return query.only_first(None)
