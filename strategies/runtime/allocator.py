"""Keeps glibc from giving a step's memory back to the system, only to fault it in again.

That stalls a replica for milliseconds, at random, and replicas wait for each other's stalls.
"""

import ctypes
import os
import platform

# By the names that glibc reads from the environment: mallopt's number, and the value.
# Setting the pad stops glibc from raising the thresholds, so they start where it would end.
SETTINGS = {
    "MALLOC_MMAP_THRESHOLD_": (-3, 32 << 20),
    "MALLOC_TRIM_THRESHOLD_": (-1, 64 << 20),
    "MALLOC_TOP_PAD_": (-2, 32 << 20),  # With 64 MiB, a thread's heaps would never shrink.
}


def keep_freed_memory() -> None:
    """Leaves alone an allocator that the user has tuned."""
    tuned = SETTINGS.keys() & os.environ or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if not tuned and platform.libc_ver()[0] == "glibc":
        for parameter, value in SETTINGS.values():
            ctypes.CDLL(None).mallopt(parameter, value)
