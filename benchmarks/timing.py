"""What the benchmark's workers share. Importing it pins the process to a core of its own."""

import json
import os
import statistics
import time

ROWS = 32  # For each replica.
MIB = 1 << 20


def _pin_to_own_core() -> int:
    """Comes before a framework sizes its thread pools."""
    names = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "BENCHMARK_RANK")
    rank = next((int(os.environ[name]) for name in names if name in os.environ), None)
    if rank is not None:
        cores = json.loads(os.environ["BENCHMARK_CORES"])
        os.sched_setaffinity(0, {cores[rank % len(cores)]})
    return rank or 0


RANK = _pin_to_own_core()


def timed(function):
    start = time.perf_counter()
    function()
    return (time.perf_counter() - start) * 1e3


def median_ms(function, count):
    """Every process makes the same number of calls, as collectives require."""
    for _ in range(3):
        function()
    return statistics.median(timed(function) for _ in range(count))
