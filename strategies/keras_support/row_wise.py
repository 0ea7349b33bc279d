"""Keras's own layers and losses that treat each row by itself, and so run on a replica's rows.

Whatever is not listed here is followed operation by operation, which is as exact. The lists hold
what has loops or draws random numbers, and what is common enough for its tracing time to matter.
"""

import functools
from typing import Any

import keras
import tensorflow as tf

from strategies.keras_support import batch_norm, layers
from strategies.keras_support.scope import is_keras
from strategies.partitioning import regions, wrappers
from strategies.partitioning.view import GlobalView, current_view
from strategies.runtime.patching import Wrapper

# By the least rank of an input that has a batch axis. Equalization takes one histogram of the whole
# batch, so neither it nor AugMix and RandAugment, which call it, belong here.
_LAYERS = {
    1: "AlphaDropout Dropout Embedding GaussianDropout GaussianNoise HashedCrossing Hashing "
    "IntegerLookup StringLookup TextVectorization",
    2: "Activation BatchNormalization CategoryEncoding Dense Discretization ELU Flatten "
    "GroupNormalization LayerNormalization LeakyReLU PReLU ReLU RepeatVector Reshape",
    3: "AdaptiveAveragePooling1D AdaptiveMaxPooling1D AveragePooling1D Bidirectional Conv1D "
    "Conv1DTranspose Cropping1D DepthwiseConv1D GRU GroupedQueryAttention LSTM MaxPooling1D "
    "MultiHeadAttention RNN STFTSpectrogram SeparableConv1D SimpleRNN SpatialDropout1D "
    "TimeDistributed UpSampling1D ZeroPadding1D",
    4: "AdaptiveAveragePooling2D AdaptiveMaxPooling2D AutoContrast AveragePooling2D "
    "CenterCrop ContrastLimitedAdaptiveHistogramEqualization Conv2D Conv2DTranspose ConvLSTM1D "
    "Cropping2D DepthwiseConv2D MaxPooling2D RandomBrightness "
    "RandomColorDegeneration RandomColorJitter RandomContrast RandomCrop RandomElasticTransform "
    "RandomErasing RandomFlip RandomGaussianBlur RandomGrayscale RandomHue RandomInvert "
    "RandomPerspective RandomPosterization RandomRotation RandomSaturation RandomSharpness "
    "RandomShear RandomTranslation RandomZoom Resizing SeparableConv2D Solarization "
    "SpatialDropout2D UpSampling2D ZeroPadding2D",
    5: "AdaptiveAveragePooling3D AdaptiveMaxPooling3D AveragePooling3D Conv3D Conv3DTranspose "
    "ConvLSTM2D Cropping3D MaxPooling3D SpatialDropout3D UpSampling3D ZeroPadding3D",
    6: "ConvLSTM3D",
}
LEAST_RANKS = {
    getattr(keras.layers, name): rank
    for rank, names in _LAYERS.items()
    for name in names.split()
    if hasattr(keras.layers, name)
}
# All their tensor arguments have the batch axis first.
_RECURRENT = (keras.layers.RNN, keras.layers.Bidirectional)
_ATTENTION = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)


def call_layer(original: Wrapper, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the call of a layer that is built, before its activity is regularised."""
    outputs = _call(self, functools.partial(original, self), args, kwargs)
    if getattr(self, "activity_regularizer", None) is not None:
        layers.expect_activity_losses(self, outputs)
    return outputs


def _call(layer: Any, call: Any, args: Any, kwargs: Any) -> Any:
    if choice := getattr(layer, wrappers.CHOICE, None):
        return wrappers.call(choice, _name(layer), call, args, kwargs)
    view = current_view()
    if view is None or not isinstance(layer, keras.layers.Layer) or not regions.can_split(view):
        return call(*args, **kwargs)
    with view.setting(piece=_name(layer), reduction="mean"):
        if view.sees_own_batches() or (view.lazy and _splits(view, layer, args, kwargs)):
            return regions.on_own_rows(view, call, args, kwargs)
        return call(*args, **kwargs)


def _name(layer: keras.Layer) -> str:
    return f"{type(layer).__name__} {layer.name!r}"


def _splits(view: GlobalView, layer: keras.Layer, args: Any, kwargs: Any) -> bool:
    if type(layer) not in LEAST_RANKS:
        return False
    if any(isinstance(v, (tf.Variable, keras.Variable)) for v in tf.nest.flatten((args, kwargs))):
        return False
    masks = {id(t) for t in tf.nest.flatten(kwargs.get("mask"))}
    tensors = [t for t in regions.tensors_with_rows((args, kwargs)) if id(t) not in masks]
    if not tensors or (tensors[0].shape.rank or 0) < LEAST_RANKS[type(layer)]:
        return False
    if len(tensors) == 1 or isinstance(layer, _RECURRENT):
        has_rows = regions.is_of_the_batch(view, tensors[0])
    else:  # Another tensor, such as a mask of attention, need not have a batch axis.
        has_rows = regions.all_divided(view, tensors)
        if getattr(kwargs.get("attention_mask"), "shape", tf.TensorShape([0] * 3)).rank < 3:
            return False
    return has_rows and _is_row_wise(layer, tensors[0].shape.rank)


def _is_row_wise(layer: keras.Layer, rank: int) -> bool:
    """Whether a listed layer's settings leave the rows apart, for an input of that rank."""
    if "call" in vars(layer) or getattr(layer, "stateful", False) or layer.quantization_mode:
        return False
    activations = [getattr(layer, name, None) for name in ("activation", "recurrent_activation")]
    functions = [*activations, getattr(layer, "_standardize", None), getattr(layer, "_split", None)]
    if any(callable(f) and not is_keras(f) for f in functions):
        return False
    axes = tf.nest.flatten([getattr(layer, "axis", -1), getattr(layer, "_attention_axes", None)])
    if any(axis is not None and axis % max(rank, 2) == 0 for axis in axes):
        return False
    if (getattr(layer, "noise_shape", None) or [None])[0] is not None:
        return False
    if isinstance(layer, keras.layers.BatchNormalization):
        return not batch_norm.is_synchronized(layer)
    if isinstance(layer, keras.layers.TextVectorization):  # It may pad to the longest row.
        return layer._output_mode != "int" or bool(layer._output_sequence_length)
    if getattr(layer, "output_mode", "int") not in ("int", "one_hot") and rank < 2:
        return False  # A vector is then one sample.
    return isinstance(layer, _ATTENTION) or all(map(_is_row_wise_part, layer._layers))


def _is_row_wise_part(layer: keras.Layer) -> bool:
    """For a layer that another holds. Keras's cells are row-wise inside a recurrent layer."""
    is_known = type(layer) in LEAST_RANKS or (is_keras(layer) and "Cell" in type(layer).__name__)
    if type(layer) is keras.Sequential:
        return all(map(_is_row_wise_part, layer.layers))
    return is_known and _is_row_wise(layer, 2)


def call_loss(original: Wrapper, self: Any, y_true: Any, y_pred: Any) -> Any:
    """CTC is the one built-in loss that treats each row by itself in a loop."""
    view, call = current_view(), functools.partial(original, self)
    if view is None or not view.lazy or not regions.can_split(view):
        return call(y_true, y_pred)
    with view.setting(piece=f"The loss {self.name!r}"):
        if self.fn is keras.losses.ctc and regions.all_divided(view, [y_true, y_pred]):
            return regions.on_own_rows(view, call, (y_true, y_pred), {})
        return call(y_true, y_pred)
