"""Leaves reports for `tfdist run`, if it started this worker. `cli/run/evidence.py` reads them."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path


def launcher_folder() -> Path | None:
    folder = os.environ.get("TFDIST_REPORT_DIR")
    return Path(folder) if folder else None


def note_failure(index: int, culprit: int | None, cause: str) -> None:
    """Records this worker's first failure."""
    folder = launcher_folder()
    if folder is None or os.path.exists(path := folder / f"failure-{index}.json"):
        return
    with contextlib.suppress(OSError):
        draft = folder / f"draft-{index}"
        draft.write_text(json.dumps({"time": time.time(), "worker": culprit, "cause": cause}))
        draft.replace(path)


@contextlib.contextmanager
def backing_up(index: int) -> Iterator[None]:
    """Asks the launcher for time after a failure, in which this worker writes a backup."""
    folder = launcher_folder()
    with contextlib.ExitStack() as stack:
        if folder is not None:
            with contextlib.suppress(OSError):
                (note := folder / f"backs-up-{index}").touch()
                stack.callback(note.unlink, missing_ok=True)
        yield


def has_died(index: int) -> bool:
    """Whether the launcher has seen that worker end with a failure."""
    folder = launcher_folder()
    return folder is not None and os.path.exists(folder / f"died-{index}")
