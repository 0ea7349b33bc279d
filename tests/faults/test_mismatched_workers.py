"""Workers and replicas that run different things are stopped, and the difference is shown."""

import re

from absl.testing import parameterized
from fault_harness import TRANSPORTS, FaultTestCase

SIGNATURES = {
    "shape": ("float32 (2, 3)", "float32 (3, 2)"),
    "size": ("float32 (4,)", "float32 (5,)"),
    "dtype": ("float32 (4,)", "int32 (4,)"),
    "order": ("float32 (4,)", "float32 (5,)"),
}


class MismatchedWorkersTest(FaultTestCase):
    @parameterized.product(transport=TRANSPORTS, kind=tuple(SIGNATURES), traced=(False, True))
    def test_different_collectives(self, transport, kind, traced):
        job = self.start(transport, "different_collectives", kind=kind, traced=traced)
        sides = [f"worker {i}: all_reduce SUM of {text}" for i, text in enumerate(SIGNATURES[kind])]
        self.assert_fails(job, [0, 1], *map(re.escape, sides), "RAISED InvalidArgumentError")

    @parameterized.product(
        (
            {
                "extra_on": None,
                "text": "0: kernel float32 (2, 3)\n  worker 1: kernel float32 (2, 4)",
            },
            {"extra_on": 0, "text": "0: extra float32 (7,)\n  worker 1: not created"},
            {"extra_on": 1, "text": "1: the creation of variables, from extra float32 (7,) on"},
        ),
        transport=TRANSPORTS,
    )
    def test_different_models(self, transport, extra_on, text):
        job = self.start(transport, "different_models", extra_on=extra_on)
        self.assert_fails(job, [0, 1], "The workers build different models", re.escape(text))

    @parameterized.parameters(
        ("collective", 1, "worker 1"), ("collective", 2, "replica 3"), ("mpi", 2, "replica 3")
    )
    def test_replicas_of_workers_take_different_branches(self, transport, cpus, absent):
        job = self.start(transport, "workers_branch", cpus=cpus)
        message = f"Timed out after 3 s in all_reduce SUM of float32.*, waiting for .*{absent}"
        self.assert_fails(job, [0, 1], message, within=13)

    def test_replicas_of_one_process_time_out_and_work_again(self):
        job = self.start("collective", "replicas_branch", workers=1, env={"TFDIST_TIMEOUT": "1"})
        self.assertEqual(job.exit_code(0), 0, job.logs())
        message = "^Timed out after 1 s in all_reduce SUM of float32, waiting for replica 1"
        self.assertLen(re.findall(message, job.log(0), re.MULTILINE), 2, job.logs())
