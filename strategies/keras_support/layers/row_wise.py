"""Keras's own layers and losses that treat each row by itself, but that the tracer cannot follow.

They have loops, or operations with no rule. Each runs as a region, on a replica's own rows. Every
other layer is followed operation by operation.
"""

import functools
from typing import Any

import keras
import tensorflow as tf

from strategies.keras_support.layers import batch_norm, layer_state
from strategies.keras_support.scope import is_keras
from strategies.partitioning import regions, wrappers
from strategies.partitioning.view import GlobalView, current_view
from strategies.runtime.patching import Wrapper

# By the least rank of an input that has a batch axis.
_LAYERS = {
    1: "HashedCrossing IntegerLookup StringLookup TextVectorization",
    2: "BatchNormalization CategoryEncoding",
    3: "Bidirectional Conv1D Conv1DTranspose DepthwiseConv1D GRU LSTM RNN SeparableConv1D "
    "SimpleRNN",
    4: "ContrastLimitedAdaptiveHistogramEqualization Conv2D Conv2DTranspose ConvLSTM1D "
    "DepthwiseConv2D SeparableConv2D",
    5: "Conv3D Conv3DTranspose ConvLSTM2D",
    6: "ConvLSTM3D",
}
LEAST_RANKS = {
    getattr(keras.layers, name): rank
    for rank, names in _LAYERS.items()
    for name in names.split()
    if hasattr(keras.layers, name)
}
_CELLS = "keras.src.layers.rnn."
# All their tensor arguments have the rows first, and so have the masks of their dropout.
_RECURRENT = (keras.layers.RNN, keras.layers.Bidirectional)


def call_layer(original: Wrapper, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the call of a layer that is built, before its activity is regularised."""
    outputs = _call(self, functools.partial(original, self), args, kwargs)
    if getattr(self, "activity_regularizer", None) is not None:
        layer_state.expect_activity_losses(self, outputs)
    return outputs


def _call(layer: Any, call: Any, args: Any, kwargs: Any) -> Any:
    if choice := getattr(layer, wrappers.CHOICE, None):
        return wrappers.call(choice, _name(layer), call, args, kwargs)
    view = current_view()
    if view is None or not isinstance(layer, keras.layers.Layer) or view.region is not None:
        return call(*args, **kwargs)
    with view.setting(piece=_name(layer), reduction="mean"):
        if regions.can_enter(view) and (
            view.sees_own_batches() or _is_region(view, layer, args, kwargs)
        ):
            with view.setting(draws_by_row=isinstance(layer, _RECURRENT)):
                return regions.on_own_rows(view, call, args, kwargs, all_have_rows=True)
        return call(*args, **kwargs)


def _name(layer: keras.Layer) -> str:
    return f"{type(layer).__name__} {layer.name!r}"


def _is_region(view: GlobalView, layer: keras.Layer, args: Any, kwargs: Any) -> bool:
    least_rank = LEAST_RANKS.get(type(layer))
    if least_rank is None:
        return False
    if any(isinstance(v, (tf.Variable, keras.Variable)) for v in tf.nest.flatten((args, kwargs))):
        return False
    masks = {id(t) for t in tf.nest.flatten(kwargs.get("mask"))}
    tensors = [t for t in regions.tensors_with_rows((args, kwargs)) if id(t) not in masks]
    if not tensors or (tensors[0].shape.rank or 0) < least_rank:
        return False
    if _is_traceable(layer):
        return False
    if len(tensors) == 1 or isinstance(layer, _RECURRENT):
        has_rows = regions.is_of_the_batch(view, tensors[0])
    else:
        has_rows = regions.all_sharded(view, tensors)
    return has_rows and _is_row_wise(layer, tensors[0].shape.rank)


def _is_traceable(layer: keras.Layer) -> bool:
    """Returns whether a listed layer has settings with which the tracer follows it after all."""
    if isinstance(layer, _RECURRENT) or not hasattr(layer, "dilation_rate"):
        return False
    # A dilation moves rows about, and on CPUs only XLA has the other two kinds of convolution.
    is_plain = getattr(layer, "groups", 1) == 1 and layer.data_format == "channels_last"
    return is_plain and set(layer.dilation_rate) == {1}


def _is_row_wise(layer: keras.Layer, rank: int) -> bool:
    """Returns whether a listed layer's settings leave the rows apart, for an input of that rank."""
    if "call" in vars(layer) or getattr(layer, "stateful", False):
        return False
    names = ("activation", "recurrent_activation", "_standardize", "_split")
    if any(callable(f := getattr(layer, name, None)) and not is_keras(f) for name in names):
        return False
    if isinstance(layer, keras.layers.BatchNormalization):
        return layer.axis % rank != 0 and not batch_norm.is_synchronized(layer)
    if isinstance(layer, keras.layers.TextVectorization):  # It may pad to the longest row.
        return layer._output_mode != "int" or bool(layer._output_sequence_length)
    if getattr(layer, "output_mode", "int") not in ("int", "one_hot") and rank < 2:
        return False  # A vector is then one sample.
    return all(map(_is_row_wise_part, layer._layers))


def _is_row_wise_part(layer: keras.Layer) -> bool:
    """Does the same for a layer that another holds. A regulariser there may relate the rows."""
    is_known = type(layer) in LEAST_RANKS or type(layer).__module__.startswith(_CELLS)
    return is_known and layer.activity_regularizer is None and _is_row_wise(layer, 2)


def call_loss(original: Wrapper, self: Any, y_true: Any, y_pred: Any) -> Any:
    """Wraps a built-in loss. CTC is the only one that treats each row by itself in a loop."""
    view, call = current_view(), functools.partial(original, self)
    if view is None or not view.lazy or view.region is not None:
        return call(y_true, y_pred)
    with view.setting(piece=f"The loss {self.name!r}"):
        is_ctc = self.fn is keras.losses.ctc and regions.can_enter(view)
        if is_ctc and regions.all_sharded(view, [y_true, y_pred]):
            return regions.on_own_rows(view, call, (y_true, y_pred), {})
        return call(y_true, y_pred)
