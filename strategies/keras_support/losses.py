"""Weighs every row and token of a loss as one device does."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras.src.losses import loss as keras_loss

from strategies import tracing
from strategies.keras_support.ours import one_of_several
from strategies.keras_support.step import Step, current_step
from strategies.keras_support.terms import Parts, with_gradient_of


def reduce(
    original: Callable[..., Any],
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: Any = None,
) -> Any:
    """Divides by the count of the whole batch. In a custom loop, the replicas' results add up."""
    replica = one_of_several()
    if replica is None or reduction in (None, "none") or replica.is_setting_up():
        return original(values, sample_weight, mask, reduction, dtype)
    weighted = original(values, sample_weight, mask, None, dtype)
    if weighted.shape.rank == 0:
        return weighted
    step, total = current_step(), tf.reduce_sum(weighted)
    if reduction == "sum":
        return total
    own = tf.cast(tf.reduce_sum(tf.cast(weighted, _wide(weighted.dtype))), tf.float64)
    counts = _counts(weighted, sample_weight, mask, reduction, replica.num_replicas_in_sync)
    if tracing.in_control_flow():
        # The other replicas may not come this way, so this one must do without their counts.
        fraction = step.fraction() if step else 1 / replica.num_replicas_in_sync
        share = tf.cast(own * _scale(counts) * fraction, total.dtype)
        return step.terms.declare(share, "sum") if step else share
    extra = [own, step.rows()] if step else []
    (sums,) = replica.reduce("SUM", [tf.stop_gradient(tf.stack(counts + extra))], "loss count")
    sums = tf.unstack(tf.stop_gradient(sums))
    scale = _scale(sums[: len(counts)])
    share = tf.cast(own * scale, total.dtype)
    if step is None:
        return share
    step.note_total_rows(sums[-1])
    whole = with_gradient_of(tf.cast(sums[-2] * scale, total.dtype), share)
    return step.terms.declare(whole, "whole")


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


def unscale(original: Callable[..., Any], value: Any) -> Any:
    return value if current_step() else original(value)


def additional_loss(original: Callable[..., Any], model: Any, loss: Any) -> Any:
    step = current_step()
    if step is None:
        return original(model, loss)
    loss = tf.convert_to_tensor(loss)
    loss = loss if loss.dtype.is_floating else tf.cast(loss, keras.config.floatx())
    parts = whole_and_share(step, tf.reduce_sum(loss), as_loss=False)
    readings = zip(parts, ("whole", "sum"), strict=True)
    return tf.add_n(
        [step.terms.declare(*reading) for reading in readings if reading[0] is not None]
    )


def total_loss(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    loss, step = original(model, *args, **kwargs), current_step()
    if step is None or not is_float_scalar(loss) or step.terms.is_whole(loss):
        return loss
    whole, share = whole_and_share(step, loss, as_loss=True)
    if share is not None:
        (total,) = step.replica.reduce("SUM", [tf.stop_gradient(share)], "loss")
        whole = Parts(whole).plus(Parts(with_gradient_of(total, share))).whole
    return step.terms.declare(whole, "whole")


def gradient(
    original: Callable[..., Any], self: tf.GradientTape, target: Any, *args: Any, **kwargs: Any
) -> Any:
    """A custom `train_step` may take the gradient of a loss that it worked out itself."""
    step = current_step()
    if step and is_float_scalar(target) and not step.terms.is_whole(target) and self._tape:
        with self._ensure_recording():
            whole, share = whole_and_share(step, target, as_loss=True)
            target = Parts(whole).plus(Parts(share)).whole
    return original(self, target, *args, **kwargs)


def whole_and_share(step: Step, scalar: tf.Tensor, as_loss: bool) -> tuple[Any, Any]:
    """The one-device value is the first, plus the replicas' sum of the second. None is 0."""
    whole, mean, total = step.terms.split(scalar, as_loss, step.rows() > 0)
    if mean is not None:
        mean = mean * tf.cast(step.fraction(), mean.dtype)
    return whole, Parts(sum=mean).plus(Parts(sum=total)).sum


def is_float_scalar(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.shape.rank == 0 and value.dtype.is_floating
