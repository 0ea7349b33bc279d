"""A save that goes through a draft treats the old file as a save in place would."""

import contextlib
import os
import tempfile
from pathlib import Path

import keras
from absl.testing import absltest

import jobs
from strategies.checkpoint import atomic_writes

NOBODY = 65534


@contextlib.contextmanager
def without_root():
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)


class FileModeTest(absltest.TestCase):
    def test_a_private_file_stays_private(self):
        with jobs.mirrored(2).scope():
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        path = Path(self.create_tempdir().full_path, "model.weights.h5")
        path.touch(0o600)
        model.save_weights(path)
        self.assertGreater(path.stat().st_size, 0)
        self.assertEqual(path.stat().st_mode & 0o777, 0o600)

    def test_one_read_only_file_keeps_all_as_they_were(self):
        with without_root(), tempfile.TemporaryDirectory() as folder:
            old = [Path(folder, name) for name in ("saved.data", "saved.index")]
            for path in old:
                path.write_text("old")
            old[1].chmod(0o444)
            with atomic_writes.staging(f"{folder}/saved") as (draft, publish):
                for path in old:
                    Path(draft + path.suffix).write_text("new")
                with self.assertRaisesRegex(PermissionError, "saved.index"):
                    publish()
            self.assertEqual([path.read_text() for path in Path(folder).iterdir()], ["old"] * 2)
