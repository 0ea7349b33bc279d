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
from strategies.keras_support.optimizers.applying import build_in_scope
from strategies.keras_support.resume import backup_state, checks
from strategies.keras_support.saving import whole_variables, write_once
from strategies.keras_support.scope import workers_of
from strategies.runtime.logs import logger
from strategies.runtime.patching import Wrapper, setting

Callback: TypeAlias = keras.callbacks.BackupAndRestore

_NEXT_WEIGHTS, _NEXT_METADATA = "next.weights.h5", "next_metadata.json"
_STATE = "tfdist_state"
_PIECE_BYTES = 16 << 20


class Backup(NamedTuple):
    """A backup that has been found.

    Attributes:
        folder: Where it was found, for messages.
        weights: The path of its weights on this host.
        metadata: Keras's `epoch` and `batch`, and if this library wrote it, `seed_states`.
        state: What resumes at the step. It is empty unless a `fit` under a strategy wrote it.
    """

    folder: str
    weights: str
    metadata: dict[str, Any]
    state: dict[str, Any]


class _DamagedError(Exception):
    """The text says what is wrong with a backup's files."""


def write(callback: Callback, metadata: dict[str, Any], state: dict[str, Any]) -> None:
    """Has one of the workers that name the folder write a backup."""
    workers = workers_of(callback.model)
    assert workers is not None
    with whole_variables(callback.model):
        write_once(
            callback.model,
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
        stored = {}
        with contextlib.suppress(_DamagedError):  # Another worker's backup was resumed instead.
            stored = _metadata(callback._training_metadata_path)
        is_same_run = "run" in stored and stored["run"] == metadata.get("run")
        if is_same_run and _progress(stored) >= _progress(metadata):
            return
        if is_local:
            _write_weights(callback.model, weights := os.path.join(folder, _NEXT_WEIGHTS), state)
            metadata["checksum"] = checks.checksum(weights)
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


def _metadata(path: str) -> dict[str, Any]:
    if not tf.io.gfile.exists(path):
        return {}
    with tf.io.gfile.GFile(path, "rb") as file:
        text = file.read()
    with contextlib.suppress(ValueError):
        if isinstance(metadata := json.loads(text), dict) and "epoch" in metadata:
            return metadata
    raise _DamagedError(f"{os.path.basename(path)} does not say which epoch it is of")


def _progress(metadata: dict[str, Any] | None) -> list[int]:
    if metadata is None:
        return []
    return [metadata.get("epoch", 0), *metadata.get("steps", [metadata.get("batch", 0)])]


def _checked(folder: str, weights: str, metadata_path: str, scratch: str) -> Backup:
    """Returns one copy of a backup, without its state, or raises `_DamagedError`."""
    metadata = _metadata(metadata_path)
    if not tf.io.gfile.exists(weights):
        raise _DamagedError("its weights are missing")
    if not atomic_writes.is_local(weights):
        local = os.path.join(tempfile.mkdtemp(dir=scratch), _NEXT_WEIGHTS)
        tf.io.gfile.copy(weights, local)
        weights = local
    if problem := checks.damage(weights, metadata.get("checksum")):
        raise _DamagedError(problem)
    return Backup(folder, weights, metadata, {})


def _find(callback: Callback, scratch: str, seconds: float) -> Backup | None:
    """Returns a callback's backup. A damaged one is replaced by its second copy, if that is whole.

    Raises:
        _DamagedError: There is a backup, but no copy of it is whole.
    """
    folder = os.fspath(callback.backup_dir)
    has_lock = atomic_writes.is_local(folder) and os.path.isdir(folder)
    with atomic_writes.locked(folder, seconds) if has_lock else contextlib.nullcontext():
        _finish(callback)
        _, latest, previous = zip(*_files(callback), strict=True)
        if not tf.io.gfile.exists(latest[0]) and not tf.io.gfile.exists(previous[0]):
            return None
        try:
            return _checked(folder, latest[0], latest[1], scratch)
        except _DamagedError as error:
            try:
                _checked(folder, previous[0], previous[1], scratch)
            except _DamagedError:
                raise _DamagedError(f"The backup in {folder!r} is damaged: {error}") from None
            logger.warning(
                "The backup in %r is damaged: %s. Its second copy is used.", folder, error
            )
        with contextlib.suppress(tf.errors.NotFoundError):
            tf.io.gfile.remove(latest[1])
        for source, target in zip(previous, latest, strict=True):
            if tf.io.gfile.exists(source):
                tf.io.gfile.copy(source, target, overwrite=True)
        return _checked(folder, latest[0], latest[1], scratch)


@contextlib.contextmanager
def newest(workers: Workers, callbacks: list[Callback]) -> Iterator[Backup | None]:
    """Yields the whole backup that has got furthest, as workers may have folders of their own.

    Raises:
        ValueError: On every worker, if all the backups that they find are damaged.
    """
    with tempfile.TemporaryDirectory(prefix="tfdist-") as scratch:
        found, damages = list[Backup](), []
        for callback in callbacks:
            try:
                found += filter(None, [_find(callback, scratch, workers.timeout)])
            except _DamagedError as error:
                damages.append(str(error))
        own = max(found, key=lambda backup: _progress(backup.metadata), default=None)
        mine = [own.metadata, own.folder, damages] if own else [None, "", damages]
        rows, folders, by_worker = zip(*workers.gather_json("BackupAndRestore", mine), strict=True)
        root = max(range(workers.size), key=lambda worker: _progress(rows[worker]))
        if (metadata := rows[root]) is None:
            if any(by_worker):
                raise ValueError(
                    f"{next(filter(None, by_worker))[0]}. It has been kept. Put a whole copy in "
                    "its place, or delete the folder to train from the start. With "
                    "double_checkpoint=True, BackupAndRestore keeps a second copy."
                )
            yield None
            return
        for damage in damages:
            logger.warning("%s. Worker %d's backup in %r is used.", damage, root, folders[root])
        path = own.weights if own else ""
        if any(row != metadata for row in rows):
            path = _sent_to_all(workers, root, path, os.path.join(scratch, _NEXT_WEIGHTS))
        with h5py.File(path) as file:
            state = nests.decode(file[_STATE][()]) if _STATE in file else {}
        yield Backup(folders[root], path, metadata, state)


def _sent_to_all(workers: Workers, root: int, path: str, copy: str) -> str:
    """Returns where this worker has the root's file. That travels in pieces, as it may be large."""
    is_root = workers.index == root
    with open(path, "rb") if is_root else open(copy, "wb") as file:
        while True:
            data = np.frombuffer(file.read(_PIECE_BYTES) if is_root else b"", np.uint8)
            if not (data := workers.broadcast_arrays("backup", [data], root)[0]).size:
                return path if is_root else copy
            if not is_root:
                file.write(data.data)


def delete(callback: Callback) -> None:
    """Has one worker delete a folder that several name."""
    workers = workers_of(callback.model)
    assert workers is not None
    folder = os.fspath(callback.backup_dir)

    def remove() -> None:
        # The weights go first. Without the epoch, they would be trained all over again.
        for path in (callback._prev_weights_path, callback._weights_path):
            with contextlib.suppress(tf.errors.NotFoundError):
                tf.io.gfile.remove(path)
        # A mount point can only be emptied. Training is over, so that is no reason to fail.
        with contextlib.suppress(tf.errors.OpError):
            tf.io.gfile.rmtree(folder)

    atomic_writes.write_once(workers, folder, remove)


def _back_up(original: Wrapper, self: Callback) -> None:
    """For a callback that the user's own loop calls."""
    write(self, {"epoch": self._current_epoch, "batch": self._last_batch_seen}, {})


def _restore(original: Wrapper, self: Callback) -> None:
    """For a callback that the user's own loop calls."""
    workers = workers_of(self.model)
    assert workers is not None
    if not self.model.built:
        original(self)  # Which says what is wrong.
    with newest(Workers(None, workers.timeout), [self]) as found:
        if found is not None:
            build_in_scope(self.model.optimizer, self.model.trainable_variables)
            checks.require_same_model(self.model, found.weights, found.folder)
            original(self)
            backup_state.set_seed_states(self.model, found.metadata.get("seed_states", []))


def _end(original: Wrapper, self: Callback, *args: Any, **kwargs: Any) -> None:
    with setting(self, delete_checkpoint=False):
        original(self, *args, **kwargs)
    if self.delete_checkpoint:
        delete(self)


OVERRIDES = {"_save_model": _back_up, "_load_model": _restore, "on_train_end": _end}
