"""Hosts that are short of shared memory or of temporary space."""

import shutil
import subprocess

from absl.testing import parameterized
from launcher_harness import TFDIST, LauncherTestCase

# Runs its arguments with a file system of $1 bytes on the folder $2, which no other process sees.
MOUNT = 'mount -t tmpfs -o "size=$1" tmpfs "$2" && shift 2 && exec "$@"'


class SpaceTest(LauncherTestCase):
    def run_with_small(self, folder, size, command):
        prefix = ["unshare", "--mount", "sh", "-c", MOUNT, "sh", size, str(folder)]
        if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
            self.skipTest("This user cannot make a mount namespace")
        return self.finish(self.start([*prefix, *command]))

    @parameterized.parameters(("mpi", "64m", 13), ("openmpi", "8m", 2))
    def test_too_little_shared_memory_is_refused(self, launch, size, workers):
        command = self.command("", launch=launch, workers=workers)
        result = self.run_with_small("/dev/shm", size, command)
        self.assertEqual(result.returncode, 2)
        self.assertRegex(result.stderr, f"{workers} workers need about .* /dev/shm.*--shm-size")

    def test_just_enough_shared_memory(self):
        command = self.command("from mpi4py import MPI; MPI.COMM_WORLD.Barrier()", launch="mpi")
        result = self.run_with_small("/dev/shm", "11m", command)
        self.assertEqual(result.returncode, 0, result.stderr)

    def test_the_doctor_finds_too_little_shared_memory(self):
        result = self.run_with_small("/dev/shm", "4m", [*TFDIST, "doctor", "--timeout", "0.1"])
        self.assertRegex(result.stdout, "mpi +FAILED: 2 workers need about 10 MiB in /dev/shm")
