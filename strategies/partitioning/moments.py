"""The mean and variance of the global batch, for batch normalisation.

Each replica sums its deviations from its own mean, which stays accurate however far that mean is
from zero. One all-gather then pools those sums, and the backward pass takes one all-reduce.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from strategies.partitioning.plan import Plan
from strategies.partitioning.view import Scope, current_view
from strategies.placement import Partition, Replicate, Shard, redistribute
from strategies.placement.partition import zero_unless
from strategies.replicas.context import ReplicaContext, current_replica
from strategies.runtime.patching import Wrapper
from tfdist_values import _tf

_NAME = "batch-norm moments"


def of_global_batch(
    inputs: tf.Tensor,
    axes: Sequence[int],
    mask: Any = None,
    *,
    padding: float = 0.0,
    differentiates_mean: bool = False,
) -> tuple[tf.Tensor, tf.Tensor] | None:
    """Returns the mean and the variance over all replicas' rows, without the reduced axes.

    It returns None if `inputs` is the whole batch already.

    Args:
        inputs: The tensor as the running code sees it, in float32 or float64.
        axes: The axes to reduce.
        mask: Which places count. It has the shape of `inputs` without the last axis.
        padding: A number to add to the count of places, as Keras does under a mask.
        differentiates_mean: Whether the variance's gradient depends on the mean's. That only
            changes second derivatives.
    """
    replica, view = current_replica(), current_view()
    if replica is None or replica.count == 1 or replica.is_setting_up():
        return None
    axes = sorted(axis % inputs.shape.rank for axis in axes)
    options = axes, padding, differentiates_mean
    if view is None:
        return _pooled(replica, inputs, mask, True, *options)
    if view.region is not None:
        if view.lazy and not view.own_batches and not view.is_top_level():
            view.retrace(Plan.SPLIT_OPERATIONS, f"batch normalisation in a loop of {view.piece}")
        with view.internal():
            return _pooled(replica, inputs, mask, view.region.has_rows, *options)
    shard = view.shard(inputs) if view.is_tracing() and view.scope is Scope.GLOBAL else None
    if shard is None or shard.axis not in axes:
        return None
    local = view.rows(inputs, shard)
    mask = None if mask is None else view.rows(tf.convert_to_tensor(mask), shard, "a mask")
    with view.internal():
        return _pooled(replica, local, mask, shard.partition.has_rows, *options)


def _pooled(
    replica: ReplicaContext,
    inputs: tf.Tensor,
    mask: Any,
    has_rows: Any,
    axes: list[int],
    padding: float,
    differentiates_mean: bool,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns moments like weights: their gradient is the sum of the replicas' gradients."""
    keep = True if mask is None else tf.cast(mask, tf.bool)[..., None]
    with _tf.record.stop_recording():
        own = zero_unless(has_rows, _sums(tf.stop_gradient(inputs), keep, axes))
        rows = Shard(0, Partition.one_row_each(replica))
        (everyone,) = redistribute(replica, [own[None]], rows, Replicate(), _NAME)
        pooled, count = _joined(everyone, padding)
        pooled = tf.stop_gradient(pooled)
    name = replica.gradient_name(_NAME)

    @tf.custom_gradient
    def moments(inputs: tf.Tensor, pooled: tf.Tensor) -> tuple[tf.Tensor, Any]:
        def backward(grad: tf.Tensor) -> tuple[tf.Tensor, None]:
            (total,) = replica.for_gradient().differentiable_reduce("SUM", [grad], name)
            share = zero_unless(has_rows, tf.math.divide_no_nan(total, count))
            mean = result[0] if differentiates_mean else tf.stop_gradient(result[0])
            return zero_unless(keep, (ordered - mean) * (2 * share[1]) + share[0]), None

        return tf.identity(pooled), backward

    (ordered,) = replica.backward_order.through([inputs])
    (result,) = replica.backward_order.through([moments(ordered, pooled)])
    mean, variance = tf.unstack(tf.squeeze(result, [axis + 1 for axis in axes]), 2)
    return mean, variance


def _sums(inputs: tf.Tensor, keep: Any, axes: list[int]) -> tf.Tensor:
    """Stacks the count, the mean, and the sums of the deviations from it and of their squares."""

    def total(value: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(value, axes, keepdims=True)

    first = total(zero_unless(keep, inputs))
    if keep is True:
        count = tf.reduce_prod(tf.cast(tf.gather(tf.shape(inputs), axes), inputs.dtype))
    else:
        count = total(tf.cast(tf.broadcast_to(keep, tf.shape(inputs)), inputs.dtype))
    mean = tf.math.divide_no_nan(first, count)
    deviations = zero_unless(keep, inputs - mean)
    count = tf.broadcast_to(count, tf.shape(mean))
    result = tf.stack([count, mean, total(deviations), total(tf.square(deviations))])
    result.set_shape([4, *first.shape])
    return result


def _joined(everyone: tf.Tensor, padding: float) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the stacked mean and variance, and the count, given each replica's `_sums`."""
    counts, means, deviations, squares = tf.unstack(tf.cast(everyone, tf.float64), 4, axis=1)
    count = tf.reduce_sum(counts, 0) + padding
    mean = tf.math.divide_no_nan(tf.reduce_sum(counts * means + deviations, 0), count)
    shifts = means - mean
    squares = tf.reduce_sum(squares + shifts * (2 * deviations + counts * shifts), 0)
    pooled = tf.stack([mean, tf.maximum(tf.math.divide_no_nan(squares, count), 0)])
    return tf.cast(pooled, everyone.dtype), tf.cast(count, everyone.dtype)


def fused_batch_norm(
    original: Wrapper,
    x: tf.Tensor,
    scale: tf.Tensor,
    offset: tf.Tensor,
    mean: tf.Tensor,
    variance: tf.Tensor,
    **options: Any,
) -> Sequence[Any]:
    """Wraps the kernel behind Keras 2's batch normalisation, which would need the whole batch."""
    replica, view = current_replica(), current_view()
    is_sharded = view is not None and view.is_tracing() and view.shard(x) is not None
    if replica is None:
        return original(x, scale, offset, mean, variance, **options)
    has_own_rows = view is None or view.region is not None
    pools = has_own_rows and options["is_training"] and replica.strategy._sync_batch_norm
    if x.shape.rank is None or not (is_sharded or pools):
        return original(x, scale, offset, mean, variance, **options)
    channels = 1 if options["data_format"].startswith("NC") else x.shape.rank - 1
    axes = [axis for axis in range(x.shape.rank) if axis != channels]
    wide, used = tf.cast(x, scale.dtype), (mean, variance)
    if options["is_training"]:
        pooled = of_global_batch(wide, axes, differentiates_mean=True)
        if pooled is None:
            return original(x, scale, offset, mean, variance, **options)
        used, count = pooled, tf.cast(tf.size(x, tf.int64) // tf.size(scale, tf.int64), wide.dtype)
        if has_own_rows:
            count = zero_unless(getattr(view and view.region, "has_rows", True), count)
            (count,) = replica.reduce("SUM", [count], "batch-norm count")
        new = used[0], used[1] * (count / tf.maximum(count - 1, 1))
        factor = options["exponential_avg_factor"]
        pairs = zip((mean, variance), map(tf.stop_gradient, new), strict=True)
        mean, variance = (b if factor == 1 else (1 - factor) * a + factor * b for a, b in pairs)
    shape = [-1 if axis == channels else 1 for axis in range(x.shape.rank)]
    parameters = [tf.reshape(value, shape) for value in (*used, offset, scale)]
    result = tf.nn.batch_normalization(wide, *parameters, options["epsilon"])
    return tf.cast(result, x.dtype), mean, variance, None, None, None
