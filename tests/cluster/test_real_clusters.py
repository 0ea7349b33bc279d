"""Trains with Keras under mpiexec itself, and across two network namespaces."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

from absl.testing import parameterized

import hosts
import jobs
from forkserver import forked

CASE = "keras_cases.uneven_last_batch"
DEADLINE = 240
OPEN_MPI = os.environ.get("TFDIST_TEST_OPEN_MPI")

WORKER = f"""
import pickle, sys
from pathlib import Path
import jobs, strategies

strategy = strategies.MultiWorkerMirroredStrategy(timeout=120)
jobs.run_case("strategy_cases.large_sums", strategy, sys.argv[1])
report = repr(strategy), jobs.run_case({CASE!r}, strategy, sys.argv[1])
Path(sys.argv[1], f"{{strategy.worker_index}}.result").write_bytes(pickle.dumps(report))
"""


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
        self.assertNotIn("slower than MPI", log.read_text())
        for index in range(2):
            description, result = pickle.loads((folder / f"{index}.result").read_bytes())
            self.assertIn(f"worker {index} of 2, 2 replicas, transport {transport}", description)
            jobs.assert_same(result, jobs.on_one_device(CASE))

    @parameterized.parameters("mpi", "collective")
    def test_two_hosts(self, transport):
        places = self.enter_context(hosts.network(2))
        listed = ",".join(f"{host.ip}:2222" for host in places)
        run = [sys.executable, "-m", "strategies.cli", "run", "-n", "1", "--hosts", listed]
        run += ["--transport", transport] if transport == "collective" else []
        self.train(
            [[*h.prefix, *run, "--node-rank", str(r)] for r, h in enumerate(places)], transport
        )

    def test_open_mpi(self):
        if not OPEN_MPI:
            self.skipTest("TFDIST_TEST_OPEN_MPI does not name an Open MPI installation")
        options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
        launcher = [f"{OPEN_MPI}/bin/mpiexec", *options, sys.executable]
        self.train([launcher], "mpi", MPI4PY_LIBMPI=f"{OPEN_MPI}/lib/libmpi.so.40")
