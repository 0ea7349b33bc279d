"""Starts and ends MPI without ever waiting for ever."""

import atexit
import contextlib
import ctypes
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING

import tensorflow as tf

from strategies.cluster import mpi_library, network
from strategies.cluster.membership import Membership
from strategies.health import reports, startup, watchdog
from strategies.health.event_log import Peers
from strategies.health.timeout import Deadline
from strategies.runtime import logs, signals
from strategies.transport import sockets
from strategies.transport.base import Transport
from strategies.transport.meeting import Meeting
from strategies.transport.mpich import World

if TYPE_CHECKING:
    from mpi4py.MPI import Comm


class _Session:
    """MPI from its start to its end, which come once in a process."""

    def __init__(self, membership: Membership, seconds: float, world: World | None) -> None:
        """`world` is given if the workers start MPICH by themselves, with no launcher."""
        self.mpi, self._shutdown = _load(), Deadline("shutdown", seconds)
        self._rank, self._size = membership.index, membership.size
        self._orderly, self._started_here = True, not self.mpi.Is_initialized()
        self.meeting = world.meeting if world else None
        if world:
            self._start_without_launcher(world, membership, seconds)
        elif self._started_here:
            is_local = os.environ.get("MPI_LOCALNRANKS") == os.environ.get("PMI_SIZE", "")
            with _variables(network.mpich_settings(None) if is_local else {}):
                _initialize(self.mpi, membership, seconds, None)
        atexit.register(self._finalize)
        if to_launcher := os.environ.get("PMI_FD"):  # MPICH's learns of a death when this closes.
            sockets.close_in_children(lambda held: str(held.fileno()) == to_launcher)

    def _start_without_launcher(self, world: World, membership: Membership, seconds: float) -> None:
        self._pmi, variables = world.serve("Mpi", threading.Event(), os._exit)
        atexit.register(self._pmi.answer_last_request)
        before = set(map(sockets.local_port, sockets.listeners()))
        with _variables(variables):
            _initialize(self.mpi, membership, seconds, world.meeting)
        # Requests are answered by a thread, which mpi4py's own function would keep from running.
        vars(self.mpi)["Finalize"] = lambda: _call_without_gil(self.mpi, "MPI_Finalize")
        if opened := set(map(sockets.local_port, sockets.listeners())) - before:
            # MPI lets anyone connect, so make every connection now and then admit no more.
            self._greet_all(seconds)
            sockets.free_at_close(opened)
            for held in sockets.listeners():
                if sockets.local_port(held) in opened:
                    sockets.shut_out_other_hosts(held)

    def _greet_all(self, seconds: float) -> None:
        comm = self.mpi.COMM_WORLD
        others = [rank for rank in range(comm.size) if rank != comm.rank]
        requests = [comm.Irecv(bytearray(1), rank) for rank in others]
        requests += [comm.Isend(b"!", rank) for rank in others]
        self._await(lambda: self.mpi.Request.Testall(requests), comm, seconds)

    def has_died(self, rank: int) -> bool:
        """Only the meeting or `tfdist run` can tell. A plain mpiexec ends the job at a death."""
        return rank in self.meeting.gone if self.meeting else reports.has_died(rank)

    def note_exit(self, orderly: bool) -> None:
        self._orderly = self._orderly and orderly

    def duplicate(self, comm: "Comm", seconds: float) -> "Comm":
        copy, request = comm.Idup()
        self._await(request.Test, comm, seconds)
        return copy

    def _await(self, is_done: Callable[[], bool], comm: "Comm", seconds: float) -> None:
        def is_over() -> bool:
            if is_done():
                return True
            if self.meeting:
                self.meeting.check()
            return False

        orderly, self._orderly = self._orderly, False
        if late := Deadline("start-up", seconds).poll(
            is_over, lambda: _either(startup.not_joined(comm.rank, comm.size)), 0.001
        ):
            raise tf.errors.DeadlineExceededError(None, None, late)
        self._orderly = orderly

    def tick(self, elapsed: float, interrupted: bool) -> None:
        """Ends the process if MPI_Finalize, which waits for every rank, passes the deadline."""
        self._shutdown.waited += elapsed
        others = [rank for rank in range(self._size) if rank != self._rank]
        if late := self._shutdown.check(_either(others)):
            _give_up(self._rank, others, late)

    def _finalize(self) -> None:
        if self._orderly:
            if self._started_here and not self.mpi.Is_finalized():
                self._rank, self._size = self.mpi.COMM_WORLD.rank, self.mpi.COMM_WORLD.size
                if self._size > 1:
                    watchdog.watch(self)
                if not _call_without_gil(self.mpi, "MPI_Finalize"):
                    self.mpi.Finalize()
                watchdog.unwatch(self)
        elif not (self.meeting or (self._started_here and reports.launcher_folder())):
            # mpi4py's MPI_Finalize would wait for stuck ranks, and if the first rank to exit
            # without it returns 0, so does mpiexec. `tfdist run` finds the exit code by itself.
            from mpi4py.run import set_abort_status

            set_abort_status(1)


_session: _Session | None = None


def connect(
    membership: Membership, seconds: float, comm: "Comm | None", world: World | None
) -> tuple[Transport, Peers] | None:
    """Connects the ranks of `comm`, or else all ranks. Returns None if there is only one."""
    global _session
    mpi_library.require_mpi4py()
    session = _session = _session or _Session(membership, seconds, world)
    mpi = session.mpi
    if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
        raise RuntimeError(
            "MPI was started without MPI_THREAD_MULTIPLE, which the fault checks need. Leave "
            "mpi4py.rc.thread_level at its default, or use an MPI that is built with threads."
        )
    meeting = session.meeting if comm is None else None
    if comm is None:
        comm = mpi.COMM_WORLD
        if comm.size < membership.size and membership.size_is_known:
            raise RuntimeError(
                f"{membership.source} started {membership.size} processes, but MPI sees "
                f"{comm.size}, so each would train alone. Use the mpiexec that belongs to "
                f"mpi4py's library ({' '.join(mpi.Get_library_version().split()[:3])})."
            )
    if comm.size == 1:
        return None
    from strategies.transport.mpi import MpiTransport
    from strategies.transport.mpi_events import MpiEvents

    transport = MpiTransport(session.duplicate(comm, seconds), session.note_exit)
    if meeting:
        return transport, meeting.open_channel()
    return transport, MpiEvents(session.duplicate(comm, seconds), session.has_died)


def can_reach_launcher() -> bool:
    """Whether there is an MPI, and starting it would not simply end the process."""
    try:
        library = _load().Get_library_version()
    except (ImportError, RuntimeError):
        return False
    # MPICH aborts under a PMIx launcher unless it was configured for one.
    lacks_pmix = library.startswith("MPICH") and not re.search(r"--with-pmi(x\b|=pmix)", library)
    return not (lacks_pmix and "PMIX_RANK" in os.environ)


def _load() -> ModuleType:
    """Returns mpi4py's module, without starting MPI."""
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:
        mpi4py.rc.initialize = mpi4py.rc.finalize = False
    with signals.restored(signal.SIGHUP):  # UCX takes it, to turn its debugging on.
        from mpi4py import MPI

    return MPI


@contextlib.contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    """Sets variables for MPI's start. A child that inherited them would take itself for a rank."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


def _initialize(
    mpi: ModuleType, membership: Membership, seconds: float, meeting: Meeting | None
) -> None:
    # UCX keeps a note of all memory that is unmapped, as Python's stack is after each callback.
    os.environ.setdefault("UCX_RCACHE_MAX_UNRELEASED", "64M")
    started, level = threading.Event(), mpi.THREAD_MULTIPLE
    arguments = started, membership, seconds, meeting
    threading.Thread(target=_guard, args=arguments, daemon=True).start()
    with signals.ctrl_c_kills(), signals.restored(signal.SIGHUP):
        if not _call_without_gil(mpi, "MPI_Init_thread", None, None, level, (ctypes.c_int * 1)()):
            mpi.Init_thread(level)
    started.set()
    # mpi4py does this when it starts MPI itself. MPI's default ends the process at any error.
    if sys.modules["mpi4py"].rc.errors == "exception":
        for comm in (mpi.COMM_SELF, mpi.COMM_WORLD):
            comm.Set_errhandler(mpi.ERRORS_RETURN)
    mpi_library.unlink_shared_memory(os.getpid())


def _call_without_gil(mpi: ModuleType, name: str, *arguments: object) -> bool:
    """Calls MPI's C function, if it can be found. mpi4py's would stop the deadline's thread."""
    try:
        function = getattr(ctypes.CDLL(mpi.__file__), name)
    except (OSError, AttributeError):
        return False
    function(*arguments)
    return True


def _guard(
    started: threading.Event, membership: Membership, seconds: float, meeting: Meeting | None
) -> None:
    """Ends the process at the deadline or a peer's death, as nothing can make MPI_Init return."""

    def absent() -> list[int]:
        return startup.not_joined(membership.index, membership.size)

    def is_over() -> bool:
        if meeting and (failure := meeting.failure()) and not started.wait(1):
            logs.logger.error("AbortedError: %s", failure[2])
            mpi_library.unlink_shared_memory(os.getpid())
            os._exit(1)
        return started.is_set()

    if late := Deadline("start-up", seconds).poll(is_over, lambda: _either(absent())):
        _give_up(membership.index, absent(), late)


def _give_up(index: int, absent: list[int], message: str) -> None:
    reports.note_failure(index, absent[0] if len(absent) == 1 else None, message)
    logs.logger.error("DeadlineExceededError: %s", message)
    mpi_library.unlink_shared_memory(os.getpid())
    time.sleep(1)  # Lets the other ranks say so too, before mpiexec ends them.
    if not reports.launcher_folder():  # `tfdist run` ends them by itself.
        _ask_mpiexec_to_abort()
    os._exit(1)


def _ask_mpiexec_to_abort() -> None:
    """Sends PMI's abort command, as MPI_Abort cannot be called while MPI starts or ends.

    An exit is not enough: MPICH's mpiexec at times overlooks it, and waits for a frozen rank.
    """
    if descriptor := os.environ.get("PMI_FD"):
        with contextlib.suppress(OSError):
            os.write(int(descriptor), b"cmd=abort exitcode=1\n")


def _either(workers: list[int]) -> str:
    return ("one or more of " if len(workers) > 1 else "") + logs.name_all("worker", workers)
