"""Gets the stacks of workers that timed out but cannot give their own.

Those are workers that have not joined yet, or that are stuck in C code that holds the GIL. On a
signal, `faulthandler` writes their frames to a file.
"""

import contextlib
import re
import traceback
from collections.abc import Iterable
from pathlib import Path

from strategies.cli.run.evidence import Evidence
from strategies.health import stacks

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def absent_workers(evidence: Evidence, workers: Iterable[int]) -> list[int]:
    """Returns the running workers that a timeout's report may be about, if it has no stack."""
    reports = sorted(evidence.reports.values(), key=lambda report: report.time)
    if not reports or "Timed out" not in reports[0].cause or stacks.HEADING in reports[0].cause:
        return []
    running = [worker for worker in workers if worker not in evidence.exits]
    return [w for w in running if w == reports[0].worker or w not in evidence.joined]


def describe(folder: Path, workers: Iterable[int]) -> str:
    """Returns lines that show where each worker's main thread is."""
    found = {}
    for worker in workers:
        with contextlib.suppress(OSError):
            dump = (folder / f"stack-{worker}").read_text(errors="replace")
            main_thread = dump.strip().rpartition("\n\n")[2]
            frames = [
                traceback.FrameSummary(file, int(line), function)
                for file, line, function in reversed(_FRAME.findall(main_thread))
            ]
            found[worker] = stacks.format_stack(frames)
    return stacks.describe(found)
