"""Batch normalisation: over the global batch, or on request over each replica's own rows."""

from typing import Any

import keras
import tensorflow as tf

from strategies.keras_support.scope import distributed_replica
from strategies.partitioning.moments import of_global_batch
from strategies.replicas.context import CallState, ReplicaContext
from strategies.runtime import graphs
from strategies.runtime.patching import Wrapper
from tfdist_values import MirroredVariable


def is_synchronized(layer: Any) -> bool:
    """Returns whether a layer is to use the statistics of the global batch."""
    return layer.synchronized or getattr(tf.distribute.get_strategy(), "_sync_batch_norm", False)


def moments(original: Wrapper, self: keras.Layer, inputs: Any, mask: Any) -> Any:
    """Wraps the method that returns a batch's mean and variance."""
    replica = distributed_replica()
    if replica is None:
        return original(self, inputs, mask)
    has_own_rows = replica.view is None or replica.view.region is not None
    if is_synchronized(self) or not has_own_rows:
        pooled = of_global_batch(
            inputs,
            self._reduction_axes,
            mask,
            padding=0.0 if mask is None else keras.config.epsilon(),
            differentiates_mean=self.synchronized or mask is not None,
        )
        return pooled or original(self, inputs, mask)
    mean, variance = original(self, inputs, mask)
    if replica.is_top_level():
        count = tf.size(inputs) if mask is None else tf.math.count_nonzero(mask)
        _average_afterwards(
            self, tf.cast(count, tf.float32) * tf.cast(_has_rows(replica), tf.float32)
        )
    else:  # The count cannot leave a branch, and a function may not be traced again.
        _average_afterwards(self)
        graphs.on_each_call(lambda _: _average_afterwards(self))
    # In a custom loop a replica may be empty, and its NaN would reach the gradients.
    filled = tf.size(inputs) > 0
    return (
        tf.where(filled, mean, tf.cast(self.moving_mean, mean.dtype)),
        tf.where(filled, variance, tf.cast(self.moving_variance, variance.dtype)),
    )


def _has_rows(replica: ReplicaContext) -> Any:
    region = None if replica.view is None else replica.view.region
    return True if region is None else region.has_rows


def _average_afterwards(layer: keras.Layer, weight: Any = 1.0) -> None:
    """Each replica moves its own statistics, and one exchange at the end of the run joins them."""
    if (replica := distributed_replica()) is not None:
        replica.state(_MovingStatistics).layers[id(layer)] = (layer, weight)


class _MovingStatistics(CallState):
    """The layers whose statistics one replica has moved, each with the weight of its rows."""

    def __init__(self, replica: ReplicaContext) -> None:
        super().__init__(replica)
        self.layers: dict[int, tuple[keras.Layer, tf.Tensor]] = {}

    def finish(self) -> None:
        pairs = [
            (variable.value, weight)
            for layer, weight in self.layers.values()
            for variable in layer.non_trainable_weights
            if isinstance(variable.value, MirroredVariable)
        ]
        # The floor keeps the statistics of a layer that no replica had rows for.
        weights = [tf.cast(tf.maximum(weight, 1e-10), v.dtype) for v, weight in pairs]
        weighted = [v * weight for (v, _), weight in zip(pairs, weights, strict=True)]
        sums = self.replica.reduce("SUM", weighted + weights, "batch-norm statistics")
        for (variable, _), total, weight in zip(pairs, sums, sums[len(pairs) :], strict=False):
            variable.assign(total / weight, read_value=False)
