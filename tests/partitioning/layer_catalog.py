"""An instance of each of Keras's built-in layers, and an input for it."""

import inspect
import re

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import jobs
from partitioning.view_harness import differs

# Base classes, cells, and layers that need another framework or a file.
_ABSTRACT = "InputLayer|JaxLayer|FlaxLayer|TorchModuleWrapper|TFSMLayer|Wrapper|Layer|.*Cells?"
KINDS = {
    kind.__name__: kind
    for kind in vars(layers).values()
    if inspect.isclass(kind)
    and issubclass(kind, layers.Layer)
    and not re.fullmatch(_ABSTRACT + "|MaxNumBoundingBoxes", kind.__name__)
}
_ARGUMENTS = {
    "Activation": lambda: ("softmax",),
    "Bidirectional": lambda: (layers.LSTM(2, dropout=0.3),),
    "CategoryEncoding": lambda: (4,),
    "CenterCrop": lambda: (3, 3),
    "Cropping1D": lambda: (1,),
    "Discretization": lambda: ([0.2, 0.7],),
    "Dot": lambda: (-1,),
    "EinsumDense": lambda: ("abc,cd->abd", (None, 2)),
    "Embedding": lambda: (4, 2),
    "GroupNormalization": lambda: (3,),
    "GroupedQueryAttention": lambda: (2, 2, 1, 0.3),
    "Lambda": lambda: (tf.sin,),
    "MelSpectrogram": lambda: (4, 2, None, "hann", 16000, 2),
    "MultiHeadAttention": lambda: (2, 2, None, 0.3),
    "Permute": lambda: ((2, 1),),
    "Pipeline": lambda: ([layers.RandomFlip(), layers.Rescaling(0.5)],),
    "RNN": lambda: ([layers.GRUCell(2), layers.SimpleRNNCell(2, dropout=0.3)],),
    "RandomCrop": lambda: (3, 3),
    "RandomPosterization": lambda: (4,),
    "Reshape": lambda: ((-1, 1),),
    "Resizing": lambda: (3, 3),
    "ReversibleEmbedding": lambda: (4, 2),
    "STFTSpectrogram": lambda: ("magnitude", 2, 1),
    "SpectralNormalization": lambda: (layers.Dense(2),),
    "TimeDistributed": lambda: (keras.Sequential([layers.Dense(2), layers.Dropout(0.3)]),),
}
_OPTIONS = {
    "AugMix": {"num_chains": 1, "chain_depth": 1},
    "IntegerLookup": {"vocabulary": [1, 2]},
    "RandAugment": {"num_ops": 1},
    "StringLookup": {"vocabulary": ["1", "2"]},
    "TextVectorization": {"vocabulary": ["1", "2"], "output_sequence_length": 2},
}
_TAKES_IDS = "CategoryEncoding|.*Embedding|Hash.*|IntegerLookup"
_TAKES_PAIRS = "Add|Average|Concatenate|Dot|Maximum|Minimum|Multiply|Subtract|(Additive)?Attention"


def make(name):
    """Returns a new layer of the kind, with dropout wherever it has any."""
    kind = KINDS[name]
    parameters = inspect.signature(kind).parameters
    needed = [p for p in parameters.values() if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    fractions = ("rate", "stddev", "factor", "height_factor", "width_factor")
    usual = [0.2 if p.name in fractions else 2 for p in needed]
    arguments = _ARGUMENTS[name]() if name in _ARGUMENTS else usual
    given = list(parameters)[: len(arguments)]
    dropout = {
        n: 0.3 for n in ("dropout", "recurrent_dropout") if n in parameters and n not in given
    }
    return kind(*arguments, **dropout, **_OPTIONS.get(name, {}))


def takes_images(name):
    return "image_preprocessing" in KINDS[name].__module__ or name == "Pipeline"


def row_shape(name):
    if dimensions := re.search(r"(\d)D", name):
        return (*[4] * (int(dimensions[1]) + ("ConvLSTM" in name)), 3)
    if name in ("MelSpectrogram", "RepeatVector") or re.fullmatch(
        _TAKES_IDS + "|StringLookup", name
    ):
        return (1,) if name == "HashedCrossing" else (6,)
    return (4, 4, 3) if takes_images(name) else (1,) if name == "TextVectorization" else (4, 3)


def example(name, rows, seed=0):
    return np.random.default_rng(seed).uniform(size=(rows, *row_shape(name))).astype("float32")


def call(name, layer, x, **options):
    """Calls a layer on numbers between 0 and 1, turned into what it takes."""
    if re.fullmatch(_TAKES_IDS + "|StringLookup|TextVectorization", name):
        x = tf.cast(4 * x, tf.int32)
        x = tf.strings.as_string(x) if name.startswith(("String", "Text")) else x
    elif takes_images(name):
        x = 255 * x
    if name in ("GroupedQueryAttention", "MultiHeadAttention"):
        return layer(x, x, **options)
    is_pair = re.fullmatch(_TAKES_PAIRS + "|HashedCrossing", name)
    return layer([x, x * x] if is_pair else x, **options)


def check_layers(names, rows, replicas):
    """Compares the outputs and gradients of some built-in layers, in one trace for all."""

    def results(strategy):
        keras.utils.set_random_seed(0)
        inputs = {name: example(name, rows) for name in names}
        with strategy.scope():
            made = {name: make(name) for name in names}
            for name in names:
                call(name, made[name], tf.constant(inputs[name]))

        def step(inputs):
            found = {}
            for name, x in inputs.items():
                with tf.GradientTape() as tape:
                    output = call(name, made[name], x, training=True)
                    score = tf.reduce_sum(tf.sin(tf.cast(output, tf.float32)))
                grads = tape.gradient(score, made[name].trainable_weights)
                found[name] = [output, *(tf.convert_to_tensor(g) for g in grads if g is not None)]
            return found

        step = tf.function(step, autograph=False)
        return getattr(strategy, "function", lambda same: same)(step)(inputs)

    got, want = results(jobs.mirrored(replicas)), results(tf.distribute.get_strategy())
    wrong = [
        name
        for name in names
        if any(differs(*pair, 1e-4) for pair in zip(got[name], want[name], strict=True))
    ]
    assert not wrong, wrong
