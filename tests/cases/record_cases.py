"""Datasets that read files or fill caches. Each case compares with the same one undistributed."""

import contextlib
import logging
import os
import unittest
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from cases import needs_workers
from cases.input_cases import Policy, numbers, rows, steps, text_files, with_policy

Dataset, Lines, AUTOTUNE = tf.data.Dataset, tf.data.TextLineDataset, tf.data.AUTOTUNE


class Parser:
    """A map from a line to its number, which counts its calls."""

    def __init__(self):
        self.lines = []

    def __call__(self, line):
        def note(text):
            self.lines.extend(np.ravel(text))
            return text

        noted = tf.ensure_shape(tf.numpy_function(note, [line], tf.string), line.shape)
        return tf.strings.to_number(noted, tf.int64)


@contextlib.contextmanager
def warnings():
    seen, handler = [], logging.Handler()
    handler.emit = lambda record: seen.append(record.getMessage())
    logging.getLogger("tfdist").addHandler(handler)
    try:
        yield seen
    finally:
        logging.getLogger("tfdist").removeHandler(handler)


def shared(name):
    return os.path.join(os.environ["CASE_DIR"], name)


def own(strategy, name):
    path = Path(shared(f"worker-{strategy.worker_index}"), name)
    path.parent.mkdir(parents=True, exist_ok=True)
    return str(path)


def written(path, values):
    Path(path).write_text("".join(f"{value}\n" for value in values))
    return path


def first(strategy, dataset, count):
    iterator = iter(strategy.experimental_distribute_dataset(dataset))
    return [strategy.gather(next(iterator), 0).numpy().tolist() for _ in range(count)]


def plain(dataset):
    return [batch.numpy().tolist() for batch in dataset]


def case_batches_are_those_of_one_device(strategy):
    paths = text_files(strategy, [19, 1, 6])
    listed = lambda **options: Dataset.list_files(shared("*.txt"), **options)  # noqa: E731
    pairs = tf.lookup.KeyValueTensorInitializer(np.arange(26), np.arange(26) * 3)
    table, offset = tf.lookup.StaticHashTable(pairs, -1), tf.constant(7, tf.int64)

    def look_up(number):
        return table.lookup(number) + offset

    pipelines = [
        lambda: numbers(Lines(paths)).repeat().batch(10).take(7),
        lambda: numbers(Lines(paths[:1])).batch(6).repeat(2),
        lambda: numbers(Lines(paths)).shuffle(9, seed=1).repeat(2).batch(6, drop_remainder=True),
        lambda: numbers(Lines(paths, num_parallel_reads=2)).repeat(2).shuffle(9, seed=2).batch(5),
        lambda: numbers(listed(seed=3).interleave(Lines, 2, num_parallel_calls=AUTOTUNE).batch(5)),
        lambda: numbers(listed(shuffle=False).flat_map(Lines)).cache().shuffle(9, seed=4).batch(5),
        lambda: numbers(Lines(paths)).batch(5).map(lambda x: x - tf.reduce_max(x)).cache(),
        lambda: numbers(Lines(paths)).cache().skip(3).batch(6, True).map(tf.cumsum).prefetch(1),
        lambda: (
            listed(seed=5).interleave(lambda p: numbers(Lines(p).skip(1)).map(look_up), 2).batch(4)
        ),
        lambda: listed(seed=6).flat_map(lambda p: Lines(p).map(lambda line: p + line)).batch(4),
        lambda: numbers(listed(seed=7).interleave(Lines, 2)).cache().batch(4),
        lambda: tf.data.experimental.CsvDataset(paths, [tf.int64]).map(tf.square).batch(4),
        lambda: numbers(Lines(paths)).map(lambda n: tf.range(n % 7)).padded_batch(4),
        lambda: numbers(Lines(paths)).filter(lambda n: n % 3 > 0).map(tf.square).batch(4),
        lambda: (
            Dataset.from_tensor_slices(paths)
            .interleave(lambda path: tf.data.experimental.CsvDataset(path, [tf.int64]))
            .map(lambda n: n, AUTOTUNE)
            .batch(7)
        ),
    ]
    for number, make in enumerate(pipelines):
        expected, distributed = make(), strategy.experimental_distribute_dataset(make())
        for epoch in range(2):
            assert steps(strategy, distributed) == plain(expected), (number, epoch)


def case_each_record_is_parsed_once(strategy):
    paths, count = text_files(strategy, [38, 10]), strategy.num_workers
    pipelines = [
        (2, lambda parse: Lines(paths).map(parse).shuffle(20).batch(12)),
        (4, lambda parse: Lines(paths).map(parse, AUTOTUNE).repeat(2).batch(12)),
        (
            2,
            lambda parse: (
                Dataset.list_files(paths).interleave(lambda p: Lines(p).map(parse), 2).batch(12)
            ),
        ),
        (2, lambda parse: Lines(paths).shuffle(20).batch(4).map(parse)),
        (2, lambda parse: Lines(paths).cache(shared("raw")).map(parse).batch(12)),
        (1, lambda parse: Lines(paths).map(parse).cache().shuffle(20).batch(12)),
        (1, lambda parse: Lines(paths).map(parse).cache(shared("rows")).batch(12)),
        (1, lambda parse: Lines(paths).map(parse).batch(4).cache(shared("batches"))),
    ]
    for number, (passes, make) in enumerate(pipelines):
        parse = Parser()
        dataset = make(parse)
        seen = rows(strategy, dataset) + rows(strategy, dataset)
        assert sorted(seen) == sorted(list(range(48)) * max(passes, 2)), number
        assert len(parse.lines) == passes * 48 // count, (number, len(parse.lines))


def case_different_seeds_and_abandoned_iterators(strategy):
    paths = text_files(strategy, [9, 3])
    lines = Dataset.list_files(paths).interleave(
        Lines, 2, num_parallel_calls=2, deterministic=False
    )
    dataset = numbers(lines).shuffle(12, seed=strategy.worker_index).repeat().batch(6).prefetch(9)
    if strategy.is_chief:
        next(iter(dataset))
    orders = [np.reshape(first(strategy, dataset, 4), (2, 12)) for _ in range(3)]
    assert (np.sort(orders) == np.arange(12)).all()
    assert len({tuple(order) for order in np.reshape(orders, (6, 12))}) == 6


def case_seeded_maps_give_each_row_its_own_noise(strategy):
    lines, scale = Lines(text_files(strategy, [9, 3])), tf.Variable(2.0)

    def noise(line):
        draw = lambda: tf.random.uniform([], seed=1)  # noqa: E731
        return scale * tf.cond(tf.strings.length(line) > 0, draw, lambda: 0.0)

    for dataset in (lines.map(noise).batch(6), lines.map(noise, AUTOTUNE).batch(2).cache()):
        assert len(set(rows(strategy, dataset))) == 12


def case_files_in_another_order_under_another_root(strategy):
    days = range(4)
    paths = [written(own(strategy, f"day={d}/data.txt"), range(5 * d, 5 * d + 5)) for d in days]
    dataset = numbers(Lines(paths[::-1] if strategy.worker_index else paths)).batch(4)
    table = tf.data.experimental.CsvDataset(paths[::-1] if strategy.worker_index else paths, [0])
    with warnings() as seen:
        assert steps(strategy, table.map(lambda n: n).batch(20)) == [list(range(20))]
        assert steps(strategy, dataset) == np.arange(20).reshape(5, 4).tolist()
        shuffled = with_policy(dataset.shuffle(5), Policy.DATA)
        assert rows(strategy, shuffled) == list(range(20))
    assert not seen
    if strategy.num_workers > 1:
        with pytest.raises(ValueError, match="in another order"):
            steps(strategy, with_policy(dataset, Policy.FILE))


def case_different_data_is_reported(strategy):
    needs_workers(strategy)
    start = 100 * strategy.worker_index
    lines = Lines([written(own(strategy, f"{i}.txt"), range(start, start + 6)) for i in range(3)])
    for dataset in (numbers(lines).shuffle(9).batch(4), numbers(lines.batch(4))):
        with pytest.raises(ValueError, match="hold different data"):
            steps(strategy, dataset)
    generated = Dataset.from_generator(
        lambda: range(start, start + 8), output_signature=tf.TensorSpec([], tf.int64)
    )
    for dataset, text in (
        (generated.shuffle(8).batch(4), "batches differ"),
        (generated.cache(shared("generated")).batch(4), "Only the chief"),
        (generated.cache(shared("generated")).batch(2), "Only the chief"),
        (with_policy(numbers(lines).shuffle(9).batch(4), Policy.DATA), "files differ"),
    ):
        with warnings() as seen:
            steps(strategy, dataset)
        assert len(seen) == 1 and text in seen[0], seen


def case_caches_in_files(strategy):
    paths = text_files(strategy, [9, 3, 2])
    pipelines = [
        lambda path: Dataset.range(14).cache(path).batch(4),
        lambda path: (
            Dataset.zip(Dataset.range(14).cache(path), Lines(paths)).batch(4).map(lambda n, _: n)
        ),
        lambda path: (
            Dataset.range(14).cache(path) if strategy.is_chief else Dataset.range(14)
        ).batch(4),
        lambda path: numbers(Lines(paths).cache(path)).batch(4),
        lambda path: numbers(Lines(paths)).cache(path).batch(4),
        lambda path: numbers(Lines(paths)).batch(4).cache(path),
        lambda path: with_policy(numbers(Lines(paths)).cache(path).batch(4), Policy.FILE),
        lambda path: numbers(Lines(paths)).snapshot(path).batch(4),
    ]
    for number, make in enumerate(pipelines):
        if strategy.is_chief:
            plain(make(shared(f"filled-{number}")))
        strategy.barrier()
        for name in ("new", "new", "filled"):
            dataset = make(shared(f"{name}-{number}"))
            assert rows(strategy, dataset) == list(range(14)), (number, name)
            strategy.barrier()


def case_ragged_records_in_a_function(strategy):
    lines = numbers(Lines(text_files(strategy, [4, 1])))
    parsed = lines.map(lambda n: {"n": n, "ragged": tf.ragged.range(n), "none": None})
    for dataset in (parsed.batch(4), parsed.batch(4).cache(), lines.cache().batch(2, True)):
        distributed = strategy.experimental_distribute_dataset(dataset.map(lambda x: x))
        for each in (distributed, strategy.experimental_distribute_dataset(dataset)):

            @tf.function
            def total(batches):
                result = tf.constant(0, tf.int64)
                for batch in batches:
                    leaf = batch["ragged"] if isinstance(batch, dict) else batch
                    result += tf.reduce_sum(strategy.gather(leaf, 0))
                return result

            assert total(each) == (10 if isinstance(dataset.element_spec, dict) else 6)


def case_sparse_batches_keep_their_width(strategy):
    lines = numbers(Lines(text_files(strategy, [7, 3])))
    dataset = lines.map(lambda n: tf.sparse.from_dense(tf.range(n))).batch(4)
    batches = strategy.experimental_distribute_dataset(dataset)
    for batch, expected in zip(batches, dataset, strict=True):
        joined = strategy.gather(batch, 0)
        np.testing.assert_array_equal(tf.sparse.to_dense(joined), tf.sparse.to_dense(expected))


def case_iterator_checkpoints(strategy):
    lines = Lines(text_files(strategy, [17, 3]))
    for make in (lambda: numbers(lines).shuffle(9).batch(4), lambda: numbers(lines.batch(4))):
        before = iter(strategy.experimental_distribute_dataset(make()))
        seen = strategy.gather(next(before), 0).numpy().tolist()
        path = tf.train.Checkpoint(position=before).write(own(strategy, "position"))
        after = iter(strategy.experimental_distribute_dataset(make()))
        tf.train.Checkpoint(position=after).read(path).assert_consumed()
        assert sorted(seen + rows(strategy, after)) == list(range(20))


def case_iterator_checkpoints_from_sharing_by_file(strategy):
    """`tests/data/README.md` says how they were written."""
    if (strategy.num_workers, strategy.num_replicas_in_sync) != (2, 2):
        raise unittest.SkipTest("The stored files are of two workers with a device each.")
    lines = numbers(Lines(text_files(strategy, [8, 8])))
    stored = Path(__file__).resolve().parents[1] / "data/c8a08e0"
    for name, dataset, rest in (
        ("files", lines.batch(4), [*range(2, 8), *range(10, 16)]),
        ("take", lines.take(12).batch(4), list(range(4, 12))),
    ):
        iterator = iter(strategy.experimental_distribute_dataset(dataset))
        path = f"{stored}/{name}-{strategy.worker_index}"
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(shared(""))  # The checkpoints name the files without a folder.
            tf.train.Checkpoint(position=iterator).read(path).assert_consumed()
            assert rows(strategy, iterator) == rest


def case_iterator_checkpoints_of_commit_f455b45(strategy):
    """`tests/data/README.md` says how they were written."""
    if (strategy.num_workers, strategy.num_replicas_in_sync) != (2, 2):
        raise unittest.SkipTest("The stored files are of two workers with a device each.")
    text_files(strategy, [8, 8])
    stored, names = Path(__file__).resolve().parents[1] / "data/f455b45", ["0.txt", "1.txt"]
    parse = lambda line: tf.strings.to_number(line, tf.int64)  # noqa: E731
    pipelines = {
        "slices": lambda: numbers(Lines(names)).shuffle(6, seed=1).repeat(2).batch(4),
        "batches": lambda: Lines(names).batch(2).map(parse, 2),
        "cached": lambda: numbers(Lines(names)).cache().batch(2).map(tf.square),
        "memory": lambda: Dataset.range(16).shuffle(6).map(tf.square).batch(2),
    }
    unseeded_rest = [[1, 49], [16, 100], [0, 81], [4, 64], [36, 196], [225, 169], [144, 121]]
    tf.random.set_seed(None)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(shared(""))
        for name, make in pipelines.items():
            iterator = iter(strategy.experimental_distribute_dataset(make()))
            path = f"{stored}/{name}-{strategy.worker_index}"
            tf.train.Checkpoint(position=iterator).read(path).assert_consumed()
            rest = unseeded_rest if name == "memory" else plain(make())[1:]
            assert steps(strategy, iterator) == rest, name


def case_map_of_pipelines_for_each_worker(strategy):
    dataset = strategy.distribute_datasets_from_function(
        lambda c: Dataset.range(7).shard(c.num_input_pipelines, c.input_pipeline_id).batch(2)
    )
    assert rows(strategy, dataset.map(tf.square).prefetch(1)) == [n * n for n in range(7)]


def case_keras_on_unequal_files(strategy):
    table = np.random.default_rng(0).normal(size=(48, 4)).astype("float32")
    paths = [own(strategy, f"{i}.tfrecord") for i in range(2)]
    for path, part in zip(paths, np.split(table, [36]), strict=True):
        with tf.io.TFRecordWriter(path) as writer:
            for row in part:
                writer.write(row.tobytes())

    def parse(record):
        row = tf.reshape(tf.io.decode_raw(record, tf.float32), [4])
        return row[:3], tf.cast(row[3:] > 0, tf.float32)

    data, results = tf.data.TFRecordDataset(paths).map(parse).repeat().batch(12), []
    for each in (tf.distribute.get_strategy(), strategy):
        with each.scope():
            dense = keras.layers.Dense(1, "sigmoid", kernel_initializer="ones")
            model = keras.Sequential([keras.Input((3,)), dense])
            model.compile("sgd", "binary_crossentropy")
        given = each.experimental_distribute_dataset(data) if each is strategy else data
        weights = {0: 1.0, 1: 3.0}
        model.fit(given, steps_per_epoch=4, class_weight=weights, shuffle=False, verbose=0)
        results.append([*dense.kernel.numpy().ravel(), model.evaluate(data, steps=4, verbose=0)])
    np.testing.assert_allclose(*results, rtol=2e-5)
