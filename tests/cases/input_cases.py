"""Distributed input. These cases assert for themselves, on any number of replicas above one."""

import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

from cases import needs_workers

Policy = tf.data.experimental.AutoShardPolicy


def with_policy(dataset, policy):
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = policy
    return dataset.with_options(options)


def steps(strategy, dataset):
    if isinstance(dataset, tf.data.Dataset):
        dataset = strategy.experimental_distribute_dataset(dataset)
    return [strategy.gather(batch, 0).numpy().tolist() for batch in dataset]


def rows(strategy, dataset):
    return sorted(row for step in steps(strategy, dataset) for row in step)


def text_files(strategy, lengths):
    """Files that hold the numbers from 0 on, a line each."""
    paths = [f"{os.environ['CASE_DIR']}/{index}.txt" for index in range(len(lengths))]
    if strategy.is_chief:
        for path, end, length in zip(paths, np.cumsum(lengths), lengths, strict=True):
            Path(path).write_text("".join(f"{row}\n" for row in range(end - length, end)))
    strategy.barrier()
    return paths


def numbers(lines):
    return lines.map(lambda line: tf.strings.to_number(line, tf.int64))


def case_records_are_mapped_by_one_worker_each(strategy):
    paths, read = text_files(strategy, [7, 1, 12, 5]), []

    def noted(line):
        return tf.ensure_shape(
            tf.numpy_function(lambda x: read.append(x) or x, [line], tf.string), []
        )

    listed = tf.data.Dataset.list_files(f"{os.environ['CASE_DIR']}/*.txt")
    for lines in (tf.data.TextLineDataset(paths), listed.interleave(tf.data.TextLineDataset)):
        read.clear()
        assert rows(strategy, numbers(lines.map(noted)).shuffle(9).batch(5)) == list(range(25))
        assert sum(strategy.all_gather_object(len(read))) == 25


def case_take_means_what_it_does_on_one_device(strategy):
    lines = numbers(tf.data.TextLineDataset(text_files(strategy, [6, 6, 6])))
    assert steps(strategy, lines.skip(2).take(7).batch(4)) == [[2, 3, 4, 5], [6, 7, 8]]


def case_shard_policies(strategy):
    workers, index = strategy.num_workers, strategy.worker_index
    lines = numbers(tf.data.TextLineDataset(text_files(strategy, [4, 4, 4]))).batch(6)
    assert steps(strategy, with_policy(lines, Policy.DATA)) == np.arange(12).reshape(2, 6).tolist()
    assert rows(strategy, with_policy(lines, Policy.FILE)) == list(range(12))
    own = tf.data.Dataset.range(10).shard(workers, index).batch(5)
    assert rows(strategy, with_policy(own, Policy.OFF)) == list(range(10))
    if workers > 1:
        hinted = tf.data.Dataset.range(10).shard(tf.data.experimental.SHARD_HINT, 0).batch(4)
        assert rows(strategy, with_policy(hinted, Policy.HINT)) == list(range(10))
        with pytest.raises(ValueError, match="does not start from a list of files"):
            steps(strategy, with_policy(own, Policy.FILE))


def case_workers_with_different_data(strategy):
    needs_workers(strategy)
    index = strategy.worker_index
    in_memory = tf.data.Dataset.from_tensor_slices(np.arange(8) + 100 * index)
    for dataset in (in_memory, in_memory.shuffle(8), tf.data.Dataset.range(8 + index)):
        with pytest.raises(ValueError, match="hold different data"):
            steps(strategy, dataset.batch(4))
    generated = tf.data.Dataset.from_generator(
        lambda: range(4 + 4 * index), output_signature=tf.TensorSpec([], tf.int64)
    )
    with pytest.raises(ValueError, match="data of worker 0 ended before"):
        steps(strategy, generated.batch(4))


def case_every_kind_of_element_in_empty_shares(strategy):
    def pipeline(context=None):
        ids = tf.data.Dataset.range(5 if context is None or context.input_pipeline_id == 0 else 0)
        return ids.batch(4 if context is None else 2).map(
            lambda i: {
                "open": tf.ensure_shape(
                    tf.numpy_function(lambda i: np.c_[i, i], [i], tf.int64), [None, None]
                ),
                "text": tf.as_string(i),
                "ragged": tf.ragged.range(i),
                "sparse": tf.sparse.from_dense(i[:, None]),
                "none": None,
            }
        )

    for dataset in (
        strategy.experimental_distribute_dataset(pipeline()),
        strategy.distribute_datasets_from_function(pipeline),
    ):
        gather = tf.function(lambda iterator: strategy.gather(next(iterator), 0))
        iterator, traced = iter(dataset), []
        eager = [strategy.gather(batch, 0) for batch in dataset]
        with pytest.raises(tf.errors.OutOfRangeError):
            while True:
                traced.append(gather(iterator))
        for batches in (eager, traced):
            joined = {key: [batch[key] for batch in batches] for key in batches[0]}
            assert_array_equal(tf.concat(joined["open"], 0), np.c_[0:5, 0:5])
            assert_array_equal(tf.concat(joined["text"], 0), [b"0", b"1", b"2", b"3", b"4"])
            assert tf.concat(joined["ragged"], 0).to_list() == [list(range(i)) for i in range(5)]
            assert_array_equal(
                tf.sparse.to_dense(tf.sparse.concat(0, joined["sparse"])), np.c_[0:5]
            )
            assert joined["none"] == [None] * len(batches)


def case_iterators_in_functions(strategy):
    def make():
        return strategy.experimental_distribute_dataset(
            tf.data.Dataset.range(20).shuffle(20).batch(8)
        )

    def total(batch):
        return strategy.reduce("SUM", batch, axis=0)

    @tf.function
    def drain(iterator):
        result = tf.constant(0, tf.int64)
        for batch in iterator:
            result += total(batch)
        return result

    @tf.function
    def count_with_break(dataset):
        count = 0
        for _ in dataset:
            count += 1
            if count == 2:
                break
        return count

    dataset = make()
    assert [drain(iter(make())), drain(iter(dataset))] == [190, 190]
    assert drain.experimental_get_tracing_count() == 1
    assert count_with_break(dataset) == 2
    assert (
        dataset.reduce(tf.constant(0, tf.int64), lambda state, batch: state + total(batch)) == 190
    )
    assert tf.function(total, input_signature=[dataset.element_spec])(next(iter(dataset))) > 0
    assert iter(dataset).element_spec == dataset.element_spec


def case_per_replica_pipelines(strategy):
    options = tf.distribute.InputOptions(
        experimental_replication_mode=tf.distribute.InputReplicationMode.PER_REPLICA
    )
    dataset = strategy.distribute_datasets_from_function(
        lambda c: (
            tf.data.Dataset.range(11).shard(c.num_input_pipelines, c.input_pipeline_id).batch(2)
        ),
        options,
    )
    assert rows(strategy, dataset) == list(range(11))


def case_unbatched_dataset_is_refused(strategy):
    with pytest.raises(ValueError, match="no batch axis"):
        strategy.experimental_distribute_dataset(tf.data.Dataset.range(4))


def case_data_ends_inside_a_step(strategy):
    """The step has a collective that does not depend on its input."""
    with strategy.scope():
        count = tf.Variable(0, aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA)
    dataset = strategy.experimental_distribute_dataset(tf.data.Dataset.range(8).batch(4))

    @tf.function
    def step(iterator):
        strategy.run(lambda _: count.assign_add(1), (next(iterator),))

    for epoch in range(10):
        iterator = iter(dataset)
        with pytest.raises(tf.errors.OutOfRangeError):
            while True:
                step(iterator)
        assert strategy.num_workers == 1 or count.numpy() == 2 * (epoch + 1)
