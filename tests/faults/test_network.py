"""What listens, who gets in, and how workers on several hosts choose a transport and fail."""

import json
import pickle
import signal
import socket
import struct
import subprocess
import sys

from absl.testing import parameterized
from fault_harness import FaultTestCase

import hosts
from strategies.cluster.ports import free_loopback_addresses

WORKS = "network.works_until_released"
SLURM = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_NODELIST": "192.0.2.1",
    "SLURM_STEP_TASKS_PER_NODE": "2",
    "SLURM_NODEID": "0",
}
KUBEFLOW = {"PET_NNODES": "2", "PET_MASTER_ADDR": "localhost", "PET_MASTER_PORT": "2222"}


class NetworkTestCase(FaultTestCase):
    def ready(self, job, transport):
        """Waits until the job has formed, and returns what the chief says of it."""
        reports = [job.read(f"ready-{index}") for index in range(job.workers)]
        for report in reports:
            self.assertIn(f"transport {transport}", report["repr"], job.logs())
        return reports[0]

    def release(self, job, warning=None):
        (job.folder / "released").touch()
        if warning is None:
            return self.assert_succeeds(job)
        self.assertEqual([job.exit_code(i) for i in range(job.workers)], [0] * job.workers)
        self.assertRegex(job.log(0), warning)


class OneHostTest(NetworkTestCase):
    @parameterized.product(
        start=(
            {"tfdist": []},
            {},
            {"each": [{**SLURM, "SLURM_LOCALID": str(index)} for index in range(2)]},
            {"each": [{**KUBEFLOW, "PET_NODE_RANK": str(index)} for index in range(2)]},
        ),
        transport=("mpi", "collective"),
    )
    def test_nothing_listens(self, transport, start):
        (host,) = self.enter_context(hosts.network(1))
        job = self.start(transport, WORKS, hosts=[host], **start)
        self.ready(job, transport)
        self.assertEqual(host.listeners(), [])
        self.release(job)

    @parameterized.parameters({"tfdist": []}, {"tfdist": None})
    def test_nothing_listens_for_gpus(self, tfdist):
        (host,) = self.enter_context(hosts.network(1))
        job = self.start("mpi", WORKS, hosts=[host], tfdist=tfdist, gpus=2)
        self.assertEqual(self.ready(job, "mpi")["nccl"], "=lo")
        self.assertEqual(host.listeners(), [])
        self.release(job)

    def test_the_chief_waits_on_loopback(self):
        (host,) = self.enter_context(hosts.network(1))
        job = self.start("mpi", "never_starts", hosts=[host], culprit=1)
        job.wait_until(lambda: host.listeners() == ["127.0.0.1:2222"])

    def test_a_program_can_use_the_mpi_that_its_workers_started(self):
        job = self.start("", WORKS, workers=3, finalizes=True)
        self.ready(job, "mpi")
        self.release(job)

    @parameterized.parameters(
        ({"lacks_mpi": 1}, "on worker 1, mpi4py cannot load an MPI .*pip install mpi4py mpich"),
        ({"imports_mpi": True}, "on worker 0, MPI has started already. Import mpi4py.MPI after"),
    )
    def test_without_mpi_one_line_says_how_to_go_faster(self, options, reason):
        job = self.start("", WORKS, **options)
        self.ready(job, "collective")
        self.release(job, f"TensorFlow's collectives, which are slower .*{reason}")
        self.assertEqual(job.logs().count("slower"), 1)

    def test_mpi_that_was_asked_for_is_not_replaced(self):
        job = self.start("mpi", WORKS, lacks_mpi=1)
        self.assert_fails(job, [0, 1], "RuntimeError: MPI was asked for, .* on worker 1, mpi4py")

    @parameterized.parameters(("mpi", 2), ("mpi", 3), ("mpi", 4), ("mpi", 7), ("collective", 3))
    def test_collectives_match_numpy(self, transport, workers):
        self.assert_succeeds(self.start(transport, "network.moves_arrays", workers=workers))


class SeveralHostsTest(NetworkTestCase):
    def setUp(self):
        super().setUp()
        *self.hosts, self.outsider = self.enter_context(hosts.network(3))

    @parameterized.product(transport=("mpi", "collective"), gpus=(0, 1))
    def test_only_the_chiefs_own_port_is_open_to_others(self, transport, gpus):
        ports = {"TFDIST_PORT_RANGE": "4000-4001"}
        job = self.start(transport, WORKS, hosts=self.hosts, workers=3, gpus=gpus * 2, env=ports)
        report = self.ready(job, transport)
        self.assertEqual(report["nccl"], "=cluster" if gpus or transport != "mpi" else None)
        chief, other = self.hosts
        of_mpi = [[], []]
        if transport == "mpi":
            of_mpi = [[f"{chief.ip}%lo:{port}" for port in (4000, 4001)], [f"{other.ip}%lo:4000"]]
        self.assertCountEqual(chief.listeners(), [f"{chief.ip}:2222", *of_mpi[0]])
        self.assertEqual([text.replace("4001", "4000") for text in other.listeners()], of_mpi[1])
        self.assertTrue(self.outsider.can_connect(chief, 2222))
        for host, port in ((chief, 2223), (other, 2224), (chief, 4000), (chief, 4001)):
            self.assertFalse(self.outsider.can_connect(host, port), port)
        # What answers there is the chief's challenge, and not TensorFlow's server.
        read = f"import socket; print(socket.create_connection(({chief.ip!r}, 2222), 5).recv(99))"
        self.assertRegex(
            self.outsider.run(sys.executable, "-Sc", read).stdout, r"^b.\\x00\\x00\\x00"
        )
        self.release(job)

    def test_a_caller_that_got_in_during_start_up_is_cut_off(self):
        job = self.start(
            "collective", "network.is_called_while_the_server_listens", hosts=self.hosts
        )
        host, port = job.read("listening").split(":")
        stay = (
            f"import socket; call = socket.create_connection(({host!r}, {port}), 60); "
            "print(call.recv(1), flush=True); [0 for _ in iter(lambda: call.recv(999), b'')]"
        )
        command = [*self.outsider.prefix, sys.executable, "-Sc", stay]
        caller = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        self.addCleanup(caller.kill)
        self.assertTrue(caller.stdout.readline())
        (job.folder / "called").touch()
        self.ready(job, "collective")
        self.assertEqual(caller.wait(5), 0)
        self.release(job)

    def test_a_firewall_that_admits_only_the_fixed_ports(self):
        for host in self.hosts:
            host.admit_only(["2222-2223"])
        job = self.start("", WORKS, hosts=self.hosts, env={"TRIAL_SECONDS": "2"})
        self.ready(job, "collective")
        self.release(job, "slower than MPI, because MPI could not connect .*TFDIST_PORT_RANGE")

    def test_a_firewall_that_admits_mpis_range_too(self):
        for host in self.hosts:
            host.admit_only(["2222-2223", "4000"])
        for _ in range(3):  # A restart finds the ports free.
            job = self.start("", WORKS, hosts=self.hosts, env={"TFDIST_PORT_RANGE": "4000-4000"})
            self.ready(job, "mpi")
            self.release(job)

    @parameterized.parameters((False, 0), (True, 1))
    def test_grpc_keeps_idle_connections(self, heeds_the_user, code):
        """Its idle timeout is a second here. Without the library's option, that ends the job."""
        job = self.start(
            "collective", "network.idles", hosts=self.hosts, heeds_the_user=heeds_the_user
        )
        self.assertEqual([job.exit_code(0), job.exit_code(1)], [code, code], job.logs())

    @parameterized.product(transport=("mpi", "collective"), culprit=(0, 2))
    def test_killed(self, transport, culprit):
        options = {"fault": "SIGKILL", "culprit": culprit, "workers": 3, "hosts": self.hosts}
        job = self.start(transport, "one_fails", **options)
        survivors = {0, 1, 2} - {culprit}
        self.assert_fails(job, survivors, f"worker {culprit} died", "RAISED AbortedError")
        self.assertEqual(job.exit_code(culprit), -signal.SIGKILL)

    @parameterized.parameters("mpi", "collective")
    def test_a_host_that_vanishes_counts_as_frozen(self, transport):
        job = self.start(transport, WORKS, hosts=self.hosts, seconds=3)
        self.ready(job, transport)
        hosts.ip("-n", self.hosts[1].name, "link", "set", "cluster", "down")
        (job.folder / "released").touch()
        self.assertEqual(job.exit_code(0), 1, job.logs())
        self.assertRegex(
            job.log(0), "Timed out after 3 s .* worker 1 .no answer: frozen or cut off"
        )


class StrangerTest(NetworkTestCase):
    def setUp(self):
        super().setUp()
        self.addresses = free_loopback_addresses(3)

    def worker(self, index, count=2, **variables):
        cluster = {"worker": self.addresses[:count]}
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        return {"TF_CONFIG": config, "TFDIST_TOKEN": "ours", **variables}

    def assert_turned_away(self, variables, job, reason):
        stranger = self.start("", "network.joins", each=[variables])
        self.assert_fails(stranger, [1], f"ValueError: The chief .* turned this .* {reason}")
        job.wait_until(lambda: "turned away a worker that called from" in job.log(0))
        self.assertIn(reason, job.log(0))

    @parameterized.product(
        (
            {"count": 3, "token": "ours", "reason": "describe different clusters"},
            {"count": 2, "token": "theirs", "reason": "different values of TFDIST_TOKEN"},
            {"count": 2, "token": "", "reason": "different values of TFDIST_TOKEN"},
        ),
        comes_first=(True, False),
    )
    def test_a_worker_of_another_job(self, count, token, reason, comes_first):
        job = self.start("", WORKS, each=[self.worker(0)])
        if comes_first:
            self.assert_turned_away(self.worker(1, count, TFDIST_TOKEN=token), job, reason)
        job.add_worker(self.worker(1))
        self.ready(job, "mpi")
        if not comes_first:
            self.assert_turned_away(self.worker(1, count, TFDIST_TOKEN=token), job, reason)
        self.release(job, "This job goes on without it")

    def test_a_second_worker_with_one_index(self):
        job = self.start("collective", WORKS, each=[self.worker(0), self.worker(1)])
        self.ready(job, "collective")
        self.assert_turned_away(self.worker(1), job, "already has a worker 1")
        self.release(job, "This job goes on without it")

    def test_callers_that_are_no_workers_hold_nothing_up(self):
        job = self.start("", WORKS, each=[self.worker(0)])
        host, port = self.addresses[0].split(":")

        def call():
            connection = self.enter_context(socket.socket())
            return connection if connection.connect_ex((host, int(port))) == 0 else None

        job.wait_until(call)  # This one stays silent.
        data = pickle.dumps(1)
        for greeting in (b"GET / HTTP/1.1\r\n\r\n", struct.pack("!i", len(data)) + data):
            call().sendall(greeting)
        job.add_worker(self.worker(1))
        self.ready(job, "mpi")
        self.release(job, "turned away a worker that called from 127.0.0.1")

    def test_a_worker_that_dies_while_the_job_forms(self):
        each = [self.worker(index, count=3) for index in range(2)]
        job = self.start("", "network.joins", each=each, announces=True)
        job.read("admitted")
        job.signal(1, signal.SIGKILL)
        self.assert_fails(job, [0], "AbortedError: worker 1 died or left during start-up")
