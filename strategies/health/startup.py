"""Tells which workers have begun to join the job, before any transport connects them.

`tfdist run` gives them a folder. Under plain mpiexec, each rank holds a name among Linux's abstract
sockets, which never listens, goes with its process and is seen by the ranks on the same host.
"""

import contextlib
import os
import socket
import struct
import zlib
from pathlib import Path

from strategies.health import reports

_held: list[socket.socket] = []


def note_joining(index: int) -> None:
    """Shows the others that this worker has got as far as joining."""
    with contextlib.suppress(OSError, ValueError):
        if folder := reports.launcher_folder():
            (folder / f"joined-{index}").touch()
        elif not _held and (prefix := _prefix()):
            _held.append(socket.socket(socket.AF_UNIX))
            _held[0].bind(f"\0{prefix}{index}")


def not_joined(index: int, size: int) -> list[int]:
    """Returns the other workers that may not have started. Those on other hosts always count."""
    others = [worker for worker in range(size) if worker != index]
    joined = _joined()
    return [worker for worker in others if worker not in joined] or others


def _joined() -> set[int]:
    with contextlib.suppress(OSError, ValueError):
        if folder := reports.launcher_folder():
            return {int(path.name.partition("-")[2]) for path in folder.glob("joined-*")}
        if prefix := _prefix():
            words = Path("/proc/net/unix").read_text(errors="replace").split()
            return {int(w[len(prefix) + 1 :]) for w in words if w.startswith(f"@{prefix}")}
    return set()


def _prefix() -> str | None:
    """Returns a name that is the same for the ranks of one job on one host."""
    if job := os.environ.get("PMIX_NAMESPACE"):
        return f"tfdist-{zlib.crc32(job.encode())}-"
    if "PMI_FD" not in os.environ or not hasattr(socket, "SO_PEERCRED"):
        return None
    # MPICH names no job, but one process made all the ranks' connections to it.
    with socket.fromfd(int(os.environ["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as pmi:
        maker = pmi.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return f"tfdist-{struct.unpack('3i', maker)[0]}-"
