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

    @parameterized.product(launch=("collective", "mpi"), code=(0, 3))
    def test_the_temporary_folder_is_removed(self, launch, code):
        script = f"""
            import shutil
            barrier()
            if index == 0:  # The other is too late to leave word that it has joined.
                (reports / "joined-0").touch()
                time.sleep(0.2)
                shutil.rmtree(reports)
                Path("removed").touch()
                time.sleep(0.3)
            wait_for("removed")
            sys.exit({code} * index)
        """
        result = self.launch(script, launch=launch, exit_code=code)
        self.assertEqual(result.stderr, "tfdist: worker 1 exited with code 3.\n" if code else "")

    def test_a_temporary_folder_with_no_room_for_the_job_is_named(self):
        small = self.environment["TMPDIR"] = self.create_tempdir().full_path
        result = self.run_with_small(small, "4k", self.command(""))
        self.assertEqual(result.returncode, 1)
        self.assertEndsWith(result.stderr, f"If {small} is full, set TMPDIR.\n")

    def test_the_temporary_folder_fills_up(self):
        small = self.environment["TMPDIR"] = self.create_tempdir().full_path
        script = """
            barrier()
            try:
                Path(os.environ["TMPDIR"], f"filler-{index}").write_bytes(bytes(2 << 20))
            except OSError:
                print("full")
        """
        result = self.run_with_small(small, "1m", self.command(script))
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        self.assertEqual(result.stdout.count("full"), 2)
