"""Who loads which rows. Each case compares the batches with one device's, and counts the loads."""

import itertools
import os
import random
from pathlib import Path

import keras
import numpy as np
import psutil
import tensorflow as tf

from cases import needs_workers
from cases.input_cases import numbers, rows, steps, text_files
from cases.record_cases import Parser, plain, shared, warnings

Dataset = tf.data.Dataset
ROWS, BATCH = 45, 4


class Recorder(keras.Model):
    """Keeps the first column of every global batch that it is trained on."""

    def __init__(self):
        super().__init__()
        self.seen = self.add_weight((4 * ROWS,), "zeros", trainable=False)
        self.count = self.add_weight((), "zeros", dtype="int32", trainable=False)
        self.built = True

    def call(self, x):
        return x[:, 0]

    def train_step(self, batch):
        values = self(batch[0]) + sum(tf.reduce_sum(extra) for extra in batch[1:])
        places = self.count + tf.range(tf.shape(values)[0])
        self.seen.assign(tf.tensor_scatter_nd_update(self.seen, places[:, None], values))
        self.count.assign_add(tf.shape(values)[0])
        return {}


def trained_on(strategy, data, **options):
    with strategy.scope():
        model = Recorder()
        model.compile()
    model.fit(data, **{"epochs": 2, "verbose": 0, "shuffle": False, **options})
    return model.seen.numpy()[: model.count.numpy()]


class Rows(keras.utils.PyDataset):
    def __init__(self, change=lambda ids: ids, **options):
        super().__init__(**options)
        self.order, self.change, self.loads = np.arange(ROWS), change, 0

    def __len__(self):
        return -(-ROWS // BATCH)

    def __getitem__(self, index):
        self.loads += 1
        ids = self.order[index * BATCH : (index + 1) * BATCH]
        return (np.float32(self.change(ids))[:, None],)


class Reshuffled(Rows):
    def on_epoch_end(self):
        np.random.default_rng().shuffle(self.order)


class Endless(Rows):
    num_batches = None

    def __getitem__(self, index):
        return (np.float32([[index], [-index], [0.5]]),)


class Streaming(Rows):
    """Ignores the index."""

    def __getitem__(self, index):
        return super().__getitem__(self.loads % len(self))


class WithTable(Rows):
    """Its second leaf has as many rows as the first in all but the last batch."""

    def __getitem__(self, index):
        return (*super().__getitem__(index), np.arange(BATCH, dtype="float32"))


def case_py_datasets_give_the_batches_of_one_device(strategy):
    alone = tf.distribute.get_strategy()
    for make, options in (
        (Rows, {"shuffle": True}),
        (lambda: Rows(workers=2), {}),
        (lambda: Rows(workers=2, use_multiprocessing=True), {}),
        (Rows, {"steps_per_epoch": 3, "epochs": 3}),
        (Endless, {"steps_per_epoch": 5}),
        (Streaming, {}),
        (WithTable, {}),
    ):
        random.seed(0)
        expected = trained_on(alone, make(), **options)
        random.seed(0)
        np.testing.assert_array_equal(trained_on(strategy, make(), **options), expected)
    with strategy.scope():
        np.testing.assert_array_equal(Recorder().predict(Rows(), verbose=0), np.arange(ROWS))


def case_a_py_dataset_is_loaded_in_turn(strategy):
    needs_workers(strategy)
    np.random.seed(None), random.seed(None)
    data = Reshuffled(lambda ids: ids + np.random.uniform(0, 0.9, len(ids)))
    with warnings() as seen:
        values = trained_on(strategy, data)
    assert not [text for text in seen if " loads all " in text], seen
    assert (np.sort(values.astype(int).reshape(2, ROWS)) == np.arange(ROWS)).all()
    assert len(set(values % 1)) > 2 * ROWS - 3
    # Keras takes two samples, and each epoch starts with a comparison.
    assert data.loads <= 2 + 2 * (1 + -(-len(data) // strategy.num_workers))


def case_a_seeded_py_dataset_draws_as_on_one_device(strategy):
    def noisy():
        rng = np.random.default_rng(1)
        return Rows(lambda ids: ids + (rng.random(len(ids)) < 0.05))

    expected = trained_on(tf.distribute.get_strategy(), noisy())
    with warnings() as seen:
        np.testing.assert_array_equal(trained_on(strategy, noisy()), expected)
    is_said = strategy.is_chief and strategy.num_workers > 1
    assert sum("Rows.__getitem__ can draw" in text for text in seen) == is_said, seen


def case_a_py_dataset_that_hides_its_order_gives_each_row_once(strategy):
    hidden = dict(enumerate(np.random.default_rng().permutation(ROWS).tolist()))
    values = trained_on(strategy, Rows(lambda ids: [hidden[i] for i in ids]), epochs=1)
    assert sorted(values) == list(range(ROWS))


def case_folders_of_images_and_text(strategy):
    for row in range(24) if strategy.is_chief else ():
        folder = Path(shared(f"class-{row % 3}"))
        folder.mkdir(exist_ok=True)
        image = tf.io.encode_png(np.full((2, 2, 3), row, "uint8"))
        (folder / f"{row}.png").write_bytes(image.numpy())
        (folder / f"{row}.txt").write_text(str(row))
    strategy.barrier()
    options = {"directory": shared(""), "batch_size": 5, "seed": 1, "verbose": False}
    for make in (
        lambda: keras.utils.image_dataset_from_directory(image_size=(2, 2), **options),
        lambda: keras.utils.text_dataset_from_directory(**options),
    ):
        expected, distributed = make(), strategy.experimental_distribute_dataset(make())
        with warnings() as seen:
            for _ in range(2):
                iterator = iter(distributed)
                for got, want in zip(iterator, expected, strict=True):
                    tf.nest.map_structure(
                        np.testing.assert_array_equal, strategy.gather(got, 0), want
                    )
        assert not seen and (iterator._cursor is not None) == (strategy.num_workers > 1)


def case_maps_over_rows_in_memory_run_once(strategy):
    def texts():
        return Dataset.from_tensor_slices(np.arange(24).astype(str))

    for number, make in enumerate(
        (
            lambda parse: texts().shuffle(9, seed=1).map(parse).shuffle(9, seed=2).batch(12),
            lambda parse: texts().filter(lambda text: text != "x").map(parse).batch(12),
            lambda parse: Dataset.zip(texts().map(parse), Dataset.range(24)).map(tf.add).batch(12),
            lambda parse: texts().enumerate().map(lambda i, text: i + parse(text)).batch(12),
            lambda parse: Dataset.sample_from_datasets(
                [texts().take(9).map(parse), texts().skip(9).map(parse)], seed=3
            ).batch(12),
        )
    ):
        parse = Parser()
        with warnings() as seen:
            assert steps(strategy, make(parse)) == plain(make(Parser())), number
        assert not seen and len(parse.lines) == 24 // strategy.num_workers, (number, seen)


def case_random_maps(strategy):
    lines = tf.data.TextLineDataset(text_files(strategy, [9, 3]))

    def seeded():
        noise = keras.layers.GaussianNoise(1.0, seed=1)
        return lines.map(
            lambda line: (
                noise(tf.strings.to_number(line), training=True)
                + tf.random.truncated_normal([], seed=2)
                + tf.cast(tf.random.categorical([[0.0] * 99], 1, seed=3)[0, 0], tf.float32)
            )
        ).batch(5)

    tf.random.set_seed(1)
    expected = plain(seeded())
    tf.random.set_seed(1)
    with warnings() as seen:
        got = steps(strategy, seeded())
    np.testing.assert_allclose(np.concatenate(got), np.concatenate(expected), atol=1e-4)
    assert not seen
    tf.random.set_seed(None)
    coin = numbers(lines.filter(lambda _: tf.random.uniform([]) < 0.8)).batch(3)
    kept = rows(strategy, coin)
    assert len(set(kept)) == len(kept)


def case_windows_and_interleaved_readers(strategy):
    paths = text_files(strategy, [13, 9])
    windows = numbers(tf.data.TextLineDataset(paths)).batch(4).padded_batch(2)
    opened = numbers(Dataset.from_tensor_slices(paths).interleave(tf.data.TextLineDataset))
    with warnings() as seen:
        for dataset in (windows, opened.batch(4)):
            assert steps(strategy, dataset) == plain(dataset)
    assert not seen


def case_large_records_are_read_by_one_worker(strategy):
    needs_workers(strategy)
    paths = [shared(f"{index}.tfrecord") for index in range(3)]
    for index, path in enumerate(paths if strategy.is_chief else ()):
        with tf.io.TFRecordWriter(path) as writer:
            for row in range(index, 144, 3):
                writer.write(b"%-10000d" % row)
    strategy.barrier()

    def make():
        names = Dataset.from_tensor_slices(paths).shuffle(3, seed=1)
        records = names.interleave(tf.data.TFRecordDataset, 2).shuffle(50, seed=2)
        return numbers(records.map(tf.strings.strip)).batch(12)

    expected = [plain(dataset) for dataset in itertools.repeat(make(), 4)]
    distributed = strategy.experimental_distribute_dataset(make())
    assert steps(strategy, distributed) == expected[0]  # Python reads modules in this one.
    before = psutil.Process().io_counters().read_chars
    assert [steps(strategy, distributed) for _ in range(3)] == expected[1:]
    read = psutil.Process().io_counters().read_chars - before
    assert read < 3 * sum(map(os.path.getsize, paths)) * 1.5 / strategy.num_workers
