"""Runs the scenarios of fault_scenarios.py on real workers, with a deadline and clean-up."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

from absl.testing import parameterized

from forkserver import forked
from jobs import mpiexec
from strategies.cluster.ports import free_loopback_addresses

DEADLINE = 90
# The first two are workers with a TF_CONFIG. The third has MPI too, but from its own launcher.
TRANSPORTS = ("mpi", "collective", "mpiexec")
_HERE = Path(__file__).resolve().parent
_ENVIRONMENT = {
    **{k: v for k, v in os.environ.items() if not re.match("TFDIST_(?!TEST)|TF_CONFIG", k)},
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONUNBUFFERED": "1",
    "TF_CPP_MIN_LOG_LEVEL": "1",  # TensorFlow's warnings and errors count as unclean output.
}
# What TensorFlow says in any program on a machine without a GPU, and 2.20 as its server starts.
_ROUTINE = re.compile(
    r".*(InitializeLog|cuInit|Location Trace|cuda_status\.cc|oneDNN supports|Started server).*"
)


class Job:
    """Workers started by mpiexec, by `tfdist run` if it has options, or else one by one.

    Those get the variables in `each`, or else a TF_CONFIG. An empty `transport` leaves them the
    choice. They are divided among `hosts`, from `hosts.py`, if there are any.
    """

    def __init__(
        self, folder, transport, scenario, workers=2, tfdist=None, env=(), hosts=(), each=(), **rest
    ):
        self.folder, self.transport, self.workers = Path(folder), transport, workers
        self._processes, self._variables = [], dict(env)
        module, _, scenario = scenario.rpartition(".")
        script = str(_HERE / f"{module or 'fault'}_scenarios.py")
        self._command = forked(script, scenario, json.dumps(rest), record=True)
        places = [hosts[index * len(hosts) // workers] for index in range(workers) if hosts]
        if tfdist is not None:
            run = ["-m", "strategies.cli", "run", "-n", str(workers), "--transport", transport]
            prefix = hosts[0].prefix if hosts else []
            self._start([*prefix, sys.executable, *run, *tfdist, *self._command], env)
        elif transport == "mpiexec":
            self._start(mpiexec(workers, sys.executable, "-S", *self._command), env)
        else:
            addresses = [f"{host.ip}:{2222 + index}" for index, host in enumerate(places)]
            cluster = {"worker": addresses or free_loopback_addresses(workers)}
            tasks = [{"type": "worker", "index": index} for index in range(workers)]
            each = each or [
                {"TF_CONFIG": json.dumps({"cluster": cluster, "task": t})} for t in tasks
            ]
            for index, variables in enumerate(each):
                self.add_worker(variables, places[index].prefix if hosts else [])

    def add_worker(self, variables, prefix=()):
        variables = {"TFDIST_TRANSPORT": self.transport, **variables, **self._variables}
        self._start([*prefix, sys.executable, "-S", *self._command], variables)

    def _start(self, command, variables):
        with open(self.folder / "log-launcher", "ab") as log:
            process = subprocess.Popen(
                command,
                cwd=self.folder,
                env={**_ENVIRONMENT, **dict(variables)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._processes.append(process)

    def log(self, index):
        path = self.folder / f"log-{index}"
        return path.read_text(errors="replace") if path.exists() else ""

    def logs(self):
        names = [*range(self.workers), "launcher"]
        return "".join(f"\n--- {name}\n{self.log(name)}" for name in names)

    def wait_until(self, condition):
        deadline = time.monotonic() + DEADLINE
        while not condition():
            if all(process.poll() is not None for process in self._processes):
                deadline = min(deadline, time.monotonic() + 5)  # A fork may outlive its launcher.
            assert time.monotonic() < deadline, f"The job hangs.{self.logs()}"
            time.sleep(0.02)

    def read(self, name):
        self.wait_until((self.folder / name).exists)
        return json.loads((self.folder / name).read_text())

    def exit_code(self, index):
        return self.read(f"end-{index}")[0]

    def seconds_from_fault_to_exit(self, index):
        return self.read(f"end-{index}")[1] - self.read("fault")

    def launcher_code(self):
        self.wait_until(lambda: self._processes[0].poll() is not None)
        return self._processes[0].returncode

    def signal(self, index, number):
        os.kill(self.read(f"pid-{index}"), number)

    def close(self):
        for process in self._processes:
            process.send_signal(signal.SIGTERM)
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()
            process.wait()


class FaultTestCase(parameterized.TestCase):
    def start(self, transport, scenario, **options):
        """Runs a function of fault_scenarios.py, or "resume.NAME" of resume_scenarios.py."""
        job = Job(self.create_tempdir().full_path, transport, scenario, **options)
        self.addCleanup(job.close)
        return job

    def assert_fails(self, job, survivors, *patterns, within=10):
        """Each of `survivors` says all `patterns` and exits, soon after the fault."""
        for index in survivors:
            # mpiexec kills the other ranks as soon as one has exited.
            allowed = (1, -signal.SIGKILL) if job.transport == "mpiexec" else (1,)
            self.assertIn(job.exit_code(index), allowed, job.logs())
            for pattern in patterns:
                self.assertRegex(job.log(index), pattern, job.logs())
            self.assertLess(job.seconds_from_fault_to_exit(index), within, job.logs())
        if job.transport == "mpiexec":
            self.assertNotEqual(job.launcher_code(), 0)
        self.assertNotIn("UNREACHABLE", job.logs())

    def assert_succeeds(self, job):
        for index in range(job.workers):
            self.assertEqual(job.exit_code(index), 0, job.logs())
            self.assertEqual(_ROUTINE.sub("", job.log(index)).strip(), "", job.logs())
        self.assertEqual(job.launcher_code(), 0, job.logs())
