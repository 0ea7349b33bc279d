"""Weighs each replica's compiled loss by its part of the batch.

Keras 2 averages the replicas' means, which is the batch's mean only if they have equally many
elements. Here each replica gives N times its part of that mean, and Keras then divides by N.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras.src.engine.compile_utils import LossesContainer
from tf_keras.src.utils import losses_utils

from strategies.keras_support.keras2.scope import is_distributed

_Reduction = tf_keras.losses.Reduction


def compiled_loss(
    original: Callable[..., Any],
    self: LossesContainer,
    y_true: Any,
    y_pred: Any,
    sample_weight: Any = None,
    regularization_losses: Sequence[tf.Tensor] | None = None,
) -> tf.Tensor | None:
    """Returns a loss whose sum over the replicas is that of one device."""
    in_replica = not tf.distribute.in_cross_replica_context()
    distributed = in_replica and is_distributed(tf.distribute.get_strategy())
    rows = _count_rows((y_true, y_pred)) if distributed else None
    if rows is None:
        return original(self, y_true, y_pred, sample_weight, regularization_losses)
    if not self._built:
        self.build(y_pred)
    (mean_rows,) = _means([rows])
    row_weight = tf.math.divide_no_nan(tf.cast(rows, tf.float64), mean_rows)

    # A copy, because another eager replica may run in the middle of the call.
    weighted = copy.copy(self)
    weighted._losses = [
        loss if loss is None else _WeightedLoss(loss, row_weight) for loss in self._losses
    ]
    weighted._per_output_metrics = [
        mean if mean is None else _EvenMean(mean, mean_rows) for mean in self._per_output_metrics
    ]
    weighted._total_loss_mean = _EvenMean(self._total_loss_mean, mean_rows)
    # Right for a penalty on weights, and for one that is a mean over rows.
    penalties = [_scaled(penalty, row_weight) for penalty in regularization_losses or ()]
    return original(weighted, y_true, y_pred, sample_weight, penalties)


class _WeightedLoss:
    """Stands in for one output's loss."""

    def __init__(self, loss: tf_keras.losses.Loss, row_weight: tf.Tensor) -> None:
        self._loss, self._row_weight, self.reduction = loss, row_weight, loss.reduction

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        loss = self._loss
        if self.reduction not in (_Reduction.AUTO, _Reduction.SUM_OVER_BATCH_SIZE):
            return loss(y_true, y_pred, sample_weight=sample_weight)
        if type(loss).__call__ is not tf_keras.losses.Loss.__call__:
            return _scaled(loss(y_true, y_pred, sample_weight=sample_weight), self._row_weight)
        autograph = tf.__internal__.autograph
        values = autograph.tf_convert(loss.call, autograph.control_status_ctx())(y_true, y_pred)
        masks = [m for m in map(losses_utils.get_mask, (y_pred, values)) if m is not None]
        mask = masks[0] & masks[-1] if masks else None
        weights = losses_utils.apply_mask(values, sample_weight, mask)
        terms = losses_utils.compute_weighted_loss(values, weights, _Reduction.NONE)
        if terms.shape.rank == 0:  # The user's function has reduced the replica's rows itself.
            return _scaled(terms, self._row_weight)
        if mask is None:
            (divisor,) = _means([tf.size(terms)])
        else:
            size, valid, total = _means(
                [tf.size(terms), tf.math.count_nonzero(mask), tf.size(mask)]
            )
            divisor = size * tf.math.divide_no_nan(valid, total)
        return _scaled(tf.reduce_sum(terms), tf.math.reciprocal_no_nan(divisor))


class _EvenMean:
    """Stands in for a loss's running mean. The values are weighted, so all replicas count alike."""

    def __init__(self, mean: tf_keras.metrics.Mean, mean_rows: tf.Tensor) -> None:
        self._mean, self._mean_rows = mean, mean_rows

    def update_state(self, value: tf.Tensor, sample_weight: tf.Tensor | None = None) -> None:
        rows = None if sample_weight is None else self._mean_rows
        self._mean.update_state(value, sample_weight=rows)


def _count_rows(batch: Any) -> tf.Tensor | None:
    for leaf in tf.nest.flatten(batch):
        if isinstance(leaf, tf.RaggedTensor):
            return leaf.nrows()
        if tf.is_tensor(leaf) and leaf.shape.rank != 0:
            return tf.shape(leaf)[0]
    return None


def _means(counts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Returns each count's mean over the replicas, in one exchange."""
    own = tf.stack([tf.cast(count, tf.float64) for count in counts])
    return tf.unstack(tf.distribute.get_replica_context().all_reduce("MEAN", own), len(counts))


def _scaled(value: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """A mean over no rows is NaN, and its factor is 0."""
    value = tf.convert_to_tensor(value)
    working = tf.float64 if value.dtype == tf.float64 else tf.float32
    product = tf.math.multiply_no_nan(tf.cast(value, working), tf.cast(factor, working))
    return tf.cast(product, value.dtype) if value.dtype.is_floating else product
