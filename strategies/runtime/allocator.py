"""Keeps glibc from giving a step's memory back to the system, only to fault it in again.

That stalls a replica for milliseconds, at random, and replicas wait for each other's stalls.
"""

import ctypes
import os
import platform
import threading

MAPPED_FROM_BYTES = 32 << 20  # glibc maps each larger block afresh, whatever its settings.
# By the names that glibc reads from the environment: mallopt's number, and the value.
# Setting the pad stops glibc from raising the thresholds, so they start where it would end.
SETTINGS = {
    "MALLOC_MMAP_THRESHOLD_": (-3, MAPPED_FROM_BYTES),
    "MALLOC_TRIM_THRESHOLD_": (-1, 64 << 20),
    "MALLOC_TOP_PAD_": (-2, 32 << 20),  # With 64 MiB, a thread's heaps would never shrink.
}
# Gathered weights come and go between blocks that stay, and would leave the heap full of holes.
FOR_SHARDED_WEIGHTS = {
    "MALLOC_MMAP_THRESHOLD_": (-3, 1 << 20),
    "MALLOC_TRIM_THRESHOLD_": (-1, 4 << 20),
    "MALLOC_TOP_PAD_": (-2, 1 << 20),
}

_trim_is_due = threading.Event()


def tune(settings: dict[str, tuple[int, int]]) -> None:
    """Applies settings to glibc's allocator, unless the user has tuned that."""
    tuned = SETTINGS.keys() & os.environ or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if not tuned and platform.libc_ver()[0] == "glibc":
        for parameter, value in settings.values():
            ctypes.CDLL(None).mallopt(parameter, value)


def trim_at_next_exchange() -> None:
    """Asks for `trim_if_due`. By a graph's first exchange, TensorFlow has done optimising it."""
    _trim_is_due.set()


def trim_if_due() -> None:
    """Gives the free parts of the heap back to the system, if that has been asked for."""
    if _trim_is_due.is_set():
        _trim_is_due.clear()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
