"""A worker's parent: starts it, signals it, records its end and clears up after it.

Orders come through a FIFO, one byte each: a signal's number, or RELEASE. Only the launcher holds
the other end, so the FIFO's closing means that the launcher has died.
"""

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from strategies.cli.run import processes
from strategies.cluster.discovery import from_mpiexec

RELEASE = 0
_START = (
    "import sys; sys.path[0] = sys.argv[1]; "
    "from strategies.cli.run import supervisor; supervisor.main(*sys.argv[2:])"
)


def command(folder: Path, index: int | None = None) -> list[str]:
    """Returns the command that starts a supervisor. With no index, mpiexec gives it one."""
    root = Path(__file__).absolute().parents[3]
    rank = [] if index is None else [str(index)]
    return [sys.executable, "-c", _START, str(root), str(folder), *rank]


def main(folder_name: str, index: str | None = None) -> None:
    """Supervises the worker that `plan-<index>.json` describes."""
    folder = Path(folder_name)
    if index is None:
        membership = from_mpiexec(os.environ)
        if membership is None:
            sys.exit("mpiexec gave this process no rank. Pass --transport collective.")
        index = str(membership.index)
    plan = json.loads((folder / f"plan-{index}.json").read_text())
    orders = os.open(plan["orders"], os.O_RDONLY | os.O_NONBLOCK)
    exits = _open(str(folder / "exits"), os.O_WRONLY)
    processes.adopt_orphans()
    wake_up = _wake_on_signals()
    worker = _start_worker(plan)
    try:
        launcher_lives = _serve(worker, orders, wake_up, exits, int(index), folder)
    finally:
        if worker.returncode is None:
            _send(worker, signal.SIGKILL)
        processes.kill_descendants()
    if not launcher_lives:
        shutil.rmtree(folder, ignore_errors=True)


def _wake_on_signals() -> int:
    """Returns a pipe that is readable after a signal. Only the launcher may end a supervisor."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    # Unlike SIG_IGN, a handler is not inherited by the worker.
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    return reader


def _start_worker(plan: dict[str, Any]) -> subprocess.Popen[bytes]:
    def prepare() -> None:
        processes.die_with_parent()
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, plan["cores"])

    stdin = None
    if plan["stdin"]:
        with contextlib.suppress(OSError):  # A socket cannot be opened again.
            stdin = _open(plan["stdin"], os.O_RDONLY)
    return subprocess.Popen(
        plan["command"],
        env={**os.environ, **plan["variables"]},
        stdin=stdin,
        stdout=_open(plan["stdout"], os.O_WRONLY),
        stderr=_open(plan["stderr"], os.O_WRONLY),
        close_fds=False,  # An MPICH rank inherits its socket to the launcher.
        start_new_session=True,
        preexec_fn=prepare,
    )


def _open(path: str, mode: int) -> int:
    """Opens a FIFO or a terminal, without waiting for a launcher that may have died."""
    descriptor = os.open(path, mode | os.O_NONBLOCK | os.O_NOCTTY)
    os.set_blocking(descriptor, True)
    return descriptor


def _serve(
    worker: subprocess.Popen[bytes], orders: int, wake_up: int, exits: int, index: int, folder: Path
) -> bool:
    """Serves until there is nothing left to do, and returns whether the launcher still lives."""
    while True:
        with contextlib.suppress(BlockingIOError):
            numbers = os.read(orders, 64)
            if not numbers or RELEASE in numbers:
                return bool(numbers)
            for number in numbers if worker.returncode is None else ():
                _send(worker, number)
        if worker.returncode is None and _reap(worker):
            record = json.dumps([index, time.time(), worker.returncode])
            with contextlib.suppress(BrokenPipeError):
                os.write(exits, f"{record}\n".encode())
            # After a failure the supervisor stays, or mpiexec would kill the other workers before
            # they have said anything.
            if worker.returncode == 0:
                return True
            with contextlib.suppress(OSError):  # Nothing in MPI tells the others.
                (folder / f"died-{index}").touch()
        if wake_up in select.select([orders, wake_up], [], [])[0]:
            os.read(wake_up, 4096)


def _reap(worker: subprocess.Popen[bytes]) -> bool:
    """Collects ended children, adopted ones too, and returns whether the worker was one."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == worker.pid:
            worker.returncode = os.waitstatus_to_exitcode(ended[1])
            return True
    return False


def _send(worker: subprocess.Popen[bytes], number: int) -> None:
    # A worker may need its helper processes to save its state after SIGTERM. Other signals go
    # to them all, as a terminal's would.
    send = os.kill if number == signal.SIGTERM else os.killpg
    with contextlib.suppress(ProcessLookupError):
        send(worker.pid, number)
