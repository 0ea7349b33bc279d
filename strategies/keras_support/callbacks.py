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

from strategies import files
from strategies.cross_device.workers import Workers
from strategies.keras_support.optimizers import build_in_scope
from strategies.keras_support.ours import extended_of
from strategies.keras_support.saving import read_accumulators, whole_accumulators

_LOG_PATHS = {keras.callbacks.CSVLogger: "filename", keras.callbacks.TensorBoard: "log_dir"}
_NEXT_WEIGHTS, _NEXT_METADATA = "next.weights.h5", "next_metadata.json"


def with_one_writer(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Of the workers that name one log, the first writes it, and the rest write to scratch."""
    extended = extended_of(self)
    if extended is None or not extended._in_multi_worker_mode():
        return original(self, *args, **kwargs)
    if kwargs.get("_use_cached_eval_dataset"):  # The validation inside a `fit`.
        return original(self, *args, **kwargs)
    workers = extended._collectives.workers
    call = inspect.signature(original).bind(self, *args, **kwargs)
    given = call.arguments.get("callbacks")
    callbacks = keras.tree.flatten(getattr(given, "callbacks", given) or [])
    logs = [
        (c, name) for c in callbacks for kind, name in _LOG_PATHS.items() if isinstance(c, kind)
    ]
    paths = [os.path.abspath(getattr(callback, name)) for callback, name in logs]
    restores = any(isinstance(callback, keras.callbacks.BackupAndRestore) for callback in callbacks)
    mine = json.dumps([paths, restores]).encode()
    plans = [json.loads(row) for row in workers.gather_bytes(f"Model.{original.__name__}", mine)]
    taken = {path for theirs, _ in plans[: workers.index] for path in theirs}
    with contextlib.ExitStack() as stack:
        if any(theirs for _, theirs in plans):
            first, last = _EndTogether(workers), _ResumeTogether(workers, self)
            if isinstance(given, keras.callbacks.CallbackList):
                stack.callback(setattr, given, "callbacks", given.callbacks)
                given.callbacks = [first, *given.callbacks, last]
            else:
                call.arguments["callbacks"] = [first, *callbacks, last]
        for (callback, name), path in zip(logs, paths, strict=True):
            if path in taken:
                stack.enter_context(_redirected(callback, name))
        result = original(*call.args, **call.kwargs)
    read_accumulators(extended, self)
    if any(theirs or backs_up for theirs, backs_up in plans):
        workers.barrier(f"the end of Model.{original.__name__}")
    return result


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

    def __init__(self, workers: Workers, model: Any) -> None:
        super().__init__()
        self._workers = workers
        self.set_model(model)

    def on_train_begin(self, logs: Any = None) -> None:
        model, mine = self.model, str(self.model._initial_epoch or 0).encode()
        epochs = [int(row) for row in self._workers.gather_bytes("BackupAndRestore", mine)]
        if len(set(epochs)) == 1:
            return
        newest = epochs.index(max(epochs))
        build_in_scope(model.optimizer, model.trainable_variables)
        for variable in (*model.weights, *_seed_states(model), *model.optimizer.variables):
            value = [np.asarray(variable.numpy())]
            variable.assign(self._workers.broadcast_arrays("backup", value, newest)[0])
        model._initial_epoch = max(epochs)


def back_up(original: Callable[..., Any], self: Any) -> None:
    """Keras overwrites the weights and then the epoch, so a kill can leave either broken or old.

    Here both are written under other names. The second file's arrival commits the backup.
    """
    extended = extended_of(self.model)
    if extended is None:
        return original(self)

    def write() -> None:
        if not files.is_local(os.fspath(self.backup_dir)):
            return original(self)
        folder = Path(self.backup_dir)
        folder.mkdir(parents=True, exist_ok=True)
        self.model.save_weights(folder / _NEXT_WEIGHTS)
        metadata = {
            "epoch": self._current_epoch,
            "batch": self._last_batch_seen,
            "seed_states": [state.numpy().tolist() for state in _seed_states(self.model)],
        }
        with files.staging(str(folder / _NEXT_METADATA)) as (draft, publish):
            Path(draft).write_text(json.dumps(metadata))
            publish()
        return _finish_backup(self)

    with whole_accumulators(extended, self.model):
        return files.write_once(extended._collectives.workers, self._training_metadata_path, write)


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

    return files.write_once(extended._collectives.workers, os.fspath(self.backup_dir), delete)


def _seed_states(model: Any) -> list[Any]:
    """Keras's files leave them out, so dropout would start again from its first mask."""
    return [v for v in model.variables if v.name == "seed_generator_state"]
