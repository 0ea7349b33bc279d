"""Delays and early ends that harm no one leave exit code 0 and no output."""

import signal
import time

import psutil
from absl.testing import parameterized
from fault_harness import TRANSPORTS, FaultTestCase


class FalseAlarmTest(FaultTestCase):
    @parameterized.parameters(*TRANSPORTS)
    def test_slow_and_paused_workers(self, transport):
        job = self.start(transport, "delays", seconds=60)
        for index in range(2):
            job.read(f"pause-{index}")
            worker = psutil.Process(job.read(f"pid-{index}"))
            job.wait_until(lambda worker=worker: worker.status() == psutil.STATUS_STOPPED)
            time.sleep(1.5)
            job.signal(index, signal.SIGCONT)
        self.assert_succeeds(job)

    @parameterized.parameters(
        ("mpi", "checkpoint"),
        ("collective", "checkpoint"),
        ("mpi", "saved_model"),
        ("mpi", "keras"),
    )
    def test_chief_saves_for_longer_than_the_timeout(self, transport, kind):
        self.assert_succeeds(self.start(transport, "slow_save", kind=kind))

    def test_chief_writes_for_all_for_longer_than_the_timeout(self):
        self.assert_succeeds(self.start("mpi", "shared_save", freezes=False))

    @parameterized.product(transport=TRANSPORTS, early=(0, 1))
    def test_one_ends_after_its_last_collective(self, transport, early):
        job = self.start(transport, "ends_early", early=early)
        self.assert_succeeds(job)
        self.assertTrue((job.folder / "checkpoint.index").exists())
