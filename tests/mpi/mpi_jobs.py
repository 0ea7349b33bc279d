"""Runs a file of absltest cases on every rank of one real job."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from forkserver import forked

ROOT = Path(__file__).parents[2]
MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
DEADLINE_SECONDS = 200


def run(*command):
    """Returns the exit status and the output, and leaves no process behind."""
    environ = os.environ | {
        "TFDIST_TIMEOUT": "60",
        "TF_CPP_MIN_LOG_LEVEL": "2",
        "CUDA_VISIBLE_DEVICES": "",
    }
    with subprocess.Popen(
        list(map(str, command)),
        env=environ,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as job:
        try:
            output, _ = job.communicate(timeout=DEADLINE_SECONDS)
        except BaseException:
            job.terminate()  # Lets a launcher end the ranks, which have sessions of their own.
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(10)
            raise
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    return job.returncode, output


def on_ranks(ranks, script, *args):
    return run(MPIEXEC, "-n", ranks, sys.executable, *forked(script, *args))
