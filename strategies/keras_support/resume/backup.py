"""The files of `BackupAndRestore`: written atomically, and read alike by all workers.

They are Keras's two. What Keras does not save is one more entry in the file of weights, which
Keras ignores.
"""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import h5py
import keras
import numpy as np
import tensorflow as tf

from strategies.checkpoint import atomic_writes, nests
from strategies.collectives.host import Workers
from strategies.keras_support.optimizers import build_in_scope
from strategies.keras_support.resume import backup_state
from strategies.keras_support.saving import whole_variables
from strategies.keras_support.scope import workers_of
from strategies.runtime.patching import Wrapper, setting

Callback: TypeAlias = keras.callbacks.BackupAndRestore

_NEXT_WEIGHTS, _NEXT_METADATA = "next.weights.h5", "next_metadata.json"
_STATE = "tfdist_state"


class Backup(NamedTuple):
    """A backup that has been found.

    Attributes:
        weights: The path of its weights on this host.
        metadata: Keras's `epoch` and `batch`, and if this library wrote it, `seed_states`.
        state: What resumes at the step. It is empty unless a `fit` under a strategy wrote it.
    """

    weights: str
    metadata: dict[str, Any]
    state: dict[str, Any]


def write(callback: Callback, metadata: dict[str, Any], state: dict[str, Any]) -> None:
    """Has one of the workers that name the folder write a backup."""
    workers = workers_of(callback.model)
    assert workers is not None
    with whole_variables(callback.model):
        atomic_writes.write_once(
            workers,
            callback._training_metadata_path,
            lambda: _write_if_newer(callback, metadata, state, workers.timeout),
        )


def write_alone(callback: Callback, metadata: dict[str, Any], state: dict[str, Any]) -> None:
    """Writes a backup without the other workers, unless one has written as much."""
    workers = workers_of(callback.model)
    assert workers is not None
    with atomic_writes.writing():
        _write_if_newer(callback, metadata, state, workers.timeout)


def _write_if_newer(
    callback: Callback, metadata: dict[str, Any], state: dict[str, Any], seconds: float
) -> None:
    """Keras overwrites the weights and then the epoch, so a kill can leave either broken or old.

    Here both are written under other names. The second file's arrival commits the backup.
    """
    metadata = {**metadata, "seed_states": backup_state.seed_states(callback.model)}
    folder = os.fspath(callback.backup_dir)
    is_local = atomic_writes.is_local(folder)
    tf.io.gfile.makedirs(folder)
    with atomic_writes.locked(folder, seconds) if is_local else contextlib.nullcontext():
        _finish(callback)
        stored = _metadata(callback) or {}
        is_same_run = "run" in stored and stored["run"] == metadata.get("run")
        if is_same_run and _progress(stored) >= _progress(metadata):
            return
        if is_local:
            _write_weights(callback.model, os.path.join(folder, _NEXT_WEIGHTS), state)
            with atomic_writes.staging(os.path.join(folder, _NEXT_METADATA)) as (draft, publish):
                Path(draft).write_text(json.dumps(metadata))
                publish()
            _finish(callback)
        else:
            _upload(callback, metadata, state)


def _write_weights(model: keras.Model, path: str, state: dict[str, Any]) -> None:
    model.save_weights(path)
    if state:
        with h5py.File(path, "r+") as file:
            file[_STATE] = nests.encode(state)


def _upload(callback: Callback, metadata: dict[str, Any], state: dict[str, Any]) -> None:
    for _, path, previous in _files(callback):
        if callback.double_checkpoint and tf.io.gfile.exists(path):
            tf.io.gfile.copy(path, previous, overwrite=True)
    with tempfile.TemporaryDirectory(prefix="tfdist-") as scratch:
        _write_weights(callback.model, draft := os.path.join(scratch, _NEXT_WEIGHTS), state)
        tf.io.gfile.copy(draft, callback._weights_path, overwrite=True)
    with tf.io.gfile.GFile(callback._training_metadata_path, "w") as file:
        file.write(json.dumps(metadata))


def _files(callback: Callback) -> list[tuple[str, str, str]]:
    """The name of each file's draft, its path, and that of its previous version."""
    return [
        (_NEXT_WEIGHTS, callback._weights_path, callback._prev_weights_path),
        (_NEXT_METADATA, callback._training_metadata_path, callback._prev_training_metadata_path),
    ]


def _finish(callback: Callback) -> None:
    """Moves a committed backup into place. It may be repeated, also after a kill."""
    folder = Path(callback.backup_dir)
    if not (folder / _NEXT_METADATA).exists():
        return
    for draft, path, previous in _files(callback):
        with contextlib.suppress(FileNotFoundError):
            if callback.double_checkpoint and (folder / draft).exists() and os.path.exists(path):
                shutil.copyfile(path, previous)
            os.replace(folder / draft, path)


def _metadata(callback: Callback) -> dict[str, Any] | None:
    """Returns None if there is no backup."""
    if not tf.io.gfile.exists(callback._weights_path):
        return None
    if not tf.io.gfile.exists(callback._training_metadata_path):
        return {}
    with tf.io.gfile.GFile(callback._training_metadata_path) as file:
        return json.load(file)


def _progress(metadata: dict[str, Any] | None) -> list[int]:
    if metadata is None:
        return []
    return [metadata.get("epoch", 0), *metadata.get("steps", [metadata.get("batch", 0)])]


def _mend(callback: Callback, seconds: float) -> None:
    """Finishes a committed backup, and as Keras does, replaces a broken one by that before it."""
    folder = os.fspath(callback.backup_dir)
    if not atomic_writes.is_local(folder) or not os.path.isdir(folder):
        return
    with atomic_writes.locked(folder, seconds):
        _finish(callback)
        if not os.path.exists(callback._prev_weights_path):
            return
        try:
            h5py.File(callback._weights_path).close()
        except OSError:
            Path(callback._training_metadata_path).unlink(missing_ok=True)
            for _, path, previous in _files(callback):
                with contextlib.suppress(FileNotFoundError):
                    shutil.copyfile(previous, path)


@contextlib.contextmanager
def newest(workers: Workers, callbacks: list[Callback]) -> Iterator[Backup | None]:
    """Yields the backup that has got furthest, as workers may have folders of their own."""
    for each in callbacks:
        _mend(each, workers.timeout)
    callback = max(callbacks, key=lambda each: _progress(_metadata(each)), default=None)
    own = None if callback is None else _metadata(callback)
    rows = workers.gather_json("BackupAndRestore", own)
    root = max(range(workers.size), key=lambda worker: _progress(rows[worker]))
    if (metadata := rows[root]) is None:
        yield None
        return
    path = "" if callback is None else callback._weights_path
    differ = any(row != metadata for row in rows)
    with contextlib.ExitStack() as stack:
        if differ or not atomic_writes.is_local(path):
            content = b""
            if rows[workers.index] == metadata:
                with tf.io.gfile.GFile(path, "rb") as file:
                    content = file.read()
            data = np.frombuffer(content, np.uint8)
            if differ:
                (data,) = workers.broadcast_arrays("backup", [data], root)
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="tfdist-"))
            data.tofile(path := os.path.join(scratch, _NEXT_WEIGHTS))
        with h5py.File(path) as file:
            state = nests.decode(file[_STATE][()]) if _STATE in file else {}
        yield Backup(path, metadata, state)


def _back_up(original: Wrapper, self: Callback) -> None:
    """For a callback that the user's own loop calls."""
    write(self, {"epoch": self._current_epoch, "batch": self._last_batch_seen}, {})


def _restore(original: Wrapper, self: Callback) -> None:
    """For a callback that the user's own loop calls."""
    _finish(self)
    if self.model.built:
        build_in_scope(self.model.optimizer, self.model.trainable_variables)
    original(self)
    backup_state.set_seed_states(self.model, (_metadata(self) or {}).get("seed_states", []))


def _delete(original: Wrapper, self: Callback, *args: Any, **kwargs: Any) -> None:
    """Has one worker delete a folder that several name."""
    workers = workers_of(self.model)
    assert workers is not None
    with setting(self, delete_checkpoint=False):
        original(self, *args, **kwargs)

    def delete() -> None:
        # The weights go first. Without the epoch, they would be trained all over again.
        for path in (self._prev_weights_path, self._weights_path):
            with contextlib.suppress(tf.errors.NotFoundError):
                tf.io.gfile.remove(path)
        with contextlib.suppress(tf.errors.NotFoundError):
            tf.io.gfile.rmtree(self.backup_dir)

    if self.delete_checkpoint:
        atomic_writes.write_once(workers, os.fspath(self.backup_dir), delete)


OVERRIDES = {"_save_model": _back_up, "_load_model": _restore, "on_train_end": _delete}
