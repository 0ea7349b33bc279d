"""Which source of a cluster wins, and what mpiexec's and Slurm's variables mean."""

import json
import subprocess
import sys
from pathlib import Path

from absl.testing import parameterized

import jobs
from strategies.cluster import slurm
from strategies.cluster.discovery import discover
from strategies.cluster.membership import Membership

ROOT = Path(__file__).resolve().parents[2]
TF_CONFIG = {
    "TF_CONFIG": json.dumps(
        {"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "worker", "index": 1}}
    )
}
PMI = {"PMI_RANK": "3", "PMI_SIZE": "4"}
HYDRA = {**PMI, "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": "3",
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
}
BATCH_SCRIPT = {"SLURM_JOB_ID": "812", "SLURM_NTASKS": "5", "SLURM_PROCID": "0"}
SRUN = {
    **BATCH_SCRIPT,
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "5",
    "SLURM_STEP_NODELIST": "gpu[09-10],head",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
    "SLURM_NODEID": "0",
    "SLURM_LOCALID": "0",
}


def run(command):
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)


class DiscoveryTest(parameterized.TestCase):
    @parameterized.parameters(
        ({**TF_CONFIG, **HYDRA, **SRUN}, None, "TF_CONFIG", "either"),
        (TF_CONFIG, "mpi", "TF_CONFIG", "mpi"),
        (SRUN, "mpi", "Slurm", "mpi"),
        ({**PMI, **SRUN}, "mpi", "no cluster", "mpi"),
        ({**TF_CONFIG, "TFDIST_TRANSPORT": "collective"}, None, "TF_CONFIG", "collective"),
        ({**TF_CONFIG, "TFDIST_TRANSPORT": "collective"}, "mpi", "TF_CONFIG", "mpi"),
        ({**TF_CONFIG, **HYDRA}, "mpi", "mpiexec", "mpi"),
        ({**HYDRA, **SRUN}, None, "mpiexec", "mpi"),
        ({**PMI, **SRUN}, None, "Slurm", "either"),
        ({**HYDRA, "TF_CONFIG": ""}, "collective", "mpiexec", "collective"),
        ({"PMI_RANK": "0", "PMI_SIZE": "1"}, None, "mpiexec", "local"),
        ({}, "mpi", "no cluster", "mpi"),
        ({}, "collective", "no cluster", "local"),
    )
    def test_choice(self, environ, forced, source, transport):
        found = discover(transport=forced, environ=environ)
        self.assertEqual((found.source, found.transport), (source, transport))
        self.assertEqual(bool(found.addresses), source in ("TF_CONFIG", "Slurm"))

    @parameterized.parameters([HYDRA], [OPEN_MPI])
    def test_mpiexec_variables(self, environ):
        found = discover(environ=environ)
        self.assertEqual((found.index, found.size), (3, 4))

    def test_unknown_transport(self):
        with self.assertRaisesRegex(ValueError, "transport must be .* got 'nccl'"):
            discover(transport="nccl", environ={})

    def test_unknown_transport_in_the_environment(self):
        with self.assertRaisesRegex(ValueError, "TFDIST_TRANSPORT must be .* is 'grpc'"):
            discover(environ={"TFDIST_TRANSPORT": "grpc"})

    def test_data_that_was_kept_to_the_fixed_ports_stays_there(self):
        with self.assertLogs("tfdist") as logs:
            found = discover(environ={**TF_CONFIG, "TFDIST_DIRECT": "0"})
        self.assertEqual(found.transport, "collective")
        self.assertIn("TFDIST_TRANSPORT=collective", logs.output[0])

    def test_under_real_mpiexec_without_loading_tensorflow_or_mpi(self):
        script = (
            "import sys; from strategies.cluster.discovery import discover; m = discover(); "
            "assert not {'tensorflow', 'mpi4py.MPI'} & set(sys.modules); "
            "sys.stdout.write(f'{m.index}/{m.size}/{m.transport} ')"
        )
        result = run(jobs.mpiexec(2, sys.executable, "-c", script))
        self.assertCountEqual(result.stdout.split(), ["0/2/mpi", "1/2/mpi"], result.stderr)

    def test_without_mpi4py_says_what_to_install(self):
        script = "from strategies.cluster.discovery import discover; discover(transport='mpi')"
        result = run([sys.executable, "-E", "-S", "-c", script])
        self.assertRegex(result.stderr, "ImportError: .*pip install mpi4py")


class SlurmTest(parameterized.TestCase):
    @parameterized.parameters([BATCH_SCRIPT], [{**SRUN, "SLURM_STEP_NUM_TASKS": "1"}])
    def test_a_batch_script_or_a_single_task_is_alone(self, environ):
        self.assertEqual(discover(environ=environ), Membership())

    @parameterized.named_parameters(
        ("block", [0, 0, 1, 1, 2]), ("cyclic", [0, 1, 2, 0, 1]), ("arbitrary", [2, 1, 1, 0, 0])
    )
    def test_tasks_agree_and_each_listens_on_its_own_node(self, node_of_task):
        tasks = []
        for task, node in enumerate(node_of_task):
            slot = node_of_task[:task].count(node)
            own = {"SLURM_PROCID": str(task), "SLURM_NODEID": str(node), "SLURM_LOCALID": str(slot)}
            found = discover(environ={**SRUN, **own})
            self.assertStartsWith(found.addresses[found.index], ["gpu09:", "gpu10:", "head:"][node])
            tasks.append(found)
        self.assertCountEqual([found.index for found in tasks], range(5))
        self.assertLen({found.addresses for found in tasks}, 1)
        self.assertLen(set(tasks[0].addresses), 5)

    def test_neighbouring_jobs_and_steps_take_other_ports(self):
        addresses = [
            address
            for job in range(800, 810)
            for step in range(10)
            for address in discover(
                environ={**SRUN, "SLURM_JOB_ID": str(job), "SLURM_STEP_ID": str(step)}
            ).addresses
        ]
        self.assertLen(set(addresses), 500)

    def test_chosen_port(self):
        found = discover(environ={**SRUN, "TFDIST_BASE_PORT": "4000"})
        self.assertEqual(found.addresses[:3], ("gpu09:4000", "gpu09:4001", "gpu10:4000"))

    @parameterized.parameters(
        ("n1", ["n1"]),
        ("n[8-10,012]-ib,x.y", ["n8-ib", "n9-ib", "n10-ib", "n012-ib", "x.y"]),
        ("r[1-2]n[01,03]", ["r1n01", "r1n03", "r2n01", "r2n03"]),
    )
    def test_node_list(self, text, nodes):
        self.assertEqual(slurm.expand_node_list(text), nodes)

    @parameterized.parameters(
        ("SLURM_STEP_NODELIST", "gpu[09-"),
        ("SLURM_STEP_NODELIST", "gpu09"),
        ("SLURM_STEP_TASKS_PER_NODE", "2x3"),
        ("SLURM_STEP_NODELIST", "gpu[1-99999999999]"),
        ("SLURM_STEP_NODELIST", "r[1-9999]s[1-9999]n[1-9999]"),
        ("SLURM_STEP_TASKS_PER_NODE", "2(x99999999999)"),
        ("SLURM_STEP_NUM_TASKS", "99999999999"),
        ("SLURM_LOCALID", "2"),
        ("SLURM_NODEID", ""),
        ("TFDIST_BASE_PORT", "65535"),
    )
    def test_fault_names_the_variable(self, name, value):
        with self.assertRaisesRegex(ValueError, name):
            discover(environ={**SRUN, name: value})
