"""A folder's lock ends with its holder's death, and with nothing else."""

import concurrent.futures
import os
import subprocess
import sys
import time
from unittest import mock

import tensorflow as tf
from absl.testing import parameterized

from strategies.checkpoint import atomic_writes, saver

HOLD = (
    "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(); input()"
)


class LockTest(parameterized.TestCase):
    def test_a_save_never_takes_a_living_holders_lock(self):
        folder, publish = self.create_tempdir().full_path, mock.Mock()
        command = [sys.executable, "-uc", HOLD, f"{folder}/.tfdist-lock"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = self.enter_context(subprocess.Popen(command, **pipes))
        self.addCleanup(holder.kill)
        holder.stdout.readline()
        self.enter_context(mock.patch.dict(os.environ, TFDIST_TIMEOUT="0.2"))
        for _ in range(2):
            with self.assertRaisesRegex(tf.errors.DeadlineExceededError, "may be frozen"):
                saver._publish_alone(f"{folder}/checkpoint", publish)
        publish.assert_not_called()
        holder.kill()
        holder.wait()
        saver._publish_alone(f"{folder}/checkpoint", publish)
        publish.assert_called_once()
        self.assertEmpty(os.listdir(folder))

    def test_one_holder_at_a_time_though_each_removes_the_file(self):
        folder, inside = self.create_tempdir().full_path, []

        def hold(number):
            with atomic_writes.locked(folder, 60) as is_free:
                inside.append(number)
                time.sleep(0.001)
                self.assertEqual((is_free, inside), (True, [number]))
                inside.clear()

        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            list(pool.map(hold, range(300)))
