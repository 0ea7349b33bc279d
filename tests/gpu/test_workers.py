"""How workers divide the stand-in's GPUs, and what happens when one of them is lost."""

import os

import pytest
from absl.testing import parameterized
from fault_harness import FaultTestCase

pytestmark = pytest.mark.skipif(
    os.environ.get("TFDIST_TEST_GPU") != "stand-in", reason="Needs the stand-in GPU"
)


class WorkersTest(FaultTestCase):
    @parameterized.parameters(
        ("mpi", ["0,1", "0,1"], [["GPU:0"], ["GPU:1"]]),
        ("collective", ["0,1", "2,3"], [["GPU:0", "GPU:1"]] * 2),
    )
    def test_workers_divide_only_the_gpus_that_all_see(self, transport, gpus, expected):
        job = self.start(transport, "gpu.divides", gpus=gpus)
        self.assertEqual([job.exit_code(0), job.exit_code(1)], [0, 0], job.logs())
        self.assertEqual([job.read(f"gpus-{index}") for index in range(2)], expected)

    @parameterized.parameters("collective", "mpi")
    def test_a_peer_that_dies_while_nccl_starts_is_named(self, transport):
        job = self.start(transport, "gpu.lost_while_nccl_starts")
        self.assert_fails(job, [0], "worker 1 died", within=30)

    @parameterized.parameters("collective", "mpi")
    def test_a_peer_that_dies_in_a_device_collective_is_named(self, transport):
        job = self.start(transport, "gpu.lost_in_a_device_collective", fault="SIGKILL")
        self.assert_fails(job, [0], "worker 1 died .*a collective between the devices")

    @parameterized.parameters("collective", "mpiexec")
    def test_a_peer_that_freezes_in_one_is_named(self, transport):
        job = self.start(transport, "gpu.lost_in_a_device_collective", fault="SIGSTOP", seconds=3)
        self.assert_fails(job, [0], "between the devices, waiting for worker 1 .no ans", within=13)

    def test_prefetched_rows_give_the_one_device_result(self):
        job = self.start("collective", "gpu.fits")
        self.assertEqual([job.exit_code(0), job.exit_code(1)], [0, 0], job.logs())
