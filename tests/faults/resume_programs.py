"""Keras programs that are stopped and resumed. Each has five steps in an epoch."""

import os
import signal
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from strategies.runtime import versions

ROWS, BATCH, EPOCHS = 28, 6, 4
IDS = np.arange(ROWS, dtype="float32")[:, None]
Dataset = tf.data.Dataset
# Older releases shuffle arrays with an operation that only a global seed makes repeatable.
REPEATS_ARRAY_SHUFFLES = versions.release(keras.__version__) >= (3, 16)


class Visits(keras.layers.Layer):
    """Counts how often each row is trained on."""

    def build(self, shape):
        self.counts = self.add_weight((ROWS,), "zeros", trainable=False, aggregation="sum")

    def call(self, ids, training=False):
        if training:
            self.counts.assign_add(tf.reduce_sum(tf.one_hot(tf.cast(ids[:, 0], "int32"), ROWS), 0))
        return keras.ops.sin(ids * np.array([0.3, 1.0, 2.0], "float32"))


class Noise(keras.layers.Layer):
    """Draws from `tf.random`, and from a generator that no model tracks."""

    def __init__(self):
        super().__init__()
        generator = keras.random.SeedGenerator(1)
        self.draw = lambda shape: keras.random.normal(shape, seed=generator)

    def call(self, x):
        picked = tf.cast(tf.random.categorical(x, 5, seed=3)[:, -1:], x.dtype)
        counts = tf.random.poisson([], tf.stop_gradient(tf.abs(x) + 1), seed=4)
        normal = tf.random.normal(tf.shape(x), seed=2) + self.draw(tf.shape(x))
        return x + 0.2 * (normal + picked + counts)


class Gan(keras.Model):
    """Has two updates in a step, of which the first is applied before the second's exchange."""

    def __init__(self):
        super().__init__()
        self.visits, self.parts = Visits(), [keras.layers.Dense(1), keras.layers.Dense(1)]
        self.both = [keras.optimizers.Adam(0.02), keras.optimizers.Adam(0.03)]
        self.tracker = keras.metrics.Mean(name="loss")
        self(IDS)

    def call(self, ids, training=False):
        return self.parts[1](self.parts[0](self.visits(ids, training=training)))

    def train_step(self, data):
        for part, optimizer in zip(self.parts, self.both, strict=True):
            with tf.GradientTape() as tape:
                guesses = self(data[0], training=part is self.parts[0])
                loss = tf.reduce_mean(tf.square(guesses - data[1]))
            optimizer.apply(tape.gradient(loss, part.weights), part.weights)
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}


class Shuffled(keras.utils.PyDataset):
    """Shuffles its indices with `rng`, at first and after each epoch."""

    def __init__(self, rng, **options):
        super().__init__(**options)
        self.rng, self.order = rng, np.arange(ROWS)
        self.on_epoch_end()

    def __len__(self):
        return -(-ROWS // BATCH)

    def __getitem__(self, index):
        ids = IDS[self.order[index * BATCH : (index + 1) * BATCH]]
        return ids, np.cos(ids)

    def on_epoch_end(self):
        self.rng.shuffle(self.order)


def labelled(dataset):
    return dataset.map(lambda ids: (ids, tf.cos(ids))).batch(BATCH)


def rows():
    return Dataset.from_tensor_slices(IDS)


def lines(folder, seed):
    names = Dataset.list_files(f"{folder}/*.txt", seed=seed)
    records = tf.data.TextLineDataset(names).shuffle(10, seed=seed)
    return labelled(records.map(lambda line: tf.strings.to_number(line)[None]))


def write_lines(folder):
    for index, part in enumerate(np.array_split(range(ROWS), 3)):
        Path(folder, f"{index}.txt").write_text("".join(f"{row}\n" for row in part))


def generated(rng):
    def batches():
        for ids in np.array_split(rng.permutation(IDS), 5):
            yield ids, np.cos(ids)

    return Dataset.from_generator(batches, output_signature=(tf.TensorSpec([None, 1]),) * 2)


def mixed():
    halves = [rows().take(10).shuffle(10), rows().skip(10).shuffle(10)]
    ids = Dataset.sample_from_datasets(halves).ignore_errors()
    return labelled(Dataset.zip(ids, Dataset.counter()).map(lambda ids, _: ids))


def augmented():
    noise = keras.layers.GaussianNoise(0.3, seed=1)
    return labelled(rows()).map(lambda x, y: (x, noise(y, training=True)))


# Each returns the arguments of `fit`, given a folder with the files of `write_lines`.
SEEDED = {
    "arrays": lambda _: {"x": IDS, "y": np.cos(IDS), "batch_size": BATCH},
    "shuffle": lambda _: {"x": labelled(rows().shuffle(ROWS, seed=1))},
    "endless": lambda _: {"x": labelled(rows().shuffle(9, seed=1).repeat()), "steps_per_epoch": 5},
    "cache": lambda _: {"x": labelled(rows().shuffle(9, seed=1).cache().shuffle(9, seed=2))},
    "twice": lambda _: {"x": labelled(rows().take(14).shuffle(9, seed=1).repeat(2))},
    "files": lambda folder: {"x": lines(folder, seed=1)},
    "generator": lambda _: {"x": generated(np.random.default_rng(0))},
    "augmented": lambda _: {"x": augmented()},
    "py_dataset": lambda _: {"x": Shuffled(np.random.default_rng(0))},
    "processes": lambda _: {
        "x": Shuffled(np.random.default_rng(0), workers=2, use_multiprocessing=True)
    },
}
UNSEEDED = {
    "any_shuffle": lambda _: {"x": labelled(rows().shuffle(ROWS))},
    "any_files": lambda folder: {"x": lines(folder, seed=None)},
    "any_mixture": lambda _: {"x": mixed()},
    "any_generator": lambda _: {"x": generated(np.random)},
    "any_py_dataset": lambda _: {"x": Shuffled(np.random)},
}
INPUTS = {**SEEDED, **UNSEEDED, "hidden": lambda _: {"x": generated(np.random.default_rng())}}


def build(strategy, kind):
    with strategy.scope():
        if kind == "gan":
            model = Gan()
            model.compile()
            return model
        noisy = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
        extra = {"noisy": noisy, "random": [*noisy, Noise()]}.get(kind, [])
        layers = [Visits(), keras.layers.Dense(5, "tanh"), *extra, keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((1,)), *layers])
        executions = 2 if kind == "looped" else 1
        model.compile(
            keras.optimizers.Adam(0.02), "mse", metrics=["mae"], steps_per_execution=executions
        )
    return model


def keras_callbacks(path):
    """The loss counts as worse at every epoch, so each acts only if it remembers the first."""
    worse = {"monitor": "loss", "mode": "max"}
    return [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.9 * rate),
        keras.callbacks.ReduceLROnPlateau(patience=2, min_delta=9, **worse),
        keras.callbacks.ModelCheckpoint(path, save_best_only=True, save_weights_only=True, **worse),
        keras.callbacks.EarlyStopping(patience=3, min_delta=9, restore_best_weights=True, **worse),
    ]


def fit(strategy, folder, data="arrays", kind="plain", at=None, act=None, more=(), **options):
    """Trains with a backup in `folder`, and calls `act` before the step `at`: (epoch, step)."""
    keras.utils.set_random_seed(0)
    seed_arrays = options.pop("seed_arrays", True)
    model, steps, epochs = build(strategy, kind), [], []
    if data != "arrays" or REPEATS_ARRAY_SHUFFLES or not seed_arrays:
        tf.random.set_seed(None)
    np.random.seed(None)

    def before_step(step, logs):
        steps.append([epochs[-1], step])
        if at and steps[-1] == list(at):
            (act or terminate)()

    watch = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: epochs.append(epoch), on_train_batch_begin=before_step
    )
    backup = keras.callbacks.BackupAndRestore(f"{folder}/{data}", options.pop("save_freq", "epoch"))
    arguments = {"epochs": EPOCHS, "shuffle": "py" in data or data in ("arrays", "processes")}
    arguments |= {**INPUTS[data](folder), **options}
    history = model.fit(**arguments, verbose=0, callbacks=[backup, watch, *more]).history
    weights = model.get_weights()
    return {
        "steps": steps,
        "visits": next(w for w in weights if w.shape == (ROWS,)).tolist(),
        "weights": np.concatenate([np.ravel(w) for w in weights]).tolist(),
        "history": history,
    }


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)
