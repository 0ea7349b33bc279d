"""Writes a file that any number of workers may name: once, and whole or not at all."""

import contextlib
import functools
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from strategies.collectives.host import Workers
from tfdist_values import _tf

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
        # Writers choose a format by the name that the user gave, which a link may not share.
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


_checkpoint_workers: list[Workers] = []


def share_checkpoints(workers: Workers) -> None:
    """Lets all workers give `tf.train.Checkpoint` and `tf.saved_model.save` one path."""
    if not _checkpoint_workers:
        saver = _tf.functional_saver.MultiDeviceSaver
        saver.save = _staged_save(saver.save)
    _checkpoint_workers[:] = [workers]


def _staged_save(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def staged(saver: Any, file_prefix: Any, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly() or is_writing():
            return save(saver, file_prefix, *args, **kwargs)
        workers, prefix = _checkpoint_workers[0], tf.compat.as_str(tf.constant(file_prefix).numpy())
        assert workers.process_group is not None
        # Every worker runs the save, because reading a sync-on-read variable takes them all.
        with staging(prefix) as (draft, publish), workers.process_group.election.busy():
            result = save(saver, tf.constant(draft), *args, **kwargs)
            write_once(workers, prefix, publish, witness=f"{prefix}.index")
        return result

    return staged
