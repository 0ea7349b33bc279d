"""Checks of sums on the devices, for any strategy. As a program, this is one worker."""

import pickle
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import jobs
import strategies
from strategies.cluster.discovery import discover
from strategies.collectives.communicator import Communicator
from strategies.collectives.cross_device_ops import Algorithm
from strategies.extended import Extended
from strategies.transport import join

MODES = {"eager": lambda function: function, "traced": tf.function}
KERAS_CASE = "keras_cases.uneven_last_batch"


def rewired(strategy, devices, hint, num_packs=1, bytes_per_pack=0):
    """Gives a strategy an algorithm, or devices, that it would not choose on this machine."""
    members = strategy.all_gather_object(list(devices))
    algorithm = Algorithm(hint, num_packs)
    communicator = Communicator(devices, members, strategy._workers, algorithm, bytes_per_pack)
    tf.distribute.Strategy.__init__(strategy, Extended(strategy, communicator, None))
    return strategy


def all_reduce(value, op="SUM", options=None):
    return tf.distribute.get_replica_context().all_reduce(op, value, options)


def rank():
    """Counts from 1."""
    return int(tf.distribute.get_replica_context().global_index) + 1


def sum_of_ranks(strategy):
    return sum(range(strategy.num_replicas_in_sync + 1))


def on_each(strategy, mode, step):
    return strategy.experimental_local_results(MODES[mode](lambda: strategy.run(step))())


def hidden(tensor):
    """The same value, with a shape that the trace does not know."""
    return tensor if tf.executing_eagerly() else tf.compat.v1.placeholder_with_default(tensor, None)


def check_mixed_values(strategy, mode):
    def step():
        slices = tf.IndexedSlices(tf.fill([rank(), 2], 1.0), tf.range(rank()), tf.constant([9, 2]))
        dtypes = (tf.int32, tf.float32, tf.float64, tf.int64, tf.float16, tf.bfloat16, tf.complex64)
        dense = [tf.cast(tf.reshape(tf.range(6), [2, 3]) * rank(), dtype) for dtype in dtypes]
        return all_reduce([dense, slices, tf.zeros([0, 3]), float(rank())])

    total, count = sum_of_ranks(strategy), strategy.num_replicas_in_sync
    for dense, slices, empty, scalar in on_each(strategy, mode, step):
        for tensor in dense:
            np.testing.assert_array_equal(tensor, np.arange(6).reshape(2, 3) * total)
        assert [tensor.dtype.size for tensor in dense] == [4, 4, 8, 8, 2, 2, 8]
        assert slices.indices.numpy().tolist() == [i for r in range(count) for i in range(r + 1)]
        assert (empty.shape, float(scalar)) == ((0, 3), total)


def check_empty_and_unknown_shapes(strategy, mode):
    def step():
        values = [tf.zeros([0, 2]), tf.fill([1], float(rank())), tf.fill([2, 2], float(rank()))]
        return [all_reduce(hidden(value) if rank() == 2 else value) for value in values]

    for empty, one, square in on_each(strategy, mode, step):
        assert empty.shape == (0, 2)
        np.testing.assert_array_equal(one, [sum_of_ranks(strategy)])
        np.testing.assert_array_equal(square, np.full((2, 2), sum_of_ranks(strategy)))


def check_gradients_in_control_flow(strategy, mode):
    def body(i, y):
        return i + 1, tf.cond(i % 2 == 0, lambda: all_reduce(y * y, "MEAN"), lambda: 2 * y)

    def step():
        x = tf.constant(float(rank()))
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.while_loop(lambda i, _: i < 3, body, (tf.constant(0), x))[1]
        return x, y, tape.gradient(y, x)

    mean_square = np.mean(np.arange(1, strategy.num_replicas_in_sync + 1) ** 2)
    for x, y, gradient in on_each(strategy, mode, step):
        np.testing.assert_allclose(y, 4 * mean_square**2, rtol=1e-5)
        np.testing.assert_allclose(gradient, 16 * mean_square * x, rtol=1e-5)


def check_packs_of_one_size_stay_apart(strategy, mode):
    options = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=400)

    def step():
        return all_reduce([tf.fill([100], float(i * rank())) for i in range(8)], options=options)

    for totals in on_each(strategy, mode, step):
        expected = np.arange(8)[:, None] * np.full(100, sum_of_ranks(strategy))
        np.testing.assert_array_equal(totals, expected)


def check_gathers_of_any_length(strategy, mode):
    def part(index, dtype):
        return tf.cast(tf.reshape(tf.range(6 * (index - 1)) + index, [2, index - 1, 3]), dtype)

    def step():
        parts = [part(rank(), dtype) for dtype in dtypes]
        parts += [hidden(parts[0]), tf.zeros([0, rank(), 2])]
        return tf.distribute.get_replica_context().all_gather(parts, -2)

    dtypes = (tf.float32, tf.float16, tf.bfloat16, tf.int32, tf.uint8)
    whole = np.concatenate([part(r + 1, tf.int32) for r in range(strategy.num_replicas_in_sync)], 1)
    for *gathered, empty in on_each(strategy, mode, step):
        assert [tensor.dtype for tensor in gathered] == [*dtypes, tf.float32]
        assert empty.shape == (0, sum_of_ranks(strategy), 2)
        for tensor in gathered:
            np.testing.assert_array_equal(tf.cast(tensor, tf.int32), whole)


def check_reduce_scatter(strategy, mode):
    def step():
        values = tf.range(2.0 * strategy.num_replicas_in_sync) * rank()
        return rank(), tf.distribute.get_replica_context().reduce_scatter("SUM", values)

    for index, own in on_each(strategy, mode, step):
        np.testing.assert_array_equal(own, (np.arange(-2, 0) + 2 * index) * sum_of_ranks(strategy))


def check_outside_the_replicas(strategy, mode):
    def reduce():
        values = strategy.run(lambda: (tf.fill([3], float(rank())), tf.constant(rank())))
        placed = strategy.extended.reduce_to(tf.distribute.ReduceOp.SUM, values[0], values[0])
        return strategy.reduce("SUM", values), strategy.experimental_local_results(placed)

    (floats, integer), copies = MODES[mode](reduce)()
    assert int(integer) == sum_of_ranks(strategy)
    for total in (floats, *copies):
        np.testing.assert_array_equal(total, [sum_of_ranks(strategy)] * 3)


CHECKS = {name[6:]: check for name, check in dict(globals()).items() if name.startswith("check_")}


def different_shapes():
    """The sizes are alike, so the collective itself would not notice."""
    return all_reduce(hidden(tf.ones([2, 3] if rank() == 1 else [3, 2])))


def main(folder, count):
    parts = [tf.config.LogicalDeviceConfiguration()] * int(count)
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    join.start_server(discover(None, None), 90)  # Under MPI, only GPU workers would start it.
    devices = [f"CPU:{index}" for index in range(int(count))]
    strategy = strategies.MultiWorkerMirroredStrategy(devices=devices, timeout=90)
    rewired(strategy, strategy.extended.worker_devices, "ring")
    for check in CHECKS.values():
        for mode in MODES:
            check(strategy, mode)
    report = {"strategy": repr(strategy), "keras": jobs.run_case(KERAS_CASE, strategy, folder)}
    report["launched"] = bool(strategy.extended._communicator._ring._functions)
    try:
        on_each(strategy, "traced", different_shapes)
    except (ValueError, tf.errors.OpError) as error:
        report["error"] = str(error)
    Path(folder, f"{strategy.worker_index}.result").write_bytes(pickle.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
