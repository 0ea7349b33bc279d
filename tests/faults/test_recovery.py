"""What can be saved after a failure, and what a restarted job ends with."""

from absl.testing import parameterized
from fault_harness import TRANSPORTS, FaultTestCase


class RecoveryTest(FaultTestCase):
    @parameterized.parameters(*TRANSPORTS)
    def test_variables_can_be_read_and_saved_after_an_error(self, transport):
        job = self.start(transport, "saves_after_failure")
        for index in range(2):
            self.assertEqual(job.read(f"values-{index}"), [[1, 2], [1, 2]])
        self.assertNotIn("UNREACHABLE", job.logs())

    @parameterized.parameters(0, 1)
    def test_variables_can_be_read_and_saved_after_a_death(self, culprit):
        job = self.start("collective", "saves_after_death", culprit=culprit)
        self.assert_fails(job, [1 - culprit], r"READ \[1\. 2\.\]")
        self.assertTrue((job.folder / "rescue.index").exists())

    def test_restarts_end_with_the_weights_of_an_uninterrupted_run(self):
        uninterrupted = self.start("collective", "trains", kills=[], tfdist=[])
        self.assertEqual(uninterrupted.launcher_code(), 0, uninterrupted.logs())
        for transport in ("collective", "mpi"):
            with self.subTest(transport):
                options = ["--max-restarts", "2"]
                job = self.start(transport, "trains", kills=["epoch", "save"], tfdist=options)
                self.assertEqual(job.launcher_code(), 0, job.logs())
                epochs = [job.read(f"epochs-{restart}-0") for restart in range(3)]
                self.assertEqual(epochs, [[0, 1], [1, 2], [2, 3]])
                for index in range(2):
                    self.assertEqual(job.read(f"weights-{index}"), uninterrupted.read("weights-0"))
                self.assertFalse((job.folder / "backup").exists())
