"""Starts and ends MPI without ever waiting for ever."""

import atexit
import ctypes
import os
import re
import sys
import threading
import time
from typing import Any

import tensorflow as tf

from strategies.cluster.discovery import require_mpi4py
from strategies.cluster.membership import Membership
from strategies.cluster.ports import ctrl_c_kills
from strategies.health import startup, timeout
from strategies.runtime import logs
from strategies.transport.base import Transport

_OPERATION = "start-up"
_orderly = True
_exit_arranged = False


def connect(membership: Membership, seconds: float, comm: Any = None) -> Transport:
    """Returns a transport over `comm`, or over all ranks."""
    require_mpi4py()
    mpi = _initialize(membership, seconds)
    from strategies.transport.mpi import MpiTransport

    if comm is None:
        comm = mpi.COMM_WORLD
        if comm.size < membership.size and membership.size_is_known:
            raise RuntimeError(
                f"{membership.source} started {membership.size} processes, but MPI sees "
                f"{comm.size}, so each would train alone. Use the mpiexec that belongs to "
                f"mpi4py's library ({' '.join(mpi.Get_library_version().split()[:3])})."
            )
    return MpiTransport(_duplicate(comm, seconds), _duplicate(comm, seconds), _note_exit)


def can_reach_launcher() -> bool:
    """Whether there is an MPI, and starting it would not simply end the process."""
    try:
        library = _load().Get_library_version()
    except (ImportError, RuntimeError):
        return False
    # MPICH aborts under a PMIx launcher unless it was configured for one.
    lacks_pmix = library.startswith("MPICH") and not re.search(r"--with-pmi(x\b|=pmix)", library)
    return not (lacks_pmix and "PMIX_RANK" in os.environ)


def _load() -> Any:
    """Returns mpi4py's module, without starting MPI."""
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:
        mpi4py.rc.initialize = mpi4py.rc.finalize = False
    from mpi4py import MPI

    return MPI


def _initialize(membership: Membership, seconds: float) -> Any:
    global _exit_arranged
    mpi = _load()
    if not mpi.Is_initialized():
        # UCX keeps a note of all memory that is unmapped, as Python's stack is after each callback.
        os.environ.setdefault("UCX_RCACHE_MAX_UNRELEASED", "64M")
        started = threading.Event()
        threading.Thread(target=_guard, args=(started, membership, seconds), daemon=True).start()
        with ctrl_c_kills():
            _init_releasing_the_gil(mpi)
        started.set()
        logs.note_mpi_files()
        atexit.register(_finalize, mpi, started_here=True)
    elif not _exit_arranged:
        atexit.register(_finalize, mpi, started_here=False)
    _exit_arranged = True
    if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
        raise RuntimeError(
            "MPI was started without MPI_THREAD_MULTIPLE, which the fault checks need. Leave "
            "mpi4py.rc.thread_level at its default, or use an MPI that is built with threads."
        )
    return mpi


def _init_releasing_the_gil(mpi: Any) -> None:
    """mpi4py's own call holds the GIL, which would stop the thread that keeps the deadline."""
    try:
        init = ctypes.CDLL(mpi.__file__).MPI_Init_thread
    except (OSError, AttributeError):
        mpi.Init_thread(mpi.THREAD_MULTIPLE)
    else:
        init(None, None, mpi.THREAD_MULTIPLE, ctypes.byref(ctypes.c_int()))


def _guard(started: threading.Event, membership: Membership, seconds: float) -> None:
    """Ends the process at the deadline, as nothing can make MPI_Init return."""

    def absent() -> list[int]:
        return startup.not_joined(membership.index, membership.size)

    first_wait = min(seconds, timeout.WARN_AFTER_SECONDS)
    if started.wait(first_wait):
        return
    if first_wait < seconds:
        logs.logger.warning(timeout.warning_message(first_wait, _OPERATION, _either(absent())))
    if started.wait(seconds - first_wait):
        return
    missing = absent()
    message = timeout.expiry_message(seconds, _OPERATION, _either(missing))
    logs.note_failure(membership.index, missing[0] if len(missing) == 1 else None, message)
    logs.logger.error("DeadlineExceededError: %s", message)
    time.sleep(1)  # Lets the other ranks say so too, before mpiexec ends them.
    os._exit(1)


def _either(workers: list[int]) -> str:
    return ("one or more of " if len(workers) > 1 else "") + logs.name_all("worker", workers)


def _duplicate(comm: Any, seconds: float) -> Any:
    copy, request = comm.Idup()
    deadline = time.monotonic() + seconds
    while not request.Test():
        if time.monotonic() > deadline:
            _note_exit(orderly=False)
            absent = _either(startup.not_joined(comm.rank, comm.size))
            message = timeout.expiry_message(seconds, _OPERATION, absent)
            raise tf.errors.DeadlineExceededError(None, None, message)
        time.sleep(0.001)
    return copy


def _note_exit(orderly: bool) -> None:
    global _orderly
    _orderly = _orderly and orderly


def _finalize(mpi: Any, started_here: bool) -> None:
    if _orderly:
        if started_here and not mpi.Is_finalized():
            mpi.Finalize()
    elif not (started_here and logs.launcher_folder()):
        # mpi4py's MPI_Finalize would wait for stuck ranks, and if the first rank to exit without
        # it returns 0, so does mpiexec. `tfdist run` finds the exit code by itself.
        from mpi4py.run import set_abort_status

        set_abort_status(1)
