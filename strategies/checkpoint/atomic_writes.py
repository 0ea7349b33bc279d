"""Writes a file that any number of workers may name: once, and whole or not at all."""

import contextlib
import os
import shutil
import stat
import tempfile
import threading
from collections.abc import Callable, Iterator

import filelock

from strategies.collectives.host import Workers
from strategies.health import long_work

_state = threading.local()


def is_local(path: str) -> bool:
    return "://" not in path


def is_writing() -> bool:
    """Whether this thread is already doing the work of a `write_once`."""
    return getattr(_state, "writing", False)


@contextlib.contextmanager
def writing() -> Iterator[None]:
    """Makes the saves inside plain ones, which ask no other worker."""
    previous, _state.writing = is_writing(), True
    try:
        yield
    finally:
        _state.writing = previous


def stamp(path: str) -> list[int] | None:
    """Returns what is equal for two workers only if they see the same file."""
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return [status.st_size, status.st_mtime_ns]
    return None


def write_once(workers: Workers, path: str, write: Callable[[], object], witness: str = "") -> None:
    """Calls `write` on the first worker to name `path`. The rest return when it has ended.

    A worker that then does not see the same file (`witness`, if `path` is not one) has a file
    system of its own, and writes too.
    """
    wrote = False

    def work() -> list[int] | None:
        nonlocal wrote
        wrote = True
        with writing():
            write()
        return stamp(witness or path)

    if workers.process_group is None:
        work()
        return
    name = f"writing {os.path.realpath(path) if is_local(path) else path}"
    written = workers.process_group.election.once(name, work, workers.timeout)
    if written != stamp(witness or path) and not wrote:
        with long_work.in_progress():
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
        yield os.path.join(stage, given), lambda: _publish(stage, folder, {given: name})
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _publish(source: str, target: str, renames: dict[str, str]) -> None:
    """Moves a draft's files into place, with the permissions of those that they replace."""
    moves = list(_moves(source, target, renames))
    for draft, path in moves:
        if os.path.isfile(path):
            # A rename would replace a read-only file. This raises as writing to it would.
            os.close(os.open(path, os.O_WRONLY))
            status = os.stat(path)
            for owner in ((-1, status.st_gid), (status.st_uid, -1)):
                with contextlib.suppress(OSError):  # Only root can give a file away.
                    os.chown(draft, *owner)
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                os.chmod(draft, stat.S_IMODE(status.st_mode))
    for draft, path in moves:
        os.replace(draft, path)


def _moves(source: str, target: str, renames: dict[str, str]) -> Iterator[tuple[str, str]]:
    # An index names the other files, so it goes last.
    for name in sorted(os.listdir(source), key=lambda name: name.endswith((".index", ".json"))):
        draft, path = os.path.join(source, name), os.path.join(target, renames.get(name, name))
        if os.path.isdir(draft) and os.path.isdir(path):
            yield from _moves(draft, path, {})
        else:
            yield draft, path


@contextlib.contextmanager
def locked(folder: str, seconds: float) -> Iterator[bool]:
    """Keeps other processes out of a folder's `locked`, if its file system has locks.

    A holder's death ends its lock, and nothing else does. If one still has it after `seconds`,
    this yields False, and the caller decides whether to go on without the lock.
    """
    path = os.path.join(folder, ".tfdist-lock")
    with contextlib.ExitStack() as stack:
        is_free = True
        try:
            stack.enter_context(filelock.FileLock(path, seconds, poll_interval=0.005))
            # filelock tries again if the file that it has locked was removed meanwhile.
            stack.callback(_remove, path)
        except filelock.Timeout:
            is_free = False
        except (OSError, NotImplementedError):
            pass
        yield is_free


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
