"""Runs the real `tfdist` command on small scripts, with a deadline and clean-up."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
from absl.testing import parameterized

DEADLINE = 60
TFDIST = [sys.executable, "-m", "strategies.cli"]
# The prefix of an Open MPI installation, to test beside the MPI that mpi4py finds by itself.
OPEN_MPI = os.environ.get("TFDIST_TEST_OPEN_MPI")
LAUNCHES = ("collective", "mpi", "openmpi")

# Scripts start with this. It avoids TensorFlow, which takes seconds to import.
PRELUDE = """\
import json, os, signal, subprocess, sys, time
from pathlib import Path
from strategies.cluster.discovery import discover

me = discover()
index = me.index
reports = Path(os.environ["TFDIST_REPORT_DIR"])

def wait_for(*names):
    while not all(map(os.path.exists, names)):
        time.sleep(0.01)

def barrier():
    Path(f"ready-{index}").touch()
    wait_for(*(f"ready-{i}" for i in range(me.size)))

def report(worker, cause):
    fields = {"time": time.time(), "worker": worker, "cause": cause}
    (reports / f"failure-{index}.json").write_text(json.dumps(fields))

"""


class LauncherTestCase(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = Path(self.create_tempdir().full_path)
        self.environment = {
            **os.environ,
            "CUDA_VISIBLE_DEVICES": "",
            "TFDIST_TEST_OWNER": f"{os.getpid()} {self.id()}",
        }
        self.addCleanup(self._kill_survivors)

    def command(self, script, *, launch="collective", workers=2, options=(), arguments=()):
        (self.folder / "script.py").write_text(PRELUDE + textwrap.dedent(script))
        if launch == "openmpi":
            self.use_open_mpi()
        transport = ["--transport", launch.removeprefix("open")] if launch else []
        return [*TFDIST, "run", "-n", str(workers), *transport, *options, "script.py", *arguments]

    def use_open_mpi(self):
        if not OPEN_MPI:
            self.skipTest("TFDIST_TEST_OPEN_MPI does not name an Open MPI installation")
        self.environment["MPI4PY_LIBMPI"] = f"{OPEN_MPI}/lib/libmpi.so.40"
        self.environment["PATH"] += f"{os.pathsep}{OPEN_MPI}/bin"

    def start(self, command, **options):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            command, cwd=self.folder, env=self.environment, **{**streams, **options}
        )
        self.enter_context(process)
        self.addCleanup(process.kill)
        return process

    def finish(self, process, stdin=None):
        """Returns the result, with its output decoded but its newlines untouched."""
        out, err = process.communicate(stdin, timeout=DEADLINE)
        texts = [(data or b"").decode(errors="surrogateescape") for data in (out, err)]
        return subprocess.CompletedProcess(process.args, process.returncode, *texts)

    def launch(self, script, *, exit_code=0, **options):
        result = self.finish(self.start(self.command(script, **options)))
        self.assertEqual(result.returncode, exit_code, result.stderr)
        self.assertEmpty(self.survivors())
        return result

    def wait_until(self, condition):
        deadline = time.monotonic() + DEADLINE
        while not condition():
            self.assertLess(time.monotonic(), deadline, "timed out")
            time.sleep(0.02)

    def wait_for_workers(self):
        self.wait_until(lambda: len(list(self.folder.glob("ready-*"))) == 2)

    def survivors(self):
        """Returns the live processes that this test started, however far down."""
        owner = self.environment["TFDIST_TEST_OWNER"]
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("TFDIST_TEST_OWNER") == owner
        ]

    def _kill_survivors(self):
        for process in self.survivors():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
