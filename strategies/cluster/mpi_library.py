"""Finds out which MPI mpi4py uses, without loading it into this process."""

import contextlib
import dataclasses
import functools
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

INSTALL_HINT = (
    "Run `pip install mpi4py mpich` (the mpich extra) to get an MPI with it, or "
    "`pip install mpi4py` (the mpi extra) to use an MPI that is already installed."
)
# Measured with MPICH 5.0, whose ranks crash without it, and Open MPI 5.0, which does not start.
_MPICH_MIB_PER_RANK = 5.15
_OPEN_MPI_MIB = 17
_DESCRIBE = """
import json, sys
sys.path[:] = sys.argv[1:]
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
name, version = MPI.get_vendor()
print(json.dumps([name, ".".join(map(str, version)), MPI.Get_library_version()]))
"""


class MpiUnavailableError(Exception):
    """Workers cannot be started over MPI. The message says how to fix that."""


@dataclasses.dataclass(frozen=True)
class MpiLibrary:
    """An MPI's vendor and version, and its own account of how it was built."""

    vendor: str
    version: str
    build: str

    def __str__(self) -> str:
        return f"{self.vendor} {self.version}"

    @property
    def is_open_mpi(self) -> bool:
        return self.vendor == "Open MPI"

    @property
    def starts_without_launcher(self) -> bool:
        """Whether this is MPICH with its own client for PMI, the protocol that `pmi.py` speaks."""
        return self.build.startswith("MPICH") and not re.search(r"--with-pmi(?!x=no)", self.build)

    def check_shared_memory(self, count: int) -> None:
        """Raises MpiUnavailableError if /dev/shm is too small for `count` ranks on this host."""
        if count == 1 or not os.path.isdir("/dev/shm"):
            return
        space = shutil.disk_usage("/dev/shm")
        needed = {"MPICH": count * _MPICH_MIB_PER_RANK, "Open MPI": _OPEN_MPI_MIB}.get(self.vendor)
        if needed and space.total and space.free < needed * 2**20:  # A total of 0 means no limit.
            raise MpiUnavailableError(
                f"{count} workers need about {needed:.0f} MiB in /dev/shm under {self}, "
                f"but {space.free >> 20} MiB are free. Enlarge it (in Docker, with --shm-size=1g), "
                "start fewer workers, or use the collective transport."
            )


def require_mpi4py() -> None:
    """Raises ImportError if mpi4py is not installed. Does not start MPI."""
    if importlib.util.find_spec("mpi4py") is None:
        raise ImportError(
            f"Running over MPI needs mpi4py, which is not installed. {INSTALL_HINT}", name="mpi4py"
        )


@functools.cache
def find() -> MpiLibrary:
    """Asks another process, as a broken MPI can crash the one that loads it.

    Raises:
        MpiUnavailableError: There is no mpi4py, or it finds no MPI.
    """
    if importlib.util.find_spec("mpi4py") is None:
        raise MpiUnavailableError(f"mpi4py is not installed. {INSTALL_HINT}")
    answer = ask([sys.executable, "-c", _DESCRIBE, *map(str, sys.path)])
    try:
        return MpiLibrary(*json.loads(answer.stdout.splitlines()[-1]))
    except (IndexError, ValueError):
        detail = answer.stderr.strip().rpartition("\n")[2]
        raise MpiUnavailableError(f"mpi4py cannot load an MPI ({detail}). {INSTALL_HINT}") from None


def ask(command: list[str]) -> subprocess.CompletedProcess[str]:
    """Runs a short command. One that cannot start or does not end counts as having failed."""
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=30
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def unlink_shared_memory(pid: int) -> None:
    """Removes the names of a rank's MPICH files in /dev/shm, so that they go with the processes.

    MPICH removes them only as it finalizes. Every rank has them open once MPI has started.
    """
    with contextlib.suppress(OSError):
        maps = Path(f"/proc/{pid}/maps").read_text(errors="replace")
        for path in re.findall(r"/dev/shm/mpich_\w+$", maps, re.MULTILINE):
            Path(path).unlink(missing_ok=True)
