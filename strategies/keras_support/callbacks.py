"""Lets all workers give their callbacks the same paths."""

import contextlib
import inspect
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from strategies.checkpoint import atomic_writes
from strategies.collectives.host import Workers
from strategies.keras_support import agreement
from strategies.keras_support.optimizers import build_in_scope
from strategies.keras_support.saving import whole_accumulators
from strategies.keras_support.scope import extended_of

_LOG_PATHS = {keras.callbacks.CSVLogger: "filename", keras.callbacks.TensorBoard: "log_dir"}
_NEXT_WEIGHTS, _NEXT_METADATA = "next.weights.h5", "next_metadata.json"


def given(call: inspect.BoundArguments) -> list[Any]:
    """The callbacks of a call of `fit` or `evaluate`."""
    callbacks = call.arguments.get("callbacks")
    return keras.tree.flatten(getattr(callbacks, "callbacks", callbacks) or [])


@contextlib.contextmanager
def shared(workers: Workers, call: inspect.BoundArguments, last: list[Any]) -> Iterator[None]:
    """Changes a call's callbacks so that all workers may name the same files, and adds `last`.

    Of the workers that name one log, the first writes it, and the rest write to scratch.
    """
    model, callbacks = call.arguments["self"], given(call)
    logs = [
        (c, name) for c in callbacks for kind, name in _LOG_PATHS.items() if isinstance(c, kind)
    ]
    paths = [os.path.abspath(getattr(callback, name)) for callback, name in logs]
    backups = [c for c in callbacks if isinstance(c, keras.callbacks.BackupAndRestore)]
    mine = json.dumps([paths, bool(backups)]).encode()
    plans = [json.loads(row) for row in workers.gather_bytes("the comparison of callbacks", mine)]
    taken = {path for theirs, _ in plans[: workers.index] for path in theirs}
    callbacks += last
    if last and any(backs_up for _, backs_up in plans):
        if model.built:  # A worker with no backup must create the same variables.
            build_in_scope(model.optimizer, model.trainable_variables)
        callbacks = [_EndTogether(workers), *callbacks, _ResumeTogether(workers, model, backups)]
    with contextlib.ExitStack() as stack:
        if isinstance(ready := call.arguments.get("callbacks"), keras.callbacks.CallbackList):
            stack.callback(setattr, ready, "callbacks", ready.callbacks)
            ready.callbacks = callbacks
        else:
            call.arguments["callbacks"] = callbacks
        for (callback, name), path in zip(logs, paths, strict=True):
            if path in taken:
                stack.enter_context(_redirected(callback, name))
        yield
    if any(theirs or backs_up for theirs, backs_up in plans):
        workers.barrier("the end of the callbacks")


@contextlib.contextmanager
def _redirected(callback: Any, attribute: str) -> Iterator[None]:
    """The callback still runs, as a subclass may call collectives."""
    path = getattr(callback, attribute)
    with tempfile.TemporaryDirectory(prefix="tfdist-") as scratch:
        setattr(callback, attribute, os.path.join(scratch, "log"))
        try:
            yield
        finally:
            setattr(callback, attribute, path)


class _EndTogether(keras.callbacks.Callback):
    """A worker that finds the last backup already deleted would write it again."""

    def __init__(self, workers: Workers) -> None:
        super().__init__()
        self._workers = workers

    def on_train_end(self, logs: Any = None) -> None:
        self._workers.barrier("the end of training")


class _ResumeTogether(keras.callbacks.Callback):
    """Workers that do not share a folder may have found different backups, or none."""

    def __init__(self, workers: Workers, model: Any, backups: list[Any]) -> None:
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


def back_up(original: Callable[..., Any], self: Any) -> None:
    """Keras overwrites the weights and then the epoch, so a kill can leave either broken or old.

    Here both are written under other names. The second file's arrival commits the backup.
    """
    extended = extended_of(self.model)
    if extended is None:
        return original(self)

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

    with whole_accumulators(extended, self.model):
        return atomic_writes.write_once(
            extended._communicator.workers, self._training_metadata_path, write
        )


def _finish_backup(callback: Any) -> None:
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


def restore(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    extended = extended_of(self.model)
    if extended is None:
        return original(self, *args, **kwargs)
    _finish_backup(self)
    if self.model.built:
        build_in_scope(self.model.optimizer, self.model.trainable_variables)
    result = original(self, *args, **kwargs)
    with contextlib.suppress(FileNotFoundError):
        saved = json.loads(Path(self._training_metadata_path).read_text()).get("seed_states", [])
        for state, value in zip(_seed_states(self.model), saved, strict=False):
            state.assign(value)
    return result


def delete_backup(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    extended = extended_of(self.model)
    if extended is None or not extended._in_multi_worker_mode():
        return original(self, *args, **kwargs)

    def delete() -> None:
        with contextlib.suppress(FileNotFoundError):
            original(self, *args, **kwargs)

    return atomic_writes.write_once(
        extended._communicator.workers, os.fspath(self.backup_dir), delete
    )


def _seed_states(model: Any) -> list[Any]:
    """Keras's files leave them out, so dropout would start again from its first mask."""
    return [v for v in model.variables if v.name == "seed_generator_state"]
