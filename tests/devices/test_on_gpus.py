"""The checks of the device collectives on real GPUs, for `make test-gpu`.

As a program, this is one worker that uses every GPU it sees.
"""

import os
import sys

import ring_checks
import tensorflow as tf
from absl.testing import parameterized
from ring_checks import CHECKS, MODES

import jobs
import strategies


def check_everything(strategy, hint, folder):
    assert strategy.extended._communicator.algorithm.hint == hint
    assert strategy.num_replicas_in_sync > 1
    for mode in MODES:
        for check in CHECKS.values():
            check(strategy, mode)
        totals = ring_checks.on_each(strategy, mode, lambda: ring_checks.all_reduce(tf.ones([4])))
        assert tuple(total.backing_device for total in totals) == strategy.extended.worker_devices
    name = ring_checks.KERAS_CASE
    jobs.assert_same(jobs.run_case(name, strategy, folder), jobs.on_one_device(name))


class GpuTest(parameterized.TestCase):
    @parameterized.parameters((None, "ring"), (strategies.ReductionToOneDevice(), None))
    def test_virtual_gpus_of_one_card(self, ops, hint):
        if len(tf.config.list_logical_devices("GPU")) < 2:
            self.skipTest("Needs a GPU and TFDIST_TEST_GPU=1")
        strategy = strategies.MirroredStrategy(cross_device_ops=ops)
        check_everything(strategy, hint, self.create_tempdir().full_path)

    @parameterized.parameters((1, "collective"), (2, "collective"), (2, "mpi"))
    def test_nccl(self, workers, transport):
        if (
            os.environ.get("TFDIST_TEST_GPU") != "1"
            or len(tf.config.list_physical_devices("GPU")) < 2
        ):
            self.skipTest("Needs two GPUs and TFDIST_TEST_GPU=1")
        folder = self.create_tempdir().full_path
        job = jobs.launch(["run", "-n", workers, "--transport", transport, __file__, folder], 280)
        self.assertEqual(job.returncode, 0, job.stderr[-6000:])
        self.assertIn("NCCL INFO", job.stdout + job.stderr)  # A build without it uses the ring.


if __name__ == "__main__":
    os.environ["NCCL_DEBUG"] = "INFO"
    for gpu in tf.config.list_physical_devices("GPU"):
        tf.config.experimental.set_memory_growth(gpu, True)  # The test process holds some memory.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    check_everything(strategies.MultiWorkerMirroredStrategy(timeout=90), "nccl", sys.argv[1])
