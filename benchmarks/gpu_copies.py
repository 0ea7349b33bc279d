"""Counts the copies between the host and two GPUs in a step of `fit`, beside tf.distribute's.

python benchmarks/gpu_copies.py

It runs on the tests' stand-in GPU, which counts every copy that TensorFlow asks for.
"""

import os
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/gpu"))
    scratch = tempfile.TemporaryDirectory()
    os.environ["TFDIST_TEST_REFERENCES"] = scratch.name
    __import__("stand_in").install()

import keras
import numpy as np
import stand_in
import tensorflow as tf
from keras import layers

import strategies

BATCH, STEPS = 16, 6


def small():
    stack = [layers.Dense(32, "tanh"), layers.Dense(32, "tanh"), layers.Dense(1)]
    return keras.Sequential([keras.Input((32,)), *stack])


def resnet():
    """Its batch norm is synchronised, so that tf.distribute does the same work as we do."""
    images = keras.Input((8, 8, 3))
    hidden = layers.Conv2D(8, 3, padding="same")(images)
    for _ in range(2):
        block = layers.Conv2D(8, 3, padding="same")(hidden)
        hidden = layers.ReLU()(hidden + layers.BatchNormalization(synchronized=True)(block))
    return keras.Model(images, layers.Dense(1)(layers.GlobalAveragePooling2D()(hidden)))


def transformer():
    tokens = keras.Input((16,), dtype="int64")
    hidden = layers.Embedding(50, 16)(tokens)
    hidden += layers.MultiHeadAttention(2, 8, dropout=0.1)(hidden, hidden)
    hidden = layers.LayerNormalization()(hidden)
    hidden += layers.Dropout(0.1)(layers.Dense(16)(layers.Dense(32, "gelu")(hidden)))
    return keras.Model(tokens, layers.Dense(1)(layers.GlobalAveragePooling1D()(hidden)))


MODELS = {"Dense layers": small, "ResNet": resnet, "Transformer": transformer}


def counts_of_a_step(strategy, build):
    """Returns the difference between a long epoch and a short one, for each step."""
    with strategy.scope():
        model = build()
        model.compile("adam", "mse", jit_compile=False)
    rows = np.ones((BATCH, *model.input_shape[1:]), model.inputs[0].dtype)
    batches = tf.data.Dataset.from_tensors((rows, np.ones((BATCH, 1), "float32")))
    totals = []
    for steps in (2, STEPS, 2 * STEPS):
        model.fit(batches.repeat(steps), shuffle=False, verbose=0)
        totals.append(stand_in.counts())
    return {k: round((totals[2][k] - 2 * totals[1][k] + totals[0][k]) / STEPS) for k in totals[0]}


def main():
    columns = [name for name in stand_in.counts() if name != "communicators"]
    print(
        f"| Ours / tf.distribute | {' | '.join(name[0].upper() + name[1:] for name in columns)} |"
    )
    print("| --- " * (1 + len(columns)) + "|")
    pair = strategies.MirroredStrategy(), tf.distribute.MirroredStrategy()
    for name, build in MODELS.items():
        ours, theirs = (counts_of_a_step(strategy, build) for strategy in pair)
        print(f"| {name} | {' | '.join(f'{ours[c]:,} / {theirs[c]:,}' for c in columns)} |")


if __name__ == "__main__":
    main()
