"""What concerns the devices of one process: threads, traces, and other strategies beside ours."""

import contextlib
import gc
import itertools
import queue
import subprocess
import sys
import threading
import weakref
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import jobs
import strategies
from cases.keras_cases import compiled, flat, mlp, regression, sgd, train
from cases.strategy_cases import context, replica_id
from strategies.inputs.dataset import DistributedDataset
from strategies.keras_support import hooks
from strategies.runtime import versions
from tfdist_values import _tf

MODES = (("eager", lambda function: function), ("traced", tf.function))


class ReplicaTest(parameterized.TestCase):
    def test_strategies_share_a_function_but_not_its_traces(self):
        count = tf.function(lambda: context().all_reduce("SUM", tf.ones(())))
        for replicas in (2, 3, 2):
            strategy = jobs.mirrored(replicas)
            for run in (strategy.run, tf.function(strategy.run)):
                self.assertEqual(strategy.reduce("MEAN", run(lambda: count()), None), replicas)

    @parameterized.named_parameters(*MODES)
    def test_tape_outside_run_sees_every_replica(self, mode):
        strategy = jobs.mirrored(3)
        with strategy.scope():
            weight = tf.Variable(2.0)

        def total():
            return strategy.reduce("SUM", strategy.run(lambda: weight * (replica_id() + 1)), None)

        def gradient(function):
            with tf.GradientTape() as tape:
                value = function()
            return tape.gradient(value, weight)

        self.assertEqual(mode(lambda: gradient(total))(), 6)
        self.assertEqual(gradient(mode(total)), 6)

    def test_thread_local_settings_follow_the_replicas(self):
        strategy = jobs.mirrored(2)
        keras.config.set_dtype_policy("mixed_float16")
        self.addCleanup(keras.config.set_dtype_policy, "float32")
        with tf.name_scope("outer"):
            policy, scope = strategy.run(
                lambda: (keras.config.dtype_policy().name, tf.get_current_name_scope())
            )
        self.assertEqual(policy, "mixed_float16")
        self.assertEqual(scope.values, ("outer", "outer/replica_1"))

    @parameterized.named_parameters(*MODES)
    def test_replicas_that_create_one_variable_share_it(self, mode):
        strategy, made = jobs.mirrored(2), {}

        def step():
            if replica_id() not in made:
                made[replica_id()] = tf.Variable(1.0)

        mode(lambda: strategy.run(step))()
        self.assertIs(made[0], made[1])

    def test_eager_build_writes_every_copy(self):
        class Started(keras.layers.Layer):
            def build(self, shape):
                self.weight = self.add_weight((), "zeros")
                self.weight.assign(3.0)

            def call(self, x):
                return x * self.weight

        strategy = jobs.mirrored(2)
        with strategy.scope():
            layer = Started()
        self.assertEqual(strategy.reduce("SUM", strategy.run(lambda: layer(tf.ones(()))), None), 6)

    def test_batch_norm_agrees_when_its_trace_is_reused(self):
        strategy = jobs.mirrored(2)
        with strategy.scope():
            norm = keras.layers.BatchNormalization(momentum=0.0)
            norm.build((None, 1))
        inner = tf.function(lambda x: norm(x, training=True), jit_compile=True)
        for offset in (0.0, 10.0):
            step = lambda offset=offset: inner(tf.fill([2, 1], offset + replica_id()))  # noqa: E731
            tf.function(lambda step=step: strategy.run(step))()
            for copy in norm.moving_mean.value.values:
                np.testing.assert_allclose(copy.numpy(), offset + 0.5)

    @parameterized.named_parameters(*MODES)
    def test_different_collectives_name_both_and_leave_nothing_behind(self, mode):
        strategy = jobs.mirrored(2)

        def run(make):
            return mode(lambda: strategy.run(lambda: context().all_reduce("SUM", make())))()

        errors = (ValueError, tf.errors.InvalidArgumentError)
        with self.assertRaisesRegex(errors, r"(?s)2, ?3.*3, ?2"):
            run(lambda: tf.random.uniform([[2, 3], [3, 2]][replica_id()]))
        with self.assertRaisesRegex(errors, "(?s)float32.*float64|float64.*float32"):
            run(lambda: tf.ones(1, [tf.float32, tf.float64][replica_id()]))
        self.assertEqual(run(lambda: tf.fill([], 4)).values, (8, 8))

    def test_eager_replica_that_skips_a_collective(self):
        with self.assertRaisesRegex(RuntimeError, "replica 0 got to all_reduce SUM; replica 1 ret"):
            jobs.mirrored(2).run(lambda: replica_id() or context().all_reduce("SUM", 1.0))

    def test_error_frees_a_replica_that_waits_in_a_function(self):
        waits = tf.function(lambda: context().all_reduce("SUM", tf.ones(())))
        strategy = jobs.mirrored(2)
        with self.assertRaises(ZeroDivisionError):
            strategy.run(lambda: 1 / 0 if replica_id() else waits())
        self.assertEqual(strategy.run(lambda: waits()).values, (2, 2))

    @parameterized.parameters("fit", "loop")
    def test_xla_compiles_between_the_exchanges(self, how):
        strategy, (x, y) = jobs.mirrored(2), regression(8)
        model = compiled(strategy, jit_compile=True)

        @tf.function(jit_compile=True)
        def gradients():
            with tf.GradientTape() as tape:
                loss = keras.losses.MeanSquaredError()(y, model(x))  # It exchanges a count.
            return tape.gradient(loss, model.trainable_variables)

        _tf.context.enable_run_metadata()
        self.addCleanup(_tf.context.disable_run_metadata)
        _tf.context.export_run_metadata()  # Drops the graphs that earlier tests have left.
        if how == "fit":
            model.fit(x, y, verbose=0)
        else:
            tf.function(lambda: strategy.run(gradients))()
        functions = _tf.context.export_run_metadata().function_graphs
        nodes = [node for f in functions for graph in f.partition_graphs for node in graph.node]
        self.assertLen(
            {
                node.device
                for node in nodes
                if node.op == "XlaLaunch" or node.attr["_XlaMustCompile"].b
            },
            2,
        )
        self.assertEmpty([node.name for node in nodes if "MatMul" in node.op])

    def test_optimizer_from_outside_the_scope_is_refused(self):
        strategy = jobs.mirrored(2)
        with strategy.scope():
            weight = tf.Variable(1.0)
        optimizer = keras.optimizers.SGD()
        with self.assertRaisesRegex(ValueError, "not created in this strategy's scope"):
            strategy.run(lambda: optimizer.apply([tf.ones(())], [weight]))

    def test_embedding_in_a_compiled_function(self):
        strategy = jobs.mirrored(2)
        with strategy.scope():
            layer = keras.layers.Embedding(3, 1, embeddings_initializer="ones")
            layer.build()
        look_up = tf.function(lambda: tf.reduce_sum(layer(tf.range(3))), jit_compile=True)
        self.assertEqual(tf.function(lambda: strategy.reduce("SUM", strategy.run(look_up)))(), 6)

    def test_dropout_is_repeatable(self):
        def weights():
            stack = lambda: keras.Sequential([mlp(), keras.layers.Dropout(0.5)])  # noqa: E731
            return train(compiled(jobs.mirrored(2), stack), *regression(12), epochs=1)["weights"]

        np.testing.assert_array_equal(weights(), weights())


class SavingTest(parameterized.TestCase):
    STRATEGIES = {
        "none": tf.distribute.get_strategy,
        # Its default collectives would clash with those of another in the same process.
        "stock": lambda: tf.distribute.MirroredStrategy(
            ["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()
        ),
        "two": lambda: jobs.mirrored(2),
        "three": lambda: jobs.mirrored(3),
    }

    @parameterized.parameters(
        ("two", "none"), ("none", "two"), ("two", "stock"), ("stock", "two"), ("two", "three")
    )
    def test_files_move_between_strategies(self, writer, reader):
        folder, (x, y) = self.create_tempdir().full_path, regression(12)
        model = compiled(self.STRATEGIES[writer](), optimizer=lambda: sgd(momentum=0.5))
        train(model, x, y, epochs=1)
        model.save(f"{folder}/m.keras")
        model.save_weights(f"{folder}/m.weights.h5")
        model.export(f"{folder}/served", verbose=False)
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(f"{folder}/checkpoint")

        strategy = self.STRATEGIES[reader]()
        by_weights, by_checkpoint = (
            compiled(strategy, optimizer=lambda: sgd(momentum=0.5)) for _ in range(2)
        )
        with strategy.scope():
            for fresh in (by_weights, by_checkpoint):
                fresh.optimizer.build(fresh.trainable_variables)
            whole = keras.saving.load_model(f"{folder}/m.keras")
            served = tf.saved_model.load(f"{folder}/served")
        by_weights.load_weights(f"{folder}/m.weights.h5")
        checkpoint = tf.train.Checkpoint(model=by_checkpoint, optimizer=by_checkpoint.optimizer)
        checkpoint.read(f"{folder}/checkpoint").expect_partial()

        def state(model):
            return [*model.weights, *model.optimizer.variables]

        for loaded in (whole, by_weights, by_checkpoint):
            for got, want in zip(state(loaded), state(model), strict=True):
                for copy in strategy.experimental_local_results(got.value):
                    np.testing.assert_array_equal(copy.numpy(), want.numpy())
        np.testing.assert_allclose(served.serve(x), model(x), atol=1e-6)

    def test_files_load_without_this_library(self):
        folder = self.create_tempdir().full_path
        model = compiled(jobs.mirrored(2), optimizer=lambda: sgd(gradient_accumulation_steps=2))
        train(model, *regression(12), epochs=1)
        model.save(f"{folder}/m.keras")
        model.export(f"{folder}/served", verbose=False)
        script = (
            "import sys; sys.modules['strategies'] = sys.modules['tfdist_values'] = None\n"
            "import keras, tensorflow as tf\n"
            "x = tf.ones((1, 6))\n"
            "print(float(keras.saving.load_model('m.keras')(x)[0, 0]))\n"
            "served = tf.saved_model.load('served')\n"
            "print(float(served.serve(x)[0, 0]))"
        )
        output = subprocess.check_output([sys.executable, "-c", script], cwd=folder, timeout=120)
        expected = model(tf.ones((1, 6)))[0, 0]
        np.testing.assert_allclose(np.array(output.split(), float), [expected] * 2, atol=1e-6)

    def test_failed_save_keeps_the_old_file(self):
        path = f"{self.create_tempdir().full_path}/m.weights.h5"
        model = compiled(jobs.mirrored(2))
        model.save_weights(path)
        model.layers[-1].save_own_variables = lambda store: 1 / 0
        with contextlib.suppress(ZeroDivisionError):
            model.save_weights(path)
        loaded = mlp()
        loaded.load_weights(path)
        np.testing.assert_array_equal(flat(loaded.get_weights()), flat(model.get_weights()))


class EnvironmentTest(parameterized.TestCase):
    def test_no_cluster_means_a_lone_worker(self):
        strategy = strategies.MultiWorkerMirroredStrategy(devices=["CPU:0", "CPU:1"])
        self.assertEqual((strategy.num_workers, strategy.num_replicas_in_sync), (1, 2))

    @parameterized.parameters("Adam", "AdamW", "Nadam", "Lamb", "Adamax", "Adafactor")
    def test_reading_the_step_count_once_changes_no_digit(self, name):
        gradients = np.random.default_rng(0).normal(size=(6, 4, 3)).astype("float32")

        def train(strategy):
            with strategy.scope():
                weights = [keras.Variable(gradient) for gradient in gradients]
                optimizer = getattr(keras.optimizers, name)(0.1)
                optimizer.build(weights)
            shares = list(map(tf.constant, gradients / strategy.num_replicas_in_sync))
            step = tf.function(lambda: strategy.run(lambda: optimizer.apply(shares, weights)))
            for rate in (0.1, 0.1, 0.02):
                optimizer.learning_rate = rate
                step()
            graph = step.get_concrete_function().graph
            reads = [op for op in graph.get_operations() if op.type == "ReadVariableOp"]
            counts = sum(op.outputs[0].dtype.is_integer for op in reads)
            return [weight.numpy() for weight in weights], counts / strategy.num_replicas_in_sync

        (got, reads), (want, usual) = train(jobs.mirrored(2)), train(tf.distribute.get_strategy())
        np.testing.assert_array_equal(got, want)
        self.assertLessEqual(reads, usual - 5)

    def test_importing_starts_nothing(self):
        script = (
            "import sys, threading, tensorflow as tf\n"
            "threads = threading.active_count()\n"
            "import strategies, tfdist_values\n"
            "from strategies import *\n"
            "assert 'mpi4py.MPI' not in sys.modules and threading.active_count() == threads\n"
            "tf.config.threading.set_intra_op_parallelism_threads(3)"  # Too late once started.
        )
        result = subprocess.run([sys.executable, "-c", script], cwd=jobs.TESTS.parent, timeout=120)
        self.assertEqual(result.returncode, 0)

    @parameterized.parameters(("gone", "self"), ("fit", "self data"))
    def test_a_changed_keras_is_named(self, name, parameters):
        with self.assertRaisesRegex(RuntimeError, f"has no Model.{name}"):
            hooks.find_owner("keras:Model", name, parameters)

    @parameterized.parameters(("context.Context.gone", "self"), ("context.context", "self"))
    def test_a_changed_tensorflow_is_named(self, path, parameters):
        self.enter_context(mock.patch.dict(versions.TENSORFLOW_NEEDS, {path: parameters}))
        with self.assertRaisesRegex(RuntimeError, rf"TensorFlow 2\S+ has no {path}\(self\)"):
            versions.check.__wrapped__()

    def test_untested_versions_are_named(self):
        self.assertIsNone(versions.untested("TensorFlow", "2.22.1"))
        self.assertIn("this is 2.99.0", versions.untested("TensorFlow", "2.99.0"))
        self.assertIn("this is 3.1.0", versions.untested("Keras", "3.1.0"))


class ClosingTest(parameterized.TestCase):
    """tf.data can take a minute to close a pipeline, which training must not wait for."""

    def closed_aside(self, work):
        """For each pipeline that `work` opened, whether another thread closed it."""
        watched, closers, start = [], queue.SimpleQueue(), DistributedDataset.__iter__

        def watching(dataset):
            iterator = start(dataset)
            pipeline = iterator._iterators[0]
            if all(each() is not pipeline for each in watched):
                watched.append(weakref.ref(pipeline, lambda _: closers.put(threading.get_ident())))
            return iterator

        with mock.patch.object(DistributedDataset, "__iter__", watching):
            work()
        gc.collect()  # A trace may leave its first iterator in a cycle.
        return [closers.get(timeout=20) != threading.get_ident() for _ in watched]

    @parameterized.parameters((2, False), (3, True), (4, True))
    def test_only_one_that_has_ended(self, steps, aside):
        batches = jobs.mirrored(2).experimental_distribute_dataset(
            tf.data.Dataset.range(6).batch(2)
        )
        self.assertEqual(self.closed_aside(lambda: list(itertools.islice(batches, steps))), [aside])

    @parameterized.product(kind=("arrays", "dataset", "unknown length"), steps=(1, 2))
    def test_each_epoch_of_fit(self, kind, steps):
        with jobs.mirrored(2).scope():
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
            model.compile("sgd", "mse", steps_per_execution=steps)
        rows = np.zeros((80, 1), "float32")
        dataset = tf.data.Dataset.from_tensor_slices((rows, rows)).batch(32)
        data = {"arrays": (rows, rows), "dataset": (dataset,)}.get(
            kind, (dataset.filter(lambda *_: True),)
        )
        closed = self.closed_aside(lambda: model.fit(*data, epochs=3, shuffle=False, verbose=0))
        if (kind, steps) == ("arrays", 1):  # One pipeline serves all epochs.
            self.assertEqual(closed, [True])
        else:
            self.assertEqual(sum(closed), 3)  # Keras also opens some that it never reads.

    def test_one_that_outlives_its_modules_is_quiet(self):
        program = (
            "import os, strategies, tensorflow as tf; rows = tf.data.Dataset.range(2).batch(2); "
            "os.kept = iter(strategies.MirroredStrategy().experimental_distribute_dataset(rows)); "
            "list(os.kept)"
        )
        done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertNotIn(b"Exception ignored", done.stderr)
