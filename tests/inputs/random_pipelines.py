"""Builds random tf.data pipelines, and compares their distributed batches with one device's.

As a program, this is one worker: `random_pipelines.py start|resume FOLDER FIRST_SEED END_SEED`.
"""

import itertools
import json
import random
import signal
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import strategies

Dataset = tf.data.Dataset
STEPS, EPOCHS = 7, 3
FIT_EVERY = 4  # A `fit` takes several times as long as the other checks of a pipeline.


def write_files(folder):
    for index, rows in enumerate((range(9), range(9, 11), range(11, 17))):
        Path(folder, f"{index}.txt").write_text("".join(f"{row}\n" for row in rows))
        with tf.io.TFRecordWriter(f"{folder}/{index}.tfrecord") as writer:
            for row in rows:
                writer.write(b"%-9000d" % row)


def number(text):
    return tf.strings.to_number(tf.strings.strip(text), tf.float32)


def loaded(row):
    return tf.ensure_shape(tf.numpy_function(lambda value: value + 1, [row], tf.float32), [])


class Builder:
    """Makes a dataset of float32 rows from a seed. Every stage is repeatable on one device."""

    def __init__(self, seed, folder):
        self.rng, self.folder, self.names = random.Random(seed), folder, []

    def pick(self, *options):
        option = self.rng.choice(options)
        self.names.append(option.__name__)
        return option

    def seed(self):
        return self.rng.randrange(1, 1000)

    def build(self):
        rows = self.rows(self.rng.randint(1, 5))
        ends = (self.batch,) * 3 + (self.map_after_batch, self.padded, self.windows, self.endless)
        return self.pick(*ends)(rows)

    def rows(self, depth):
        if not depth:
            return self.pick(self.range, self.array, self.lines, self.records, self.inner_map)()
        stage = self.pick(
            *(self.map, self.python, self.layer, self.seeded_draw, self.shuffle, self.shuffle),
            *(self.repeat, self.skip, self.take, self.filter, self.cache, self.prefetch),
            *(self.zip, self.shared, self.concatenate, self.sample, self.enumerate),
        )
        return stage(self.rows(depth - 1))

    def range(self):
        return Dataset.range(self.rng.randint(9, 20), output_type=tf.float32)

    def array(self):
        table = {"a": np.arange(14, dtype="float32"), "b": np.arange(14).astype(str)}
        return Dataset.from_tensor_slices(table).map(lambda row: row["a"] + 2 * number(row["b"]))

    def lines(self):
        names = Dataset.list_files(f"{self.folder}/*.txt", seed=self.seed())
        return names.interleave(tf.data.TextLineDataset, 2, num_parallel_calls=2).map(number)

    def records(self):
        names = Dataset.list_files(f"{self.folder}/*.tfrecord", shuffle=False)
        return tf.data.TFRecordDataset(names, num_parallel_reads=self.rng.choice([None, 2])).map(
            number
        )

    def inner_map(self):
        names = Dataset.list_files(f"{self.folder}/*.tfrecord", seed=self.seed())
        return names.interleave(
            lambda name: tf.data.TFRecordDataset(name).skip(1).map(number), 2, 2
        )

    def map(self, rows):
        return rows.map(lambda row: 3 * row % 23, self.rng.choice([None, 2]))

    def python(self, rows):
        return rows.map(loaded, self.rng.choice([None, tf.data.AUTOTUNE]))

    def layer(self, rows):
        noise = keras.layers.GaussianNoise(1.0, seed=self.seed())
        return rows.map(lambda row: noise(row, training=True))

    def seeded_draw(self, rows):
        seed = self.seed()
        return rows.map(lambda row: row + tf.random.truncated_normal([], seed=seed))

    def shuffle(self, rows):
        return rows.shuffle(self.rng.choice([4, 50]), self.seed(), self.rng.random() < 0.8)

    def repeat(self, rows):
        return rows.repeat(2)

    def skip(self, rows):
        return rows.skip(2)

    def take(self, rows):
        return rows.take(self.rng.randint(8, 12)) if self.is_steady(rows) else rows

    def filter(self, rows):
        return rows.filter(lambda row: row % 5 < 4)

    def cache(self, rows):
        return rows.cache()

    def prefetch(self, rows):
        return rows.prefetch(3)

    def enumerate(self, rows):
        return rows.enumerate().map(lambda index, row: row + tf.cast(index % 3, tf.float32))

    def zip(self, rows):
        if not self.is_steady(rows):
            return rows
        pairs = Dataset.zip({"a": rows, "b": self.python(self.range())})
        return pairs.map(lambda pair: pair["a"] - 2 * pair["b"])

    def shared(self, rows):
        if "shuffle" in self.names or not self.is_steady(rows) or "cache" in self.names:
            rows = self.range()
        rows = rows.shuffle(9, self.seed(), reshuffle_each_iteration=False)
        return Dataset.zip(self.python(rows), self.map(rows)).map(lambda a, b: a + 100 * b)

    def concatenate(self, rows):
        return rows.concatenate(self.python(self.range()))

    def sample(self, rows):
        again = self.rng.random() < 0.5
        both = [rows, self.python(self.shuffle(self.range()))]
        return Dataset.sample_from_datasets(
            both, seed=self.seed(), rerandomize_each_iteration=again
        )

    def is_steady(self, rows):
        """Whether `rows` may be left unfinished. Else its state would depend on the prefetching."""
        unsteady = {"layer", "repeat", "seeded_draw", "concatenate", "sample", "lines", "inner_map"}
        return not unsteady & set(self.names)

    def batch(self, rows):
        return rows.batch(self.rng.randint(2, 6), self.rng.random() < 0.3)

    def map_after_batch(self, rows):
        return self.batch(rows).map(lambda batch: tf.cumsum(batch))

    def padded(self, rows):
        lists = rows.map(lambda row: tf.fill([tf.cast(tf.abs(row), tf.int32) % 3 + 1], row))
        return lists.padded_batch(4)

    def windows(self, rows):
        return rows.batch(3).padded_batch(2)

    def endless(self, rows):
        return self.batch(rows.repeat())


def build(seed, folder):
    """Returns a new copy of a pipeline, how many of its passes are repeatable, and its stages."""
    tf.random.set_seed(None)
    builder = Builder(seed, folder)
    dataset = builder.build()
    return dataset, 1 if "endless" in builder.names else 2, builder.names


def read(batches, passes, gather):
    limit = 2 * STEPS if passes == 1 else None
    return [gather(batch).numpy().tolist() for batch in itertools.islice(batches, limit)]


def expected_passes(seed, folder):
    dataset, passes, names = build(seed, folder)
    return [read(dataset, passes, lambda batch: batch) for _ in range(passes)], names


class Digest(keras.Model):
    """Its one weight depends on every row that it has been given, on its place and on its step."""

    def __init__(self):
        super().__init__()
        self.total = self.add_weight((), "zeros", dtype="float64", trainable=False)
        self.built = True

    def train_step(self, batch):
        rows = tf.reshape(tf.cast(batch, tf.float64), [-1])
        places = tf.range(1, tf.size(rows) + 1, dtype=tf.float64)
        self.total.assign(0.9 * self.total + tf.reduce_sum(rows * places))
        return {}


def fit(strategy, seed, folder, backup=None, stop_at=None):
    dataset, passes, _ = build(seed, folder)
    with strategy.scope():
        model = Digest()
        model.compile()
    counter = itertools.count(1)

    def preempt(batch, logs):
        if next(counter) == stop_at:
            signal.raise_signal(signal.SIGTERM)

    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=preempt)]
    callbacks += [keras.callbacks.BackupAndRestore(backup)] if backup else []
    steps = STEPS if passes == 1 else None
    model.fit(
        dataset, epochs=EPOCHS, steps_per_epoch=steps, shuffle=False, verbose=0, callbacks=callbacks
    )
    return float(model.total)


def start(strategy, seed, folder):
    """Compares whole passes, and leaves a checkpoint in the last, and perhaps a backup."""
    expected, names = expected_passes(seed, folder)
    dataset, passes, _ = build(seed, folder)
    distributed, gather = strategy.experimental_distribute_dataset(dataset), gatherer(strategy)
    for index, batches in enumerate(expected):
        iterator = iter(distributed)
        taken = random.Random(seed).randint(0, len(batches))
        got = [gather(next(iterator)).numpy().tolist() for _ in range(taken)]
        if index == passes - 1 and iterator._cursor is not None:
            tf.train.Checkpoint(iterator=iterator).write(f"{folder}/iterator-{seed}")
        got += read(iterator, passes, gather)
        assert got[: len(batches) if passes == 1 else None] == batches, (seed, names, got, batches)
    if seed % FIT_EVERY == 0:
        try:
            stop_at = random.Random(seed).randint(1, EPOCHS * min(len(batches), STEPS) - 2)
            fit(strategy, seed, folder, f"{folder}/backup-{seed}", stop_at)
        except SystemExit:
            pass
    return iterator._cursor is not None


def resume(strategy, seed, folder):
    """Goes on from what `start` has left."""
    expected, names = expected_passes(seed, folder)
    has_checkpoint = Path(f"{folder}/iterator-{seed}.index").exists()
    if has_checkpoint:
        dataset, passes, _ = build(seed, folder)
        iterator = iter(strategy.experimental_distribute_dataset(dataset))
        tf.train.Checkpoint(iterator=iterator).read(f"{folder}/iterator-{seed}").assert_consumed()
        rest = expected[-1][random.Random(seed).randint(0, len(expected[-1])) :]
        got = read(iterator, passes, gatherer(strategy))
        assert got[: len(rest) if passes == 1 else None] == rest, (seed, names, got, rest)
    if seed % FIT_EVERY == 0:
        assert Path(f"{folder}/backup-{seed}").exists(), (seed, names)
        whole = fit(tf.distribute.get_strategy(), seed, folder)
        resumed = fit(strategy, seed, folder, f"{folder}/backup-{seed}")
        np.testing.assert_allclose(resumed, whole, rtol=1e-12, err_msg=f"{seed} {names}")
    return has_checkpoint


def gatherer(strategy):
    return lambda batch: strategy.gather(batch, 0)


def main(action, folder, first, end):
    strategy = strategies.MultiWorkerMirroredStrategy(timeout=90)
    divided = [globals()[action](strategy, seed, folder) for seed in range(int(first), int(end))]
    if strategy.is_chief:
        print(json.dumps(divided))


if __name__ == "__main__":
    main(*sys.argv[1:])
