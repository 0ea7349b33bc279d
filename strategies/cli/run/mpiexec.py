"""Finds the mpiexec that belongs to mpi4py's Open MPI, whose ranks cannot start without it.

Another MPI's mpiexec starts the processes without complaint, and each then believes it is alone.
"""

import ctypes
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

import psutil

from strategies.cluster.mpi_library import MpiLibrary, MpiUnavailableError, ask

_NAMES = ("mpiexec", "mpiexec.openmpi")  # Debian adds the suffix when two MPIs are installed.
_PIDFD_OPEN, _PIDFD_GETFD = 434, 438  # System calls that Python does not wrap, or not everywhere.
_START_SECONDS = 10


def find(library: MpiLibrary) -> str:
    """Returns the path of Open MPI's mpiexec, by preference the one beside this Python."""
    others = []
    for path in dict.fromkeys(_candidates()):
        version = ask([path, "--version"]).stdout
        if "Open MPI" in version or "OpenRTE" in version:
            return path
        others.append(path)
    found = f" (not {', '.join(others)})" if others else ""
    raise MpiUnavailableError(
        f"mpi4py uses {library}, but that MPI's mpiexec{found} is not on PATH. "
        "Add its folder to PATH, or run `pip install mpich`."
    )


def command(path: str, count: int, program: Sequence[str]) -> list[str]:
    """Returns the command that starts `count` ranks here, even in a batch allocation."""
    options = ["--host", f"localhost:{count}", "--oversubscribe", "--bind-to", "none"]
    options += ["--allow-run-as-root"] if os.geteuid() == 0 else []
    if "OMPI_MCA_btl" not in os.environ:  # Ranks on one host need no network.
        options += ["--mca", "btl", "^tcp"]
    return [path, *options, "-n", str(count), *program]


def shut_out_other_hosts(process: subprocess.Popen[bytes]) -> bool:
    """Leaves mpiexec's listeners to loopback, and returns whether the system has allowed that.

    No option keeps it from listening on every interface. It has done so when its first rank starts.
    """
    deadline, has_ranks = time.monotonic() + _START_SECONDS, False
    try:
        watched = psutil.Process(process.pid)
        while not has_ranks and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.005)
            has_ranks = bool(watched.children())
            for held in watched.net_connections("tcp"):
                if held.status == psutil.CONN_LISTEN:
                    with _borrow(process.pid, held.fd) as listening:
                        listening.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    except (OSError, psutil.Error):
        return process.poll() is not None
    return True


def _borrow(pid: int, descriptor: int) -> socket.socket:
    """Returns a copy of a child's socket."""
    syscall = ctypes.CDLL(None, use_errno=True).syscall
    copy = -1
    if (child := syscall(_PIDFD_OPEN, pid, 0)) >= 0:
        copy = syscall(_PIDFD_GETFD, child, descriptor, 0)
        os.close(child)
    if copy < 0:
        raise OSError(ctypes.get_errno(), "cannot copy a descriptor")
    return socket.socket(fileno=copy)


def _candidates() -> Iterator[str]:
    for folder in (os.path.dirname(sys.executable), *os.get_exec_path()):
        for name in _NAMES:
            if path := shutil.which(name, path=folder):
                yield path
