"""Trains with Keras under mpiexec itself, and across two network namespaces."""

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

from absl.testing import parameterized

import jobs
from forkserver import forked

CASE = "keras_cases.uneven_last_batch"
DEADLINE = 240
OPEN_MPI = os.environ.get("TFDIST_TEST_OPEN_MPI")
# Set aside for documentation, and here known only inside the two namespaces.
ADDRESSES = ("192.0.2.1", "192.0.2.2")

WORKER = f"""
import pickle, sys
from pathlib import Path
import jobs, strategies

strategy = strategies.MultiWorkerMirroredStrategy(timeout=120)
jobs.run_case("strategy_cases.large_sums", strategy, sys.argv[1])
report = repr(strategy), jobs.run_case({CASE!r}, strategy, sys.argv[1])
Path(sys.argv[1], f"{{strategy.worker_index}}.result").write_bytes(pickle.dumps(report))
"""


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, timeout=30)


def stop(process):
    """Launchers end their workers when they are asked to stop."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(25)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class RealClusterTest(parameterized.TestCase):
    def train(self, launchers, transport, **variables):
        folder = Path(self.create_tempdir().full_path)
        script, log = folder / "train.py", folder / "log"
        script.write_text(WORKER)
        path = os.pathsep.join([os.environ["PYTHONPATH"], str(jobs.TESTS)])
        environment = {**os.environ, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", **variables}
        processes = []
        with log.open("w") as output:
            for launcher in launchers:
                process = subprocess.Popen(
                    [*launcher, *forked(script, folder)],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
                self.addCleanup(stop, process)
                processes.append(process)
        end = time.monotonic() + DEADLINE
        for process in processes:
            self.assertEqual(process.wait(end - time.monotonic()), 0, log.read_text()[-6000:])
        self.assertNotIn("could not connect directly", log.read_text())
        for index in range(2):
            description, result = pickle.loads((folder / f"{index}.result").read_bytes())
            self.assertIn(f"worker {index} of 2, 2 replicas, transport {transport}", description)
            jobs.assert_same(result, jobs.on_one_device(CASE))

    def two_hosts(self):
        """Returns two new namespaces, joined to each other and to nothing else."""
        if os.geteuid() != 0 or not shutil.which("ip"):
            self.skipTest("Network namespaces need root and iproute2")
        names = [f"tfdist-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
        try:
            for name in names:
                ip("netns", "add", name)
                self.addCleanup(ip, "netns", "delete", name)
            pair = ["eth0", "type", "veth", "peer", "eth0", "netns", names[1]]
            ip("-n", names[0], "link", "add", *pair)
        except subprocess.CalledProcessError as error:
            self.skipTest(f"This system allows no network namespaces: {error.stderr.decode()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                ip("-n", name, "link", "set", device, "up")
        return names

    @parameterized.named_parameters(("directly", "1"), ("over_grpc", "0"))
    def test_two_hosts(self, direct):
        hosts = ",".join(f"{address}:2222" for address in ADDRESSES)
        run = [sys.executable, "-m", "strategies.cli", "run", "-n", "1", "--hosts", hosts]
        launchers = [
            ["ip", "netns", "exec", name, *run, "--node-rank", str(rank)]
            for rank, name in enumerate(self.two_hosts())
        ]
        self.train(launchers, "collective", no_grpc_proxy=",".join(ADDRESSES), TFDIST_DIRECT=direct)

    def test_open_mpi(self):
        if not OPEN_MPI:
            self.skipTest("TFDIST_TEST_OPEN_MPI does not name an Open MPI installation")
        options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
        launcher = [f"{OPEN_MPI}/bin/mpiexec", *options, sys.executable]
        self.train([launcher], "mpi", MPI4PY_LIBMPI=f"{OPEN_MPI}/lib/libmpi.so.40")
