"""Makes sure that no descendant outlives this process. That needs Linux."""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Set

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_KILL_SECONDS = 5.0  # A process that is stuck in a driver cannot be killed at all.


def adopt_orphans() -> None:
    """Makes descendants whose parents end, daemons too, children of this process."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    """Has the kernel kill this process when its parent ends."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def children() -> set[int]:
    """Returns the ids of this process's children."""
    return {child.pid for child in psutil.Process().children()}


def kill_descendants(spared: Set[int] = frozenset()) -> None:
    """Kills children, then the orphans that this brings, until none is left."""
    deadline = time.monotonic() + _KILL_SECONDS
    while (doomed := children() - spared) and time.monotonic() < deadline:
        for pid in doomed:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)
        time.sleep(0.01)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
