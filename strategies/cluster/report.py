"""Tells the user, and `tfdist run` where it started this worker, what happens to the job."""

import contextlib
import json
import logging
import os
import time
from collections.abc import Iterable
from pathlib import Path

logger = logging.getLogger("tfdist")


def name_all(kind: str, indices: Iterable[int]) -> str:
    """Returns text such as "worker 1, worker 3"."""
    names = [f"{kind} {index}" for index in sorted(indices)]
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(names[:8]) + more


def _folder() -> Path | None:
    folder = os.environ.get("TFDIST_REPORT_DIR")
    return Path(folder) if folder else None


def has_launcher() -> bool:
    return _folder() is not None


def note_joining(index: int) -> None:
    if folder := _folder():
        with contextlib.suppress(OSError):
            (folder / f"joined-{index}").touch()


def not_joined(index: int, size: int) -> list[int]:
    """The other workers that may not have started: all of them, unless the launcher knows."""
    others = [worker for worker in range(size) if worker != index]
    folder = _folder()
    return [w for w in others if not (folder and (folder / f"joined-{w}").exists())] or others


def note_failure(index: int, culprit: int | None, cause: str) -> None:
    """Leaves this worker's first failure for the launcher."""
    folder = _folder()
    if folder is None or (path := folder / f"failure-{index}.json").exists():
        return
    with contextlib.suppress(OSError):
        draft = folder / f"draft-{index}"
        draft.write_text(json.dumps({"time": time.time(), "worker": culprit, "cause": cause}))
        draft.replace(path)
