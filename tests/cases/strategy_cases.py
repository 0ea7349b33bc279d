"""The strategy API. These cases assert for themselves, on any number of replicas above one."""

import copy
import mmap
import os
import traceback
import unittest
from pathlib import Path

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import tfdist_values
from cases import needs_workers

OPS = {"SUM": np.sum, "MEAN": np.mean, "MIN": np.min, "MAX": np.max, "PRODUCT": np.prod}


def context():
    return tf.distribute.get_replica_context()


def ancestors(op):
    found, pending = set(), [op]
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += [*op.control_inputs, *(tensor.op for tensor in op.inputs)]
    return found


def replica_id():
    return int(tf.get_static_value(context().replica_id_in_sync_group))


def by_replica(strategy, make):
    return strategy.experimental_distribute_values_from_function(
        lambda context: make(context.replica_id_in_sync_group)
    )


def eager_and_traced(function):
    return function(), tf.function(function)()


def local(strategy, value):
    return strategy.experimental_local_results(value)


def case_every_dtype_and_op(strategy):
    count, rng = strategy.num_replicas_in_sync, np.random.default_rng(0)
    small = rng.integers(1, 4, (count, 2, 3))
    floats = ["float16", tf.bfloat16.as_numpy_dtype, "float32", "float64"]
    integers = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
    for op, oracle in OPS.items():
        arrays = [small.astype(dtype) for dtype in floats + integers]
        if op in ("MIN", "MAX"):
            arrays += [small > 1, small.astype("uint64") + np.uint64(2**63 - 2)]
        else:
            arrays += [(small + 1j * small[::-1]).astype(c) for c in ("complex64", "complex128")]
        if op == "SUM":
            arrays += [small + 2**60, small[:, 0, 0], small[:, :0]]
        values = by_replica(strategy, lambda r, arrays=arrays: [tf.constant(a[r]) for a in arrays])

        def both(op=op, values=values):
            inside = strategy.run(lambda v: context().all_reduce(op, v), (values,))
            return inside, strategy.reduce(op, values, axis=None)

        for inside, outside in eager_and_traced(both):
            for results in (*local(strategy, inside), outside):
                for got, array in zip(results, arrays, strict=True):
                    if op == "MEAN":
                        assert_allclose(np.complex128(got), oracle(np.complex128(array), 0), 1e-2)
                    else:
                        assert got.dtype == array.dtype
                        assert_array_equal(got, oracle(array, 0).astype(array.dtype))
    with pytest.raises(TypeError, match="SUM of string values has no meaning"):
        strategy.reduce("SUM", by_replica(strategy, lambda r: tf.constant("a")), axis=None)


def case_reduce_along_axes(strategy):
    count = strategy.num_replicas_in_sync
    parts = [np.random.default_rng(r).normal(size=(r, 3)) for r in range(count)]
    value = by_replica(strategy, lambda r: tf.constant(parts[r]))
    for op, oracle in OPS.items():
        for axis in (0, -2, (0, 1)):
            assert_allclose(strategy.reduce(op, value, axis), oracle(np.concatenate(parts), axis))


def case_gather_every_kind(strategy):
    count = strategy.num_replicas_in_sync

    def make(r):
        dense = tf.fill([r, 2], r + 1)
        return {
            "dense": dense,
            "text": tf.constant([b"a\0" * r] * r, tf.string),
            "ragged": tf.RaggedTensor.from_row_lengths(tf.fill([r], r), [r, 0]),
            "sparse": tf.sparse.from_dense(dense),
            "complex": tf.cast(dense, tf.complex64),
        }

    values, parts = by_replica(strategy, make), [make(r) for r in range(count)]

    def both():
        inside = strategy.run(lambda v: context().all_gather(v, 0), (values,))
        return inside, strategy.gather(values, 0)

    for inside, outside in eager_and_traced(both):
        for got in (*local(strategy, inside), outside):
            for key in ("dense", "text", "complex"):
                assert_array_equal(got[key], tf.concat([part[key] for part in parts], 0))
            assert got["ragged"].to_list() == tf.concat([p["ragged"] for p in parts], 0).to_list()
            assert_array_equal(tf.sparse.to_dense(got["sparse"]), got["dense"])
    wide = strategy.gather(by_replica(strategy, lambda r: tf.fill([2, r], r)), axis=-1)
    assert_array_equal(wide, [[r for r in range(count) for _ in range(r)]] * 2)
    with pytest.raises(ValueError, match="Cannot gather a value of shape"):
        strategy.gather(by_replica(strategy, lambda r: tf.constant(r)), axis=0)


def case_packs_and_unknown_shapes(strategy):
    count = strategy.num_replicas_in_sync
    options = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=256)

    @tf.function(input_signature=[tf.TensorSpec([], tf.int32)])
    def run(size):
        def step():
            values = [tf.range(size * k, dtype=tf.float32) + replica_id() for k in (1, 3, 0, 2)]
            return context().all_reduce("SUM", values, options)

        return strategy.run(step)

    for size in (5, 40, 300_000):
        for results in local(strategy, run(size)):
            for got, k in zip(results, (1, 3, 0, 2), strict=True):
                assert_array_equal(got, np.arange(size * k) * count + sum(range(count)))


def case_large_sums(strategy):
    """Sizes on both sides of where the transports change their method, or cut a sum in pieces."""
    count = strategy.num_replicas_in_sync
    for size in (1_000, 70_001, 300_007, 2_500_009):
        base = np.random.default_rng(size).integers(-99, 99, size).astype("float32")

        def step(base=base):
            return context().all_reduce("SUM", tf.roll(base, replica_id(), 0))

        expected = sum(np.roll(base, replica) for replica in range(count))
        for total in local(strategy, strategy.run(step)):
            assert_array_equal(total, expected)


def case_unmapped_memory_leaves_no_trace(strategy):
    """Each exchange in a graph unmaps some. Left to itself, UCX would grow by 13 MiB here."""
    before = psutil.Process().memory_info().rss
    for _ in range(100_000):
        mmap.mmap(-1, 16384).close()
    assert psutil.Process().memory_info().rss - before < 6 << 20


def case_results_do_not_share_memory(strategy):
    """Buffers are reused, but never one that a live tensor still points into."""
    reduce = tf.function(lambda x: strategy.reduce("SUM", strategy.run(lambda: x + 0), None))
    kept = [reduce(tf.fill([100_000], float(i))) for i in range(4)]
    for i, result in enumerate(kept):
        assert_array_equal(result, i * strategy.num_replicas_in_sync)


def case_reduce_to_and_update(strategy):
    count, extended = strategy.num_replicas_in_sync, strategy.extended
    with strategy.scope():
        variable = tf.Variable([1.0, 2.0])
        with extended.colocate_vars_with(variable):
            assert tf.Variable(0.0).devices == variable.devices
    assert extended.value_container(variable.values[-1]) is variable
    assert extended.variable_created_in_scope(variable)
    assert not extended.variable_created_in_scope(tf.Variable(1.0))

    def merge(strategy, value, slices):
        total, rows = extended.batch_reduce_to("SUM", [(value, variable), (slices, variable)])
        assert isinstance(total, tfdist_values.Mirrored)
        assert isinstance(rows.values[0], tf.IndexedSlices)
        extended.update(variable, lambda v, delta: v.scatter_add(delta), (rows,))
        return extended.update(variable, lambda v, delta: v.assign_add(delta), (total,))

    def step():
        r = replica_id()
        slices = tf.IndexedSlices(tf.ones([r]), tf.zeros([r], tf.int32), tf.constant([2]))
        return context().merge_call(merge, (tf.fill([2], 1.0), slices))

    eager_and_traced(lambda: strategy.run(step))
    expected = [1 + 2 * (count + sum(range(count))), 2 + 2 * count]
    for component in (*variable.values, extended.read_var(variable), copy.deepcopy(variable)):
        assert_allclose(component.numpy(), expected)
    for placed in (
        extended.broadcast_to(tf.ones(1), variable),
        extended.reduce_to("MEAN", by_replica(strategy, lambda r: tf.ones(1)), variable),
    ):
        assert placed.devices == variable.devices
    assert len(strategy.unwrap(variable)) == len(extended.worker_devices)
    assert extended.reduce_to("MEAN", 3.0, variable) == 3.0
    assert extended.reduce_to("SUM", 0, variable) == 0
    with pytest.raises(ValueError, match="plain value"):
        extended.reduce_to("SUM", 3.0, variable)
    with pytest.raises(NotImplementedError, match="TensorFlow 1"):
        strategy.make_dataset_iterator(tf.data.Dataset.range(1))


def case_initial_values_are_the_chiefs(strategy):
    w = strategy.worker_index
    makers = [
        lambda w: np.int64(2**62 + 1 + w),
        lambda w: np.complex128(1e-300j + w),
        lambda w: np.array([w == 0, w > 0]),
        lambda w: np.full(3, w, "float16"),
        lambda w: b"worker\0" + bytes([w]),
        lambda w: np.arange(100_000.0) + w,
    ]
    with strategy.scope():
        variables = [tf.Variable(make(w)) for make in makers[:2]]
        if w == 1:  # A read on one worker must not upset the others.
            assert variables[0].numpy() == makers[0](0)
        variables += [tf.Variable(make(w)) for make in makers[2:]]
    late = []

    def step():
        if not late:
            late.append(tf.Variable(tf.ones(2) * (w + 1), aggregation=tf.VariableAggregation.MEAN))
        return late[0].assign_add([replica_id() * 2.0] * 2)

    tf.function(lambda: strategy.run(step))()
    for variable, make in zip(variables, makers, strict=True):
        for component in variable.values:
            assert_array_equal(component.numpy(), make(0))
    for component in late[0].values:
        assert_allclose(component.numpy(), strategy.num_replicas_in_sync)


def case_aggregations(strategy):
    count = strategy.num_replicas_in_sync
    total = sum(range(1, count + 1))
    for name, expected in {"SUM": total, "MEAN": total / count, "ONLY_FIRST_REPLICA": 1}.items():
        for synchronization in (
            tf.VariableSynchronization.ON_WRITE,
            tf.VariableSynchronization.ON_READ,
        ):
            with strategy.scope():
                v = tf.Variable(
                    5.0,
                    False,
                    synchronization=synchronization,
                    aggregation=tf.VariableAggregation[name],
                )
            eager_and_traced(lambda v=v: strategy.run(lambda: v.assign_add(replica_id() + 1.0)))
            assert_allclose(v.numpy(), 5 + 2 * expected)


def case_collectives_in_control_flow(strategy):
    """With shared state and callbacks around them, which chain replicas in a plain tf.function."""
    count, calls = strategy.num_replicas_in_sync, []
    shared = tf.Variable(0)

    @tf.function
    def nested(x):
        return context().all_reduce("SUM", x)

    def step(x, turns):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = x
            for turn in tf.range(turns):
                shared.assign_add(1)
                y = nested(y) if turn % 2 == 0 else context().all_reduce("MEAN", y * y)
                tf.numpy_function(lambda: calls.append(1), [], [])
        shared.assign_add(1)
        return y, tape.gradient(y, x)

    @tf.function
    def run(turns):
        shared.assign(0)
        return strategy.run(step, (tf.constant(1.0), turns)), shared.read_value()

    results, additions = run(tf.constant(3))
    for y, gradient in local(strategy, results):
        assert_allclose([y, gradient], [count**3, 2 * count**3])
    replicas = len(strategy.extended.worker_devices)
    assert (additions, len(calls)) == (4 * replicas, 3 * replicas)
    for result in local(strategy, strategy.run(lambda: nested(nested(tf.ones(()))))):
        assert result == count**2


def case_merge_call_only_at_the_top(strategy):
    def step():
        return context().merge_call(lambda s, v: s.reduce("SUM", v, None), (tf.ones(()) + 0,))

    for result in local(strategy, strategy.run(tf.function(step))):
        assert result == strategy.num_replicas_in_sync
    with pytest.raises(RuntimeError, match="merge_call was called inside tf.cond"):
        tf.function(lambda flag: strategy.run(lambda: tf.cond(flag, step, step)))(tf.constant(True))


def case_compiled_steps(strategy):
    with strategy.scope():
        weight, optimizer = (
            tf.Variable([1.0]),
            keras.optimizers.SGD(1.0, gradient_accumulation_steps=2),
        )
    step = tf.function(lambda: optimizer.apply([tf.ones(1)], [weight]), jit_compile=True)
    whole = tf.function(lambda: strategy.run(step.python_function), jit_compile=True)
    for run in (lambda: strategy.run(step), tf.function(lambda: strategy.run(step)), whole):
        run(), run()
    for component in weight.values:
        assert_allclose(component.numpy(), 1 - 3 * strategy.num_replicas_in_sync)


def case_errors_keep_their_type(strategy):
    def failing_step():
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as caught:
        strategy.run(failing_step)
    assert "failing_step" in "".join(traceback.format_tb(caught.tb))
    assert strategy.reduce("SUM", strategy.run(lambda: tf.ones(()) + 0), None) > 1


def case_summaries_come_from_replica_0(strategy):
    writer = tf.summary.create_file_writer(f"{os.environ['CASE_DIR']}/{strategy.worker_index}")
    with writer.as_default():
        for wrote in eager_and_traced(lambda: strategy.run(lambda: tf.summary.write("x", 1.0, 0))):
            flags = strategy.gather(strategy.run(lambda flag: flag[None], (wrote,)), 0)
            assert_array_equal(flags, np.arange(strategy.num_replicas_in_sync) == 0)


def case_object_collectives(strategy):
    index, size = strategy.worker_index, strategy.num_workers
    assert strategy.is_chief == (index == 0)
    assert strategy.all_gather_object("x" * 300 * index) == ["x" * 300 * w for w in range(size)]
    assert strategy.broadcast_object({"from": index}) == {"from": 0}
    assert strategy.broadcast_object(bytes([index]) * 999, size - 1) == bytes([size - 1]) * 999
    strategy.barrier()
    with pytest.raises(RuntimeError, match="Move it out of tf.function"):
        tf.function(strategy.barrier)()


def case_compressed_gradients(strategy):
    """Far beyond half precision's range in both directions, and with an overflow that must show."""
    count = strategy.num_replicas_in_sync
    gradient = np.random.default_rng(0).uniform(0.5, 1, 1000).astype("float32")
    for compression, tolerance in (("fp16", 2e-3), ("bf16", 2e-2)):
        if strategy.num_workers == 1:
            return
        devices = strategy.extended.worker_devices
        lossy = type(strategy)(devices=devices, compression=compression)
        for scale in (1e-20, 1.0, 1e30, np.inf):
            with lossy.scope():
                weight, optimizer = tf.Variable(tf.zeros(1000)), keras.optimizers.SGD(1.0)

            def step(weight=weight, optimizer=optimizer, grad=gradient * scale):
                optimizer.apply([tf.constant(grad)], [weight])
                return context().all_reduce("SUM", tf.constant(gradient))

            exact = local(lossy, tf.function(lossy.run)(step))[0]
            assert_allclose(exact, count * gradient, 1e-6)
            assert_allclose(-weight.numpy(), count * gradient * scale, tolerance)
            if scale == 1:
                assert not np.allclose(-weight.numpy(), exact, 1e-5), "nothing was compressed"
                copies = strategy.all_gather_object(weight.numpy())
                assert_array_equal(copies[0], copies[-1])


def case_exchanges_are_few(strategy):
    needs_workers(strategy)
    monitor = strategy._workers.process_group.monitor

    def exchanges(work):
        before = monitor.exchanges
        work()
        return monitor.exchanges - before

    def create():
        with strategy.scope():
            return [tf.Variable(float(i)) for i in range(200)]

    assert exchanges(create) == 1
    with strategy.scope():
        weight = tf.Variable([1.0])
        optimizer = keras.optimizers.SGD(gradient_accumulation_steps=3)
        optimizer.build([weight])
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("adam", "mse", metrics=["mae", "mse", keras.metrics.AUC()])
    step = tf.function(lambda: strategy.run(lambda: optimizer.apply([tf.ones(1)], [weight])))
    step()  # The first call also compares the workers' variables.
    assert exchanges(lambda: [step() for _ in range(6)]) == 2

    def fit(steps):
        rows = np.zeros((4 * steps, 1))
        return exchanges(lambda: model.fit(rows, rows, batch_size=4, verbose=0))

    fit(2)
    assert fit(3) - fit(2) == 2  # The batch, and the gradients with the metrics.


def case_an_update_ends_before_the_next_exchange(strategy):
    needs_workers(strategy)
    if "CPU" not in strategy.extended.worker_devices[0]:
        raise unittest.SkipTest("A GPU works on while the host waits.")
    with strategy.scope():
        weights = [tf.Variable([1.0]) for _ in range(3)]
        optimizer = keras.optimizers.Adam()

    def on_replica():
        optimizer.apply([tf.ones(1)] * 3, weights)
        return tf.ones(())

    step = tf.function(lambda: strategy.reduce("SUM", strategy.run(on_replica), None))
    assert step() == strategy.num_replicas_in_sync
    graph = step.get_concrete_function().graph
    earlier = ancestors([op for op in graph.get_operations() if op.type == "PyFunc"][-1])
    written = {op.inputs[0].name for op in earlier if op.type == "AssignVariableOp"}
    placeholders = {id(handle): inner.name for handle, inner in graph.captures}
    assert {placeholders[id(weight.values[0].handle)] for weight in weights} <= written


def case_collectives_are_named_in_the_profiler(strategy):
    needs_workers(strategy)
    folder = Path(os.environ["CASE_DIR"], str(strategy.worker_index))
    step = tf.function(lambda: strategy.run(lambda: context().all_reduce("MAX", tf.ones(1))))
    step()
    with tf.profiler.experimental.Profile(str(folder)):
        step()
    (trace,) = folder.rglob("*.xplane.pb")
    assert b"tfdist all_reduce MAX" in trace.read_bytes()
