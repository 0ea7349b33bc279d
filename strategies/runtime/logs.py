"""Tells the user, and `tfdist run` where it started this worker, what happens to the job."""

import contextlib
import json
import logging
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

logger = logging.getLogger("tfdist")


def name_all(kind: str, indices: Iterable[int]) -> str:
    """Returns text such as "worker 1, worker 3"."""
    names = [f"{kind} {index}" for index in sorted(indices)]
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(names[:8]) + more


def launcher_folder() -> Path | None:
    folder = os.environ.get("TFDIST_REPORT_DIR")
    return Path(folder) if folder else None


def note_mpi_files() -> None:
    """MPICH removes its shared memory only as it finalizes, so tell the launcher where it is."""
    if folder := launcher_folder():
        with contextlib.suppress(OSError):
            maps = Path("/proc/self/maps").read_text(errors="replace")
            for name in re.findall(r"/dev/shm/(mpich_\w+)", maps):
                (folder / f"shm-{name}").touch()


def note_failure(index: int, culprit: int | None, cause: str) -> None:
    """Leaves this worker's first failure for the launcher."""
    folder = launcher_folder()
    if folder is None or (path := folder / f"failure-{index}.json").exists():
        return
    with contextlib.suppress(OSError):
        draft = folder / f"draft-{index}"
        draft.write_text(json.dumps({"time": time.time(), "worker": culprit, "cause": cause}))
        draft.replace(path)
