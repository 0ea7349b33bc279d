"""A `fit` with `BackupAndRestore` that is stopped anywhere ends as an uninterrupted one does."""

import functools
import os
import shutil
import signal
import socket
import tempfile
from pathlib import Path

import keras
import numpy as np
import resume_programs as programs
import tensorflow as tf
from absl.testing import parameterized
from fault_harness import FaultTestCase

import hosts
import jobs
from strategies.runtime import versions
from strategies.runtime.logs import logger

ALL_STEPS = [[epoch, step] for epoch in range(programs.EPOCHS) for step in range(5)]


@functools.cache
def uninterrupted(data, kind="plain"):
    """The result of plain Keras on one device."""
    with tempfile.TemporaryDirectory() as folder:
        programs.write_lines(folder)
        # Before 3.16, Keras counts the failed read at the end as a step, unless its steps loop.
        if data == "files" and versions.release(keras.__version__) < (3, 16):
            kind = "looped"
        return programs.fit(tf.distribute.get_strategy(), folder, data, kind)


class ResumeTestCase(FaultTestCase):
    def setUp(self):
        super().setUp()
        self.shared = self.create_tempdir().full_path
        programs.write_lines(self.shared)
        self.fit = functools.partial(programs.fit, jobs.mirrored(1), self.shared)

    def stop(self, *args, **options):
        with self.assertRaises(SystemExit) as caught:
            self.fit(*args, **options)
        self.assertEqual(caught.exception.code, 143)

    def assert_like(self, result, expected):
        np.testing.assert_allclose(result["weights"], expected["weights"], atol=2e-5)
        self.assertEqual(result["history"].keys(), expected["history"].keys())
        for name, values in result["history"].items():
            np.testing.assert_allclose(values, expected["history"][name][-len(values) :], rtol=1e-4)

    def assert_resumed(self, result, data, first_step):
        self.assertEqual(result["steps"][0], first_step)
        if data in programs.SEEDED:
            self.assert_like(result, uninterrupted(data))
        else:
            self.assertEqual(result["visits"], [programs.EPOCHS] * programs.ROWS)


class OneWorkerTest(ResumeTestCase):
    @parameterized.parameters(
        *("endless", "cache", "twice", "generator", "augmented"),
        *("any_shuffle", "any_mixture", "any_generator"),
    )
    def test_input(self, data):
        self.stop(data, at=(2, 1))
        with self.assertNoLogs(logger):
            self.assert_resumed(self.fit(data), data, [2, 2])

    @parameterized.named_parameters(
        ("maps", lambda rows: rows.map(lambda x: x)),
        ("a_scan", lambda rows: rows.scan(0, lambda state, x: (state, x))),
    )
    def test_branches_of_one_shuffle_keep_rows_with_their_labels(self, branch):
        tf.random.set_seed(None)
        rows = programs.rows().shuffle(programs.ROWS, reshuffle_each_iteration=False)
        pairs = tf.data.Dataset.zip(branch(rows), rows.map(lambda x: x)).batch(4)
        with jobs.mirrored(1).scope():
            dense = keras.layers.Dense(1, kernel_initializer="ones")
            model = keras.Sequential([keras.Input((1,)), dense])
            model.compile(keras.optimizers.SGD(0.0), "mse")
        backup = keras.callbacks.BackupAndRestore(f"{self.shared}/backup")
        history = model.fit(pairs, shuffle=False, verbose=0, callbacks=[backup]).history
        self.assertEqual(history["loss"], [0.0])

    def test_input_that_cannot_be_replayed(self):
        self.stop("hidden", at=(1, 1))
        with self.assertLogs(logger) as logs:
            self.assertEqual(self.fit("hidden")["steps"][0], [1, 2])
        self.assertLen(logs.output, 1)
        self.assertIn("may skip or repeat rows", logs.output[0])

    def test_unseeded_arrays_resume_exactly_or_say_so(self):
        self.stop(at=(1, 1), seed_arrays=False)
        if programs.REPEATS_ARRAY_SHUFFLES:
            self.assert_resumed(self.fit(seed_arrays=False), "arrays", [1, 2])
        else:
            with self.assertLogs(logger) as logs:
                self.fit(seed_arrays=False)
            self.assertIn("may skip or repeat rows", logs.output[0])

    def test_skipped_rows_are_not_loaded(self):
        loads = []

        def load(ids):
            noted = tf.numpy_function(lambda ids: loads.append(1) or ids, [ids], tf.float32)
            return tf.ensure_shape(noted, [1])

        def endless():
            return programs.labelled(programs.rows().shuffle(9, seed=1).repeat().map(load))

        self.stop("endless", x=endless(), steps_per_epoch=50, at=(3, 47))
        loads.clear()
        result = self.fit("endless", x=endless(), steps_per_epoch=50)
        self.assertEqual(result["steps"], [[3, 48], [3, 49]])
        self.assertLess(len(loads), 12 * programs.BATCH)  # The rest is prefetched.
        alone = tf.distribute.get_strategy()
        options = {"x": endless(), "steps_per_epoch": 50}
        self.assert_like(result, programs.fit(alone, self.shared, "endless", **options))

    @parameterized.parameters(False, True)
    def test_validation_goes_on_with_its_rows(self, repeats):
        def options():
            # Enough rows that reading ahead never starts another pass, which draws a new order.
            held_out = programs.rows().repeat(100).shuffle(programs.ROWS, seed=2)
            held_out = programs.labelled(held_out.repeat() if repeats else held_out)
            return {"validation_data": held_out, "validation_steps": 2}

        expected = programs.fit(tf.distribute.get_strategy(), self.shared, "shuffle", **options())
        self.stop("shuffle", at=(2, 1), **options())
        self.assert_like(self.fit("shuffle", **options()), expected)

    def test_without_a_replay_an_endless_input_starts_again(self):
        self.stop("endless", at=(2, 1))
        os.environ["TFDIST_REPLAY"] = "0"
        self.addCleanup(os.environ.pop, "TFDIST_REPLAY")
        result = self.fit("endless")
        self.assertEqual(result["steps"], ALL_STEPS[12:])
        self.assertNotEqual(result["visits"], uninterrupted("endless")["visits"])

    def test_the_same_dataset_object_after_an_error(self):
        tf.random.set_seed(None)  # An earlier test's seed would give another order.
        x = programs.SEEDED["shuffle"](None)["x"]
        with self.assertRaises(ZeroDivisionError):
            self.fit("shuffle", x=x, at=(1, 4), act=lambda: 1 / 0, save_freq=4)
        self.assert_resumed(self.fit("shuffle", x=x), "shuffle", [1, 3])

    def test_callbacks_dropout_and_the_last_step_of_an_epoch(self):
        def options(name):
            more = programs.keras_callbacks(f"{self.shared}/{name}-{{epoch}}.weights.h5")
            held_out = (programs.IDS, programs.IDS)
            return {"kind": "noisy", "epochs": 9, "more": more, "validation_data": held_out}

        expected = programs.fit(
            tf.distribute.get_strategy(), self.shared, **options("uninterrupted")
        )
        self.assertEqual(expected["steps"], ALL_STEPS)
        self.stop(at=(1, 4), **options("best"))
        self.stop(at=(2, 1), **options("best"))
        self.assert_like(self.fit(**options("best")), expected)
        saved = [sorted(Path(self.shared).glob(f"{name}-*")) for name in ("uninterrupted", "best")]
        self.assertEqual(*([path.name.partition("-")[2] for path in paths] for paths in saved))

    def test_a_sigterm_after_the_last_step_keeps_the_backup(self):
        handler = signal.getsignal(signal.SIGTERM)
        last = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: programs.terminate())
        self.stop(epochs=1, more=[last])
        self.assertEqual(self.fit(epochs=1, more=[last])["steps"], [])
        self.assertLen(last.model.fit(programs.IDS, programs.IDS, epochs=2, verbose=0).epoch, 2)
        self.assertEqual(signal.getsignal(signal.SIGTERM), handler)

    def test_plain_keras_reads_a_backup(self):
        self.stop(at=(1, 1))
        result = programs.fit(tf.distribute.get_strategy(), self.shared)
        self.assertEqual(result["steps"], ALL_STEPS[5:])
        self.assertEqual(sum(result["visits"]), 4 * programs.ROWS + 2 * programs.BATCH)

    def test_a_backup_of_commit_c8a08e0(self):
        shutil.copytree(jobs.TESTS / "data/c8a08e0/backup", f"{self.shared}/arrays")
        result = self.fit(kind="noisy")
        self.assertEqual(result["steps"], ALL_STEPS[10:])
        if programs.REPEATS_ARRAY_SHUFFLES:  # The backup was trained in that order.
            self.assert_like(result, uninterrupted("arrays", "noisy"))

    @parameterized.parameters("endless", "any_shuffle")
    def test_a_backup_of_commit_f455b45(self, data):
        shutil.copytree(jobs.TESTS / f"data/f455b45/{data}", f"{self.shared}/{data}")
        with self.assertNoLogs(logger):
            self.assert_resumed(self.fit(data), data, [2, 2])


class SigtermTest(ResumeTestCase):
    def test_random_numbers_and_batch_norm_go_on_with_more_workers_and_then_one(self):
        options = {"shared": self.shared, "inputs": ["shuffle"], "kind": "random"}
        for workers, at in ((2, (1, 3)), (3, (2, 1))):  # The first stop is before the short batch.
            job = self.start("mpi", "resume.stops", at=at, workers=workers, **options)
            self.assertEqual(job.launcher_code(), 0, job.logs())
        result = self.fit("shuffle", "random")
        self.assertEqual(result["steps"][0], [2, 2])
        self.assert_like(result, uninterrupted("shuffle", "random"))

    def test_to_one_worker_and_on_with_fewer_or_more(self):
        inputs = ["shuffle", "files", "any_files", "py_dataset", "any_py_dataset"]
        job = self.start("mpiexec", "resume.stops", shared=self.shared, inputs=inputs, at=(2, 1))
        self.assertEqual(job.launcher_code(), 0, job.logs())
        for index in range(2):
            self.assertEqual([job.read(f"{data}-{index}") for data in inputs], [143] * 5)
            self.assertEqual(job.log(index).count("after step 2 of epoch 3"), 5, job.logs())
        options = {"shared": self.shared, "inputs": ["files"], "workers": 3}
        job = self.start("collective", "resume.finishes", **options)
        for data in inputs:
            with self.subTest(data), self.assertNoLogs(logger):
                result = job.read("files-2") if data == "files" else self.fit(data)
                self.assert_resumed(result, data, [2, 2])

    def test_to_all_with_a_handler_a_sharded_optimizer_and_a_pool(self):
        job = self.start("collective", "resume.waits_for_sigterm", tfdist=[], shared=self.shared)
        job.read("ready-0"), job.read("ready-1")
        # The workers are not the launcher's descendants here, so they get it from the test.
        for index in range(2):
            job.signal(index, signal.SIGTERM)
        self.assertEqual(job.launcher_code(), 143, job.logs())
        self.assertEqual([job.read(f"handled-{index}") for index in range(2)], [True, True])
        self.assertEqual(job.log(0).count("To resume, run the same script"), 1, job.logs())
        self.assertNotIn("Traceback", job.logs())
        self.assert_resumed(self.fit("processes"), "processes", [0, 3])

    @parameterized.parameters("collective", "mpi")
    def test_custom_loops(self, transport):
        # TensorFlow's handler would ask a metadata server, so it is given a closed port here.
        closed = self.enter_context(socket.socket())
        closed.bind(("127.0.0.1", 0))
        env = {"GCE_METADATA_IP": f"127.0.0.1:{closed.getsockname()[1]}"}
        job = self.start(transport, "resume.custom_loops", env=env)
        self.assert_succeeds(job)
        self.assertEqual(job.read("steps-0"), [[3, 2], []])
        self.assertEqual(job.read("steps-1"), [[3, 2], [1, 1]])
        self.assertIn("strategy.stop_requested()", job.read("refusal-1"))


class DeathTest(ResumeTestCase):
    @parameterized.named_parameters(
        ("chief_between_buckets", 0, "buckets", 4, [1, 2]),
        ("between_two_optimizers", 1, "gan", 4, [1, 2]),
        ("in_a_loop_of_steps", 1, "looped", 4, [1, 2]),
        ("sharded_optimizer", 1, "sharded", 2, [1, 0]),
    )
    def test_the_survivor_backs_up(self, victim, kind, exchange, first_step):
        options = {"victim": victim, "kind": kind, "exchange": exchange, "at": (1, 2)}
        # The survivor of a death is on another host in one case, and on gRPC in another.
        places = self.enter_context(hosts.network(2)) if kind == "buckets" else ()
        transport = "collective" if kind == "gan" else "mpi"
        job = self.start(transport, "resume.dies", shared=self.shared, hosts=places, **options)
        said = "only its part of the sharded" if kind == "sharded" else "Backed up after step 2 of"
        self.assert_fails(job, [1 - victim], f"worker {victim} died", said, within=20)
        result = self.fit(kind=kind)
        self.assertEqual(result["steps"][0], first_step)
        self.assert_like(result, uninterrupted("arrays", kind if kind == "gan" else "plain"))

    def test_a_restart_under_mpi_redoes_one_step(self):
        options = {"victim": 0, "at": (1, 2), "exchange": 3, "cpus": 2, "data": "shuffle"}
        restarts = ["--max-restarts", "1"]
        job = self.start("mpi", "resume.dies", tfdist=restarts, shared=self.shared, **options)
        self.assertEqual(job.launcher_code(), 0, job.logs())
        self.assert_resumed(job.read("result-1"), "shuffle", [1, 2])
