"""Decides whether workers that no MPI launcher started can start MPICH by themselves.

MPI_Init cannot be cancelled, and ends the process when it fails. So workers on several hosts first
try it in a child process each, which shows a firewall, a translated address or a broken build.
"""

import dataclasses
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from strategies.cluster import mpi_library, network
from strategies.cluster.discovery import from_mpiexec
from strategies.cluster.pmi import PmiServer
from strategies.transport.meeting import Meeting

# From the moment that all have loaded MPI. It is what a firewall that drops the calls costs.
_TRIAL_SECONDS = 5.0
_TRIAL_SECONDS_PER_WORKER = 0.1
_TRIAL = str(Path(__file__).absolute().with_name("mpich_trial.py"))
_INSTALL = "Install the mpich extra on every worker (`pip install mpi4py mpich`)."


@dataclasses.dataclass(frozen=True)
class World:
    """Workers that have agreed to start MPICH. `hosts` is equal for those that share memory."""

    meeting: Meeting
    hosts: Sequence[str]

    def serve(
        self, name: str, is_over: threading.Event, on_abort: Callable[[int], object]
    ) -> tuple[PmiServer, dict[str, str]]:
        """Returns a stand-in for mpiexec, and the variables with which this rank must start."""

        def barrier(pairs: dict[str, str]) -> dict[str, str]:
            rows = self.meeting.gather_unless(name, pairs, is_over)
            if rows is None:
                raise threading.BrokenBarrierError
            return {key: value for row in rows for key, value in row.items()}

        server = PmiServer(
            self.meeting.job + name, self.meeting.index, self.hosts, barrier, on_abort
        )
        interface = self.meeting.interface if len(set(self.hosts)) > 1 else None
        return server, {**server.variables, **network.mpich_settings(interface)}


def negotiate(meeting: Meeting, is_wanted: bool, seconds: float) -> World | str:
    """Returns the same on every worker: their world, or why there is none and how to get one.

    That text is empty if a worker does not want MPI.
    """
    with meeting.reporting():
        network.port_range()
        rows = meeting.gather("wants MPI", [is_wanted, network.memory_id()], seconds)
        if not all(wanted for wanted, _ in rows):
            return ""
        world = World(meeting, [host for _, host in rows])
        neighbours = world.hosts.count(world.hosts[meeting.index])
        libraries = meeting.gather("MPI library", _examine(neighbours), seconds)
        for worker, (library, obstacle) in enumerate(libraries):
            if obstacle:
                return f"on worker {worker}, {obstacle}"
            if library != libraries[0][0]:
                return f"worker 0 has {libraries[0][0]} and worker {worker} {library}. {_INSTALL}"
        if len(set(world.hosts)) > 1 and (failure := _try_in_children(world, seconds)):
            return (
                f"MPI could not connect the hosts ({failure}). Set {network.PORT_RANGE} to a range "
                "with a port for each worker of a host, and open that range between the hosts."
            )
    return world


def _examine(neighbours: int) -> tuple[str, str]:
    """Returns the name of this worker's MPI, and what keeps the worker from starting it."""
    loaded = sys.modules.get("mpi4py.MPI")
    if from_mpiexec(os.environ):
        return "", 'mpiexec started the process, and TF_CONFIG overrides it. Pass transport="mpi".'
    if loaded and loaded.Is_initialized():
        return "", "MPI has started already. Import mpi4py.MPI after the strategy is made."
    try:
        library = mpi_library.find()
        if not library.starts_without_launcher:
            return (
                "",
                f"mpi4py uses {library}, which needs its own mpiexec. Use that, or: {_INSTALL}",
            )
        library.check_shared_memory(neighbours)
    except mpi_library.MpiUnavailableError as error:
        return "", str(error)
    return str(library), ""


def _try_in_children(world: World, seconds: float) -> str | None:
    """Connects every pair of workers' children over MPI. Returns what went wrong, if anything."""
    meeting, is_over = world.meeting, threading.Event()
    limit = _TRIAL_SECONDS + _TRIAL_SECONDS_PER_WORKER * meeting.size
    loading = min(seconds / 2, 300)  # It can take long from a network's file system.
    server, variables = world.serve("Trial", is_over, lambda _: child.kill())
    arguments = [meeting.size, int(loading + 3 * limit), *sys.path, Path(_TRIAL).parents[2]]
    with tempfile.TemporaryFile() as output, server.rank_socket:
        child: subprocess.Popen[bytes] = subprocess.Popen(
            [sys.executable, _TRIAL, *map(str, arguments)],
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[server.rank_socket.fileno()],
        )
        try:
            end = time.monotonic() + loading
            while not server.has_started and child.poll() is None and time.monotonic() < end:
                time.sleep(0.005)
            meeting.gather("trial loaded", None, seconds)
            failure = None
            if child.wait(limit):
                output.seek(0)
                failure = output.readline(200).decode(errors="replace").strip() or "it crashed"
        except subprocess.TimeoutExpired:
            failure = f"no answer in {limit:.0f} s"
        finally:
            is_over.set()
            if child.poll() is None:
                mpi_library.unlink_shared_memory(child.pid)
                child.kill()
                child.wait()
    failures = enumerate(meeting.gather("trial", failure, seconds + limit))
    return next((f"worker {worker}: {text}" for worker, text in failures if text), None)
