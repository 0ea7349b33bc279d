"""A worker that dies, freezes, raises, leaves or never comes ends the job, and is named."""

import signal
import time

from absl.testing import parameterized
from fault_harness import TRANSPORTS, FaultTestCase

STEP = r"all_reduce SUM of float32 \(3,\)"


def others(culprit, workers=2):
    return [index for index in range(workers) if index != culprit]


class LostWorkerTest(FaultTestCase):
    @parameterized.product(
        ({"culprit": 1, "workers": 2, "cpus": 2}, {"culprit": 0, "workers": 3, "cpus": 1}),
        transport=("collective", "mpi"),
    )
    def test_killed(self, transport, culprit, workers, cpus):
        job = self.start(
            transport, "one_fails", fault="SIGKILL", culprit=culprit, workers=workers, cpus=cpus
        )
        self.assert_fails(job, others(culprit, workers), f"worker {culprit} died .*{STEP}")

    @parameterized.parameters((1, 2), (0, 3))
    def test_killed_under_the_launcher(self, culprit, workers):
        job = self.start(
            "mpi", "one_fails", fault="SIGKILL", culprit=culprit, workers=workers, tfdist=[]
        )
        self.assertEqual(job.launcher_code(), 128 + signal.SIGKILL)
        self.assertIn(f"tfdist: worker {culprit} was killed by SIGKILL", job.log("launcher"))
        for index in others(culprit, workers):
            self.assertNotEqual(job.exit_code(index), 0)
            self.assertLess(job.seconds_from_fault_to_exit(index), 10)

    @parameterized.product(transport=TRANSPORTS, culprit=(0, 1))
    def test_frozen(self, transport, culprit):
        job = self.start(transport, "one_fails", fault="SIGSTOP", culprit=culprit, seconds=2)
        message = f"Timed out after 2 s in {STEP}, waiting for worker {culprit} .no answer: frozen"
        self.assert_fails(job, others(culprit), message, "RAISED DeadlineExceededError", within=12)

    @parameterized.parameters(*TRANSPORTS)
    def test_alive_but_never_arrives(self, transport):
        job = self.start(
            transport, "one_fails", fault="sleeps", culprit=1, workers=3, seconds=3, warn_after=2
        )
        absent = r"worker 1 \(alive, but has not got there\)\."
        self.assert_fails(
            job,
            [0, 2],
            f"Has waited [23] s in {STEP} for {absent}",
            f"Timed out after 3 s in {STEP}, waiting for {absent}",
            within=13,
        )
        self.assertIn("RAISED DeadlineExceededError", job.logs())
        self.assertGreater(job.seconds_from_fault_to_exit(0), 2.5)

    @parameterized.product(
        ({"culprit": 0, "workers": 2}, {"culprit": 1, "workers": 3}),
        transport=("mpi", "mpiexec"),
    )
    def test_never_starts(self, transport, culprit, workers):
        job = self.start(transport, "never_starts", culprit=culprit, workers=workers)
        self.assert_fails(
            job,
            others(culprit, workers),
            f"Has waited 1 s in start-up for worker {culprit}",
            f"DeadlineExceededError: Timed out after 3 s in start-up, waiting for worker {culprit}",
            within=13,
        )

    @parameterized.product(
        (
            {"fault": "raises", "culprit": 0, "cpus": 1, "traced": True},
            {"fault": "raises in step", "culprit": 1, "cpus": 2, "traced": True},
            {"fault": "catches and sleeps", "culprit": 1, "cpus": 1, "traced": False},
            {"fault": "catches and steps", "culprit": 1, "cpus": 1, "traced": True},
        ),
        transport=TRANSPORTS,
    )
    def test_raises(self, transport, culprit, **options):
        job = self.start(transport, "one_fails", culprit=culprit, **options)
        message = f"(?s)AbortedError: worker {culprit} raised .*bad batch 17"
        self.assert_fails(job, others(culprit), message, "RAISED AbortedError")

    @parameterized.product(transport=TRANSPORTS, culprit=(0, 1))
    def test_leaves(self, transport, culprit):
        job = self.start(transport, "one_fails", fault="leaves", culprit=culprit, traced=False)
        message = f"worker {culprit} left while the others still need it for {STEP}"
        self.assert_fails(job, others(culprit), message)

    def test_connection_breaks_between_living_workers(self):
        job = self.start("collective", "one_fails", fault="hangs up", culprit=0, workers=3)
        self.assert_fails(job, [1, 2], f"{STEP} failed with UnavailableError")

    def test_frozen_while_writing_for_all(self):
        job = self.start("collective", "shared_save", freezes=True)
        message = r"Timed out after 3 s in writing .*model.weights.h5, waiting for worker 0 \(no an"
        self.assert_fails(job, [1], message, within=13)

    @parameterized.product(transport=TRANSPORTS, traced=(False, True))
    def test_ctrl_c_in_a_blocked_collective(self, transport, traced):
        job = self.start(transport, "blocked", traced=traced)
        self.interrupt(job)
        self.assertIn("RAISED KeyboardInterrupt", job.log(0))
        self.assertRegex(job.log(1), "worker 0 (was interrupted|raised KeyboardInterrupt) in all_")

    def test_ctrl_c_while_replicas_wait_for_each_other(self):
        job = self.start("collective", "replicas_blocked", workers=1)
        self.interrupt(job)
        self.assertIn("RAISED KeyboardInterrupt", job.log(0))

    def interrupt(self, job):
        job.read("entering-0")
        time.sleep(1)
        job.signal(0, signal.SIGINT)
        sent = time.time()
        code, ended = job.read("end-0")
        self.assertNotEqual(code, 0)
        self.assertLess(ended - sent, 10)
        self.assertIn("KeyboardInterrupt", job.log(0))
