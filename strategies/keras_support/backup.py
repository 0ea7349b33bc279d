"""Makes `BackupAndRestore` atomic, and has all workers resume from one backup."""

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from strategies.checkpoint import atomic_writes
from strategies.collectives.host import Workers
from strategies.keras_support import agreement
from strategies.keras_support.optimizers import build_in_scope
from strategies.keras_support.saving import whole_variables
from strategies.keras_support.scope import workers_of
from strategies.runtime.patching import Wrapper

_NEXT_WEIGHTS, _NEXT_METADATA = "next.weights.h5", "next_metadata.json"


class EndTogether(keras.callbacks.Callback):
    """A worker that finds the last backup already deleted would write it again."""

    def __init__(self, workers: Workers) -> None:
        super().__init__()
        self._workers = workers

    def on_train_end(self, logs: Any = None) -> None:
        self._workers.barrier("the end of training")


class ResumeTogether(keras.callbacks.Callback):
    """Workers that do not share a folder may have found different backups, or none."""

    def __init__(self, workers: Workers, model: keras.Model, backups: list[Any]) -> None:
        super().__init__()
        self._workers, self._backups = workers, backups
        self.set_model(model)

    def on_train_begin(self, logs: Any = None) -> None:
        workers, model = self._workers, self.model
        rows = workers.gather_bytes("BackupAndRestore", json.dumps(self._progress()).encode())
        if len(set(rows)) == 1:
            return
        progress = [json.loads(row) for row in rows]
        newest = progress.index(max(progress))
        # Its file, since only that still holds the whole of a gradient accumulator.
        content = b""
        if workers.index == newest:
            with tf.io.gfile.GFile(self._backups[0]._weights_path, "rb") as file:
                content = file.read()
        (data,) = workers.broadcast_arrays("backup", [np.frombuffer(content, np.uint8)], newest)
        with tempfile.TemporaryDirectory(prefix="tfdist-") as scratch:
            data.tofile(path := os.path.join(scratch, _NEXT_WEIGHTS))
            model.load_weights(path)
        agreement.synchronize(workers, model, training=True, root=newest)  # The random streams.
        model._initial_epoch = progress[newest][0] or None

    def _progress(self) -> list[int]:
        """The epoch, step and batch of this worker's backup, or nothing if it has none."""
        path = self._backups[0]._training_metadata_path if self._backups else ""
        if not path or not tf.io.gfile.exists(path):
            return []
        with tf.io.gfile.GFile(path) as file:
            metadata = json.load(file)
        optimizer = self.model.optimizer
        steps = 0 if optimizer is None else int(optimizer._iterations.numpy())
        return [metadata["epoch"], steps, metadata["batch"]]


def _back_up(original: Wrapper, self: keras.callbacks.BackupAndRestore) -> None:
    """Keras overwrites the weights and then the epoch, so a kill can leave either broken or old.

    Here both are written under other names. The second file's arrival commits the backup.
    """
    workers = workers_of(self.model)
    assert workers is not None

    def write() -> None:
        if not atomic_writes.is_local(os.fspath(self.backup_dir)):
            return original(self)
        folder = Path(self.backup_dir)
        folder.mkdir(parents=True, exist_ok=True)
        self.model.save_weights(folder / _NEXT_WEIGHTS)
        metadata = {
            "epoch": self._current_epoch,
            "batch": self._last_batch_seen,
            "seed_states": [state.numpy().tolist() for state in _seed_states(self.model)],
        }
        with atomic_writes.staging(str(folder / _NEXT_METADATA)) as (draft, publish):
            Path(draft).write_text(json.dumps(metadata))
            publish()
        return _finish_backup(self)

    with whole_variables(self.model):
        return atomic_writes.write_once(workers, self._training_metadata_path, write)


def _finish_backup(callback: keras.callbacks.BackupAndRestore) -> None:
    """Moves a committed backup into place. It may be repeated, also after a kill."""
    folder = Path(callback.backup_dir)
    if not (folder / _NEXT_METADATA).exists():
        return
    for draft, path, previous in (
        (_NEXT_WEIGHTS, callback._weights_path, callback._prev_weights_path),
        (_NEXT_METADATA, callback._training_metadata_path, callback._prev_training_metadata_path),
    ):
        with contextlib.suppress(FileNotFoundError):
            if callback.double_checkpoint and (folder / draft).exists() and os.path.exists(path):
                shutil.copyfile(path, previous)
            os.replace(folder / draft, path)


def _restore(original: Wrapper, self: keras.callbacks.BackupAndRestore) -> None:
    """Loads the last backup that was committed, with its random streams."""
    _finish_backup(self)
    if self.model.built:
        build_in_scope(self.model.optimizer, self.model.trainable_variables)
    original(self)
    with contextlib.suppress(FileNotFoundError):
        saved = json.loads(Path(self._training_metadata_path).read_text()).get("seed_states", [])
        for state, value in zip(_seed_states(self.model), saved, strict=False):
            state.assign(value)


def _delete(
    original: Wrapper, self: keras.callbacks.BackupAndRestore, *args: Any, **kwargs: Any
) -> None:
    """Has one worker delete a folder that several name."""
    workers, wanted = workers_of(self.model), self.delete_checkpoint
    assert workers is not None
    self.delete_checkpoint = False
    try:
        original(self, *args, **kwargs)
    finally:
        self.delete_checkpoint = wanted

    def delete() -> None:
        with contextlib.suppress(tf.errors.NotFoundError):
            tf.io.gfile.rmtree(self.backup_dir)

    if wanted:
        atomic_writes.write_once(workers, os.fspath(self.backup_dir), delete)


def _seed_states(model: keras.Model) -> list[Any]:
    """Keras's files leave them out, so dropout would start again from its first mask."""
    return [v for v in model.variables if v.name == "seed_generator_state"]


OVERRIDES = {"_save_model": _back_up, "_load_model": _restore, "on_train_end": _delete}
