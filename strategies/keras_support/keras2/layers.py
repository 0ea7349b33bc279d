"""Keras 2's batch normalisation, recurrent layers and losses under our strategies."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_keras

from strategies.keras_support.keras2.scope import is_distributed
from strategies.keras_support.layers.batch_norm import is_synchronized
from strategies.partitioning import regions
from strategies.partitioning.moments import of_global_batch
from strategies.partitioning.view import current_view

_layers = tf_keras.layers
_RECURRENT = (_layers.GRU, _layers.LSTM, _layers.SimpleRNN)


def call_layer(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a layer on each replica's own rows, if it has a loop or is to keep to those rows."""
    view, call = current_view(), functools.partial(original, self)
    if view is None or view.region is not None:
        return call(*args, **kwargs)
    with view.setting(piece=f"{type(self).__name__} {self.name!r}", reduction="mean"):
        tensors = regions.tensors_with_rows((args, kwargs))
        has_rows = bool(tensors) and regions.is_of_the_batch(view, tensors[0])
        is_region = view.sees_own_batches() or (has_rows and _is_region(self))
        if not (is_region and regions.can_enter(view)):
            return call(*args, **kwargs)
        with view.setting(draws_by_row=isinstance(self, _layers.RNN)):
            return regions.on_own_rows(view, call, args, kwargs, all_have_rows=True)


def _is_region(layer: Any) -> bool:
    if layer.activity_regularizer is not None:
        return False
    if type(layer) is _layers.BatchNormalization:
        return 0 not in tf.nest.flatten(layer.axis) and not is_synchronized(layer)
    if type(layer) not in _RECURRENT or layer.stateful or layer.time_major:
        return False
    functions = [getattr(layer, name, None) for name in ("activation", "recurrent_activation")]
    return all(f is None or f.__module__.startswith("tf_keras.") for f in functions)


def add_loss(original: Callable[..., Any], self: Any, losses: Any, **kwargs: Any) -> Any:
    """Gives a loss that a layer has computed from one replica's rows its place in the whole."""
    view = current_view()
    if view is not None and (region := view.region) is not None:
        losses = regions.map_tensors(lambda loss: regions.leave(view, region, loss), losses)
    return original(self, losses, **kwargs)


def moments(
    original: Callable[..., Any],
    self: Any,
    inputs: Any,
    axes: Any,
    keep_dims: bool,
    mask: Any = None,
) -> Any:
    """Wraps the method that returns a batch's mean and variance."""
    view = current_view()
    wants_all = is_synchronized(self) or (view is not None and view.region is None)
    differentiates_mean = self.synchronized or mask is not None
    pooled = (
        of_global_batch(inputs, axes, mask, differentiates_mean=differentiates_mean)
        if wants_all
        else None
    )
    if pooled is None:
        return original(self, inputs, axes, keep_dims, mask=mask)
    shape = [1 if axis in axes else size for axis, size in enumerate(inputs.shape)]
    return tuple(tf.reshape(each, shape) for each in pooled) if keep_dims else pooled


def skips_empty_batches(original: Callable[..., bool], self: Any) -> bool:
    """Lets a replica with no rows move its statistics too, if they are those of all replicas."""
    is_pooled = is_distributed(tf.distribute.get_strategy()) and is_synchronized(self)
    return original(self) and not is_pooled


def loss_reduction(original: Callable[..., str], self: Any) -> str:
    """Allows a mean over the batch in a step that sees the whole batch, as on one device."""
    reductions = tf_keras.losses.Reduction
    is_mean = self.reduction in (reductions.AUTO, reductions.SUM_OVER_BATCH_SIZE)
    return reductions.SUM_OVER_BATCH_SIZE if is_mean and current_view() else original(self)
