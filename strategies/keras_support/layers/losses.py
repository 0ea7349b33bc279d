"""In a custom loop, weighs every row and token of a Keras loss as one device does."""

from typing import Any

import tensorflow as tf
from keras.src.losses import loss as keras_loss

from strategies.keras_support.scope import distributed_replica
from strategies.runtime.patching import Wrapper


def reduce(
    original: Wrapper,
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: Any = None,
) -> Any:
    """Divides by the count of the whole batch. The replicas' results add up."""
    replica = distributed_replica()
    in_loop = replica is not None and replica.view is None and not replica.is_setting_up()
    if replica is None or not in_loop or reduction in (None, "none"):
        return original(values, sample_weight, mask, reduction, dtype)
    weighted = original(values, sample_weight, mask, None, dtype)
    if weighted.shape.rank == 0:
        return weighted
    total = tf.reduce_sum(weighted)
    if reduction == "sum":
        return total
    own = tf.cast(tf.reduce_sum(tf.cast(weighted, _wide(weighted.dtype))), tf.float64)
    counts = _counts(weighted, sample_weight, mask, reduction, replica.count)
    (sums,) = replica.reduce("SUM", [tf.stop_gradient(tf.stack(counts))], "loss count")
    return tf.cast(own * _scale(tf.unstack(tf.stop_gradient(sums))), total.dtype)


def _wide(dtype: tf.DType) -> tf.DType:
    return tf.float32 if dtype.size < 4 else dtype


def _counts(
    weighted: Any, sample_weight: Any, mask: Any, reduction: str, replicas: int
) -> list[tf.Tensor]:
    """The divisor, and under a mask all its places and its open ones. Each is to be summed."""

    def size(value: Any) -> tf.Tensor:
        return tf.cast(tf.size(value, out_type=tf.int64), tf.float64)

    if reduction != "mean_with_sample_weight":
        opened = [] if mask is None else [size(mask), tf.reduce_sum(tf.cast(mask, tf.float64))]
        return [size(weighted), *opened]
    weights = keras_loss.apply_mask(sample_weight, mask, "float32", reduction)
    if weights is None:
        return [size(weighted)]
    weights = tf.cast(weights, tf.float64)
    return [weights / replicas if weights.shape.rank == 0 else tf.reduce_sum(weights)]


def _scale(counts: list[tf.Tensor]) -> tf.Tensor:
    divisor, *mask = counts
    places, opened = mask or (tf.constant(1, tf.float64), 1)
    return tf.math.divide_no_nan(places, divisor * opened)
