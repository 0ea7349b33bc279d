"""Really runs the device collectives: TensorFlow's ring on CPUs, and NCCL where there are GPUs."""

import os
import pickle
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import ring_checks
import tensorflow as tf
from absl.testing import parameterized
from ring_checks import CHECKS, MODES, all_reduce, hidden, on_each, rank
from tensorflow.python.eager import context

import jobs
import strategies
from forkserver import forked

EVERY_CHECK = [(f"{name}_{mode}", check, mode) for name, check in CHECKS.items() for mode in MODES]


def ring(count=3, num_packs=1):
    devices = [f"CPU:{index}" for index in range(count)]
    return strategies.MirroredStrategy(devices, strategies.HierarchicalCopyAllReduce(num_packs))


def slowly(value, seconds):
    late = tf.numpy_function(
        lambda v: time.sleep(seconds) or v, [value], value.dtype, stateful=False
    )
    return tf.ensure_shape(late, value.shape)


def has_launched(strategy):
    return bool(strategy.extended._communicator._ring._functions)


class RingOnCpusTest(parameterized.TestCase):
    @parameterized.named_parameters(EVERY_CHECK)
    def test_check(self, check, mode):
        check(strategy := ring(), mode)
        self.assertTrue(has_launched(strategy))

    @parameterized.parameters(0, 2)
    def test_num_packs(self, num_packs):
        CHECKS["mixed_values"](ring(2, num_packs), "traced")

    @parameterized.parameters(*MODES)
    def test_different_shapes_raise_and_the_next_step_works(self, mode):
        strategy = ring(2)
        with self.assertRaisesRegex((ValueError, tf.errors.OpError), r"(?s)\(2, 3\).*\(3, 2\)"):
            on_each(strategy, mode, ring_checks.different_shapes)
        self.assertEqual(on_each(strategy, mode, lambda: all_reduce(1.0)), (2, 2))

    def test_different_packs_raise(self):
        options = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=4)

        def step():
            first = tf.ones([2]) if rank() == 1 else hidden(tf.ones([2]))
            return all_reduce([first, tf.ones([2])], options=options)

        with self.assertRaisesRegex(tf.errors.OpError, r"packs of \[1, 1\].*packs of \[2\]"):
            on_each(ring(2), "traced", step)

    def test_error_in_one_replica_leaves_the_ring_usable(self):
        strategy = ring(2)

        @tf.function
        def step(x):
            return strategy.run(lambda: all_reduce(tf.debugging.check_numerics(x / rank(), "x")))

        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "NaN"):
            step(tf.constant(np.nan))
        self.assertEqual(strategy.experimental_local_results(step(tf.constant(2.0))), (3, 3))

    def test_error_after_the_others_have_launched_leaves_the_ring_usable(self):
        strategy = ring(2)

        def on_replica(x):
            late = slowly(x, 0.3) if rank() == 2 else tf.constant(2.0)
            return all_reduce(tf.debugging.check_numerics(late, "x"))

        step = tf.function(lambda x: strategy.run(on_replica, (x,)).values)
        for _ in range(2):
            with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "NaN"):
                step(tf.constant(np.nan))
            self.assertEqual(step(tf.constant(1.0)), (3, 3))

    @parameterized.parameters(strategies.HierarchicalCopyAllReduce(), None)
    def test_a_slow_step_outlasts_the_timeout_and_survives_ctrl_c(self, ops):
        with mock.patch.dict(os.environ, TFDIST_TIMEOUT="0.4"):
            strategy = strategies.MirroredStrategy(["CPU:0", "CPU:1"], ops)

        @tf.function
        def step(x):
            value = strategy.run(lambda: all_reduce(x))
            return strategy.run(lambda v: all_reduce(v), (slowly(value.values[0], 1.5),)).values

        self.assertEqual(step(tf.constant(1.0)), (4, 4))
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with self.assertRaises(KeyboardInterrupt):
            step(tf.constant(1.0))
            time.sleep(1)
        self.assertEqual(on_each(strategy, "traced", lambda: all_reduce(1.0)), (2, 2))

    @parameterized.parameters(*MODES)
    def test_only_the_collective_moves_values_between_devices(self, mode):
        strategy = ring(2)
        with strategy.scope():
            variable = tf.Variable(tf.ones([4]), synchronization=tf.VariableSynchronization.ON_READ)

        def step():
            variable.assign(all_reduce(variable * 2.0))

        context.enable_run_metadata()
        self.addCleanup(context.disable_run_metadata)
        context.export_run_metadata()  # Drops the graphs that earlier tests have left.
        on_each(strategy, mode, step)
        functions = context.export_run_metadata().function_graphs
        graphs = [graph for function in functions for graph in function.partition_graphs]
        nodes = [{node.name: node for node in graph.node} for graph in graphs]
        sent = [
            own[n.input[0].partition(":")[0]].op
            for own in nodes
            for n in own.values()
            if n.op == "_Send"
        ]
        self.assertEqual(set(sent), {"Const"})  # What stands for a control edge.
        np.testing.assert_array_equal(variable.values, np.full((2, 4), 4))

    @parameterized.parameters(*MODES)
    def test_gradient_of_reduce(self, mode):
        strategy = ring(2)

        def gradient(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                total = strategy.reduce("SUM", strategy.run(lambda: x * x * rank()))
            return tape.gradient(total, x)

        self.assertEqual(MODES[mode](gradient)(tf.constant(2.0)), 12)

    @parameterized.product(ops=[strategies.HierarchicalCopyAllReduce(), None], mode=list(MODES))
    def test_gradient_of_a_function_with_independent_collectives(self, ops, mode):
        strategy = strategies.MirroredStrategy(["CPU:0", "CPU:1"], ops)

        @tf.function
        def forward(x):
            branch = tf.cond(x > 0, lambda: all_reduce(x), lambda: x)
            loop = tf.while_loop(
                lambda i, _: i < 2, lambda i, y: (i + 1, y + all_reduce(x)), (0, 0.0)
            )[1]
            return all_reduce(all_reduce(x * x)) + 10 * all_reduce(x) + 100 * branch + 1000 * loop

        def step():
            x = tf.constant(float(rank()))
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = forward(x)
            return tape.gradient(y, x)

        run = MODES[mode](lambda: strategy.run(step))
        for _ in range(20):
            self.assertEqual(run().values, (4228, 4236))

    def test_two_strategies_in_one_function(self):
        pair = ring(2), ring(2)

        @tf.function
        def totals(x):
            values = [s.run(lambda i=i: x * rank() * 10**i) for i, s in enumerate(pair)]
            return [s.reduce("SUM", value) for s, value in zip(pair, values, strict=True)]

        for _ in range(100):
            np.testing.assert_array_equal(totals(tf.ones([1])), [[3], [30]])

    @parameterized.parameters(
        ring_checks.KERAS_CASE,
        "keras_cases.embedding",
        "keras_cases.steps_per_execution",
        "keras_cases.batch_norm_synchronized",
        "keras_cases.gradient_accumulation",
        "batch_cases.gradient_penalty",
    )
    def test_keras_gives_the_result_of_one_device(self, name):
        result = jobs.run_case(name, strategy := ring(2), self.create_tempdir().full_path)
        jobs.assert_same(result, jobs.on_one_device(name))
        self.assertTrue(has_launched(strategy))


class RingOnWorkersTest(parameterized.TestCase):
    @parameterized.parameters(("collective", 2), ("mpi", 1))
    def test_two_workers(self, transport, devices):
        folder = self.create_tempdir().full_path
        arguments = [
            "run",
            "-n",
            2,
            "--transport",
            transport,
            *forked(ring_checks.__file__, folder, devices),
        ]
        job = jobs.launch(arguments, deadline=240)
        reports = [pickle.loads(file.read_bytes()) for file in Path(folder).glob("*.result")]
        self.assertLen(reports, 2, job.stderr[-6000:])
        for report in reports:
            self.assertIn(f"{2 * devices} replicas, transport {transport}", report["strategy"])
            self.assertTrue(report["launched"])
            jobs.assert_same(report["keras"], jobs.on_one_device(ring_checks.KERAS_CASE))
        self.assertRegex(str([r["error"] for r in reports]), r"(?s)\(2, 3\).*\(3, 2\)")
