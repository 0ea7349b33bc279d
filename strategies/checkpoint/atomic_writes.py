"""Writes a file that any number of workers may name: once, and whole or not at all."""

import contextlib
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator

from strategies.collectives.host import Workers

_state = threading.local()


def is_local(path: str) -> bool:
    return "://" not in path


def is_writing() -> bool:
    """Whether this thread is already doing the work of a `write_once`."""
    return getattr(_state, "writing", False)


def write_once(workers: Workers, path: str, write: Callable[[], object], witness: str = "") -> None:
    """Calls `write` on the first worker to name `path`. The rest return when it has ended.

    A worker that then does not see the same file (`witness`, if `path` is not one) has a file
    system of its own, and writes too.
    """

    def stamp() -> list[int] | None:
        with contextlib.suppress(OSError):
            status = os.stat(witness or path)
            return [status.st_size, status.st_mtime_ns]
        return None

    wrote = False

    def work() -> list[int] | None:
        nonlocal wrote
        wrote, _state.writing = True, True
        try:
            write()
        finally:
            _state.writing = False
        return stamp()

    if workers.process_group is None:
        work()
        return
    name = f"writing {os.path.realpath(path) if is_local(path) else path}"
    if workers.process_group.election.once(name, work, workers.timeout) != stamp() and not wrote:
        with workers.process_group.election.busy():
            work()


@contextlib.contextmanager
def staging(path: str) -> Iterator[tuple[str, Callable[[], None]]]:
    """Yields a path to write instead, and a function that moves what was written into place."""
    folder, name = os.path.split(os.path.realpath(path) if is_local(path) else path)
    if not is_local(path) or not os.path.isdir(folder):
        yield path, lambda: None
        return
    stage = tempfile.mkdtemp(prefix=".tfdist-", dir=folder)
    try:
        # Writers choose a format by the name that the user gave, not by a symlink's target.
        given = os.path.basename(os.path.normpath(path))
        yield os.path.join(stage, given), lambda: _move_entries(stage, folder, {given: name})
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _move_entries(source: str, target: str, renames: dict[str, str]) -> None:
    # An index names the other files, so it goes last.
    for name in sorted(os.listdir(source), key=lambda name: name.endswith((".index", ".json"))):
        old, new = os.path.join(source, name), os.path.join(target, renames.get(name, name))
        if os.path.isdir(old) and os.path.isdir(new):
            _move_entries(old, new, {})
        else:
            os.replace(old, new)
