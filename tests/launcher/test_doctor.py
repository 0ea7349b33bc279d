"""`tfdist doctor` on a sound installation and on a broken one."""

from launcher_harness import TFDIST, LauncherTestCase


class DoctorTest(LauncherTestCase):
    def test_sound_installation(self):
        process = self.start([*TFDIST, "doctor", "--gpu"])
        report = process.communicate(timeout=280)[0].decode()
        self.assertEqual(process.returncode, 0, report)
        self.assertRegex(report, r"tensorflow +2\.\d+")
        self.assertRegex(report, "cluster +a lone worker")
        self.assertRegex(report, "devices +CPU:0")
        self.assertRegex(report, "collective .*all-reduce works")
        self.assertRegex(report, "mpi .*all-reduce works")
        self.assertRegex(report, "Conv3D +differs from one GPU by .*\nLSTM +differs")
        self.assertRegex(report, r"speed +[\d.]+ ms a step .*MirroredStrategy: [\d.]+ ms")

    def test_faults_come_with_fixes(self):
        self.environment["TF_CONFIG"] = "{'cluster': {}}"
        self.environment["MPI4PY_LIBMPI"] = str(self.folder / "missing.so")
        result = self.finish(self.start([*TFDIST, "doctor", "--timeout", "0.5"]))
        self.assertEqual(result.returncode, 1)
        self.assertRegex(result.stdout, "cluster +FAILED: .*TF_CONFIG.*double quotes")
        self.assertRegex(result.stdout, r"collective +FAILED: .*no answer in 0.5 s.*\n +To fix")
        self.assertRegex(result.stdout, "mpi +FAILED: .*pip install mpi4py")
        self.wait_until(lambda: not self.survivors())
