"""Finds the mpiexec that belongs to mpi4py's MPI.

Another MPI's mpiexec starts the processes without complaint, and each then believes it is alone.
"""

import dataclasses
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence

from strategies.cluster.discovery import MPI_INSTALL_HINT, require_mpi4py

# Debian adds the suffixes when both are installed.
_NAMES = ("mpiexec", "mpiexec.hydra", "mpiexec.mpich", "mpiexec.openmpi")
# Measured with MPICH 5.0, whose ranks crash without it, and Open MPI 5.0, which does not start.
_MPICH_MIB_PER_RANK = 5.15
_OPEN_MPI_MIB = 17
_PRINT_VENDOR = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
name, version = MPI.get_vendor()
print(name, ".".join(map(str, version)))
"""


class MpiUnavailableError(Exception):
    """Workers cannot be started over MPI. The message says how to mend that."""


@dataclasses.dataclass(frozen=True)
class Mpiexec:
    """An mpiexec program, and the name and version of mpi4py's MPI."""

    path: str
    library: str

    def command(self, count: int, program: Sequence[str]) -> list[str]:
        """Returns the command that starts `count` ranks here, even in a batch allocation."""
        if _is_open_mpi(self.library):
            options = ["--host", f"localhost:{count}", "--oversubscribe", "--bind-to", "none"]
            options += ["--allow-run-as-root"] if os.geteuid() == 0 else []
            if "OMPI_MCA_btl" not in os.environ:  # Ranks on one host need no network.
                options += ["--mca", "btl", "^tcp"]
        else:
            options = ["-launcher", "fork", "-hosts", "127.0.0.1"]
        return [self.path, *options, "-n", str(count), *program]

    def check_shared_memory(self, count: int) -> None:
        """Raises MpiUnavailableError if /dev/shm is too small for `count` ranks."""
        if count == 1 or not os.path.isdir("/dev/shm"):
            return
        space = shutil.disk_usage("/dev/shm")
        needed = count * _MPICH_MIB_PER_RANK if self.library.startswith("MPICH") else 0
        needed = _OPEN_MPI_MIB if _is_open_mpi(self.library) else needed
        if space.total and space.free < needed * 2**20:  # A total of 0 means no limit.
            raise MpiUnavailableError(
                f"{count} workers need about {needed:.0f} MiB in /dev/shm under {self.library}, "
                f"but {space.free >> 20} MiB are free. Enlarge it (in Docker, with --shm-size=1g), "
                "start fewer workers, or pass --transport collective."
            )


def find_mpiexec() -> Mpiexec:
    """Returns a matching mpiexec, by preference the one beside this Python."""
    library = _mpi4py_library()
    others = []
    for path in dict.fromkeys(_candidates()):
        version = _ask([path, "--version"]).stdout
        is_hydra = "HYDRA" in version or "Intel(R) MPI" in version
        if _is_open_mpi(version) if _is_open_mpi(library) else is_hydra:
            return Mpiexec(path, library)
        others.append(path)
    found = f" (not {', '.join(others)})" if others else ""
    raise MpiUnavailableError(
        f"mpi4py uses {library}, but that MPI's mpiexec{found} is not on PATH. "
        "Add its folder to PATH, or run `pip install mpich`."
    )


def _is_open_mpi(description: str) -> bool:
    return "Open MPI" in description or "OpenRTE" in description


def _candidates() -> Iterator[str]:
    for folder in (os.path.dirname(sys.executable), *os.get_exec_path()):
        for name in _NAMES:
            if path := shutil.which(name, path=folder):
                yield path


def _mpi4py_library() -> str:
    try:
        require_mpi4py()
    except ImportError as error:
        raise MpiUnavailableError(str(error)) from None
    # In another process, since a broken MPI can crash the one that loads it.
    answer = _ask([sys.executable, "-c", _PRINT_VENDOR])
    if answer.returncode or not answer.stdout.strip():
        detail = answer.stderr.strip().rpartition("\n")[2]
        raise MpiUnavailableError(f"mpi4py cannot load an MPI ({detail}). {MPI_INSTALL_HINT}")
    return answer.stdout.splitlines()[-1]


def _ask(command: list[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=30
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))
