"""A backup is never misused or lost, and the logs beside it stay right."""

import os
import signal
import subprocess
from pathlib import Path

import keras
import numpy as np
from absl.testing import parameterized
from keras import layers

import jobs
from strategies.runtime.logs import logger

X = np.linspace(0, 1, 16, dtype="float32").reshape(8, 2)


def two_layers():
    return [layers.Dense(2), layers.Dense(2)]


def at_step(count, action):
    """Returns a callback that acts once the optimizer has made `count` steps."""

    def act(batch, logs):
        if int(callback.model.optimizer.iterations) == count:
            action()

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=act)
    return callback


class BackupFilesTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.root = Path(self.create_tempdir().full_path)
        self.folder = self.root / "backup"

    def fit(self, body=two_layers, optimizer="adam", more=(), **options):
        """Trains four epochs of two steps, and returns the epochs that this call ran."""
        with jobs.mirrored(1).scope():
            model = keras.Sequential([keras.Input((2,)), *body()])
            model.compile(optimizer, "mse")
        callbacks = [keras.callbacks.BackupAndRestore(str(self.folder), **options), *more]
        return model.fit(X, X, batch_size=4, epochs=4, verbose=0, callbacks=callbacks).epoch

    def stop(self, step=5, more=(), **options):
        preempt = at_step(step, lambda: signal.raise_signal(signal.SIGTERM))
        with self.assertRaises(SystemExit):
            self.fit(more=[*more, preempt], **options)

    def contents(self):
        return {path.name: path.read_bytes() for path in self.folder.iterdir()}

    def test_a_backup_of_another_model_is_refused_and_kept(self):
        self.stop()
        before = self.contents()
        for text, options in {
            "only the backup has layers/dense_1": {"body": lambda: two_layers()[:1]},
            "only this model has layers/dropout": {
                "body": lambda: [*two_layers(), layers.Dropout(0.1)]
            },
            r"\[\(2, 2\), \(2,\)\] there": {"body": lambda: [layers.Dense(3), layers.Dense(2)]},
            "optimizer is adam\\w*, not adam_?w": {"optimizer": "adamw"},
            "optimizer has variables": {"optimizer": keras.optimizers.Adam(amsgrad=True)},
        }.items():
            with self.assertRaisesRegex(ValueError, f"{self.folder}.*another model.*{text}"):
                self.fit(**options)
            self.assertEqual(self.contents(), before)
        self.assertEqual(self.fit(), [2, 3])

    def test_a_damaged_backup_is_named_and_kept(self):
        self.stop()
        whole = self.contents()
        weights = whole["latest.weights.h5"]
        for name, damaged in (
            ("latest.weights.h5", weights[:100]),
            ("latest.weights.h5", weights[:-9] + bytes([weights[-9] ^ 1]) + weights[-8:]),
            ("training_metadata.json", b""),
            ("training_metadata.json", b"[]"),
        ):
            (self.folder / name).write_bytes(damaged)
            with self.assertRaisesRegex(ValueError, f"{self.folder}.*damaged.*delete the folder"):
                self.fit()
            self.assertEqual(self.contents(), {**whole, name: damaged})
            (self.folder / name).write_bytes(whole[name])

    @parameterized.parameters("latest.weights.h5", "training_metadata.json")
    def test_a_damaged_backup_gives_way_to_its_second_copy(self, name):
        self.stop(double_checkpoint=True)
        os.truncate(self.folder / name, 10)
        steps = []
        count = keras.callbacks.LambdaCallback(on_train_batch_end=lambda b, logs: steps.append(b))
        with self.assertLogs(logger) as logs:
            self.fit(more=[count], double_checkpoint=True)
        self.assertIn("second copy is used", logs.output[0])
        self.assertEqual(steps, [0, 1, 0, 1])

    def test_a_mount_point_is_emptied(self):
        self.folder.mkdir()
        mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", self.folder]
        if subprocess.run(mount, capture_output=True, check=False).returncode:
            self.skipTest("This user may not mount a file system.")
        self.addCleanup(subprocess.run, ["umount", self.folder], check=True)
        self.assertEqual(self.fit(), [0, 1, 2, 3])
        self.assertEmpty(self.contents())

    def test_the_backup_outlasts_a_callback_that_fails_at_the_end(self):
        with self.assertRaises(ZeroDivisionError):
            self.fit(more=[keras.callbacks.LambdaCallback(on_train_end=lambda logs: 1 / 0)])
        self.assertEqual(self.fit(), [])
        self.assertFalse(self.folder.exists())

    @parameterized.parameters(False, True)
    def test_a_csv_log_has_each_epoch_once(self, append):
        path = self.root / "log.csv"
        path.write_text("epoch,loss\n0,9\n1,9\n")

        def log():
            return keras.callbacks.CSVLogger(path, append=append)

        self.stop(1, more=[log()])
        with self.assertRaises(ZeroDivisionError):  # The log is now two epochs ahead of the backup.
            self.fit(more=[log(), at_step(5, lambda: 1 / 0)], save_freq=100)
        self.stop(5, more=[log()])
        with path.open("a") as file:
            file.write("2,0.")
        self.fit(more=[log()])
        epochs = [line.split(",")[0] for line in path.read_text().splitlines()]
        self.assertEqual(epochs, ["epoch", *"01" * append, *"0123"])
