"""A launcher that does not describe the whole job is joined, or named in a warning."""

import json
import os
import subprocess
import sys

from absl.testing import parameterized

import jobs
from strategies.cluster.discovery import discover

ONE_TASK = json.dumps(
    {"cluster": {"worker": ["127.0.0.1:2222"]}, "task": {"type": "worker", "index": 0}}
)
HYDRA = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"}
TRAINER = {
    "PET_NNODES": "3",
    "PET_NODE_RANK": "1",
    "PET_MASTER_ADDR": "a-0-b-node-0-0.a-0-b",
    "PET_MASTER_PORT": "29500",
}
PROGRAM = (
    "import sys, strategies; s = strategies.MultiWorkerMirroredStrategy(timeout=60); "
    "sys.stdout.write(f'{s.all_gather_object(s.worker_index)};')"
)


def run(command, **variables):
    environment = {**os.environ, **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


class VariablesTest(parameterized.TestCase):
    @parameterized.parameters(
        ({"PMI_ID": "1", "PMI_PORT": "localhost:1"}, "PMI_ID"),
        ({"PALS_RANKID": "0", "PALS_APID": "7"}, "PALS_RANKID"),
        ({"PMIX_RANK": "0", "PMIX_SERVER_URI41": "a"}, "PMIX_RANK"),
        ({**HYDRA, "TF_CONFIG": ONE_TASK}, "mpiexec"),
    )
    def test_mpi_is_asked(self, environ, source):
        found = discover(environ=environ)
        self.assertEqual((found.transport, found.source), ("mpi", source))

    def test_trainer_pods_are_named_after_the_master(self):
        found = discover(environ=TRAINER)
        self.assertEqual((found.index, found.size, found.transport), (1, 3, "either"))
        self.assertEqual(found.addresses, tuple(f"a-0-b-node-0-{i}.a-0-b:29500" for i in range(3)))

    def test_trainer_on_loopback(self):
        found = discover(environ={**TRAINER, "PET_MASTER_ADDR": "127.0.0.1"})
        self.assertEqual(found.addresses, tuple(f"127.0.0.1:{29500 + i}" for i in range(3)))

    @parameterized.parameters(
        ({**TRAINER, "PET_MASTER_ADDR": "head"}, "PET_NNODES=3"),
        ({**TRAINER, "PET_NNODES": "1:4"}, "PET_NNODES=1:4"),
        ({**TRAINER, "LOCAL_RANK": "0"}, "PET_NNODES=3"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "WORLD_SIZE=2"),
        ({"PMIX_RANK": "0"}, "PMIX_RANK=0"),
        ({"PALS_RANKID": "1"}, "PALS_RANKID=1"),
        ({"SLURM_STEP_NUM_TASKS": "4", "TF_CONFIG": ONE_TASK}, "SLURM_STEP_NUM_TASKS=4"),
        ({**HYDRA, "TF_CONFIG": ONE_TASK, "TFDIST_REPORT_DIR": "a"}, "PMI_SIZE=2"),
        ({**TRAINER, "PET_NNODES": "1"}, ""),
        ({"PMIX_RANK": "0", "PMIX_SERVER_URI41": "a", "SLURM_STEP_NUM_TASKS": "1"}, ""),
        ({**HYDRA, "TF_CONFIG": ONE_TASK.replace('"type": "worker"', '"type": "evaluator"')}, ""),
    )
    def test_a_lone_worker_knows_what_to_warn_about(self, environ, sign):
        found = discover(environ=environ)
        self.assertEqual((found.transport, found.sign_of_peers), ("local", sign))


class ProcessesTest(parameterized.TestCase):
    def test_pmi_port_under_a_tf_config_of_one_task(self):
        mpiexec, *rest = jobs.mpiexec(2, sys.executable, "-c", PROGRAM)
        if "HYDRA" not in run([mpiexec, "--version"]).stdout:
            self.skipTest("Only MPICH's mpiexec has -pmi-port")
        done = run([mpiexec, "-pmi-port", *rest], TF_CONFIG=ONE_TASK)
        self.assertEqual(done.stdout, "[0, 1];[0, 1];", done.stderr)
        self.assertNotIn("trains alone", done.stderr)

    @parameterized.parameters(
        ({"PALS_RANKID": "1", "PALS_APID": "7"}, "PALS_RANKID=1"),
        ({"PMIX_RANK": "1", "PMIX_SERVER_URI2": ""}, "PMIX_RANK=1"),
    )
    def test_warns_where_mpi_finds_no_peers(self, variables, sign):
        done = run([sys.executable, "-c", PROGRAM], **variables)
        self.assertEqual(done.stdout, "[0];", done.stderr)
        self.assertRegex(done.stderr, f"{sign} suggests .* trains alone")
