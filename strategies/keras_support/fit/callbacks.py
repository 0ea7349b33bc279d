"""Lets all workers give their callbacks the same paths."""

import contextlib
import inspect
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import keras

from strategies.checkpoint import atomic_writes
from strategies.collectives.host import Workers
from strategies.keras_support.resume import backup
from strategies.keras_support.resume.fit import backed_up
from strategies.keras_support.scope import workers_of
from strategies.runtime import traces
from strategies.runtime.patching import Wrapper, override, remove_override, setting

_LOG_PATHS = {keras.callbacks.CSVLogger: "filename", keras.callbacks.TensorBoard: "log_dir"}


def given(call: inspect.BoundArguments) -> list[Any]:
    """The callbacks of a call of `fit` or `evaluate`."""
    callbacks = call.arguments.get("callbacks")
    return keras.tree.flatten(getattr(callbacks, "callbacks", callbacks) or [])


@contextlib.contextmanager
def shared(
    workers: Workers, call: inspect.BoundArguments, last: list[Any], is_fit: bool = False
) -> Iterator[None]:
    """Changes a call's callbacks so that all workers may name the same files, and adds `last`.

    Of the workers that name one log, the first writes it, and the rest write to scratch.
    """
    callbacks = given(call)
    logs = [
        (c, name) for c in callbacks for kind, name in _LOG_PATHS.items() if isinstance(c, kind)
    ]
    paths = [os.path.abspath(getattr(callback, name)) for callback, name in logs]
    mine = [paths, any(isinstance(c, backup.Callback) for c in callbacks)]
    plans = workers.gather_json("the comparison of callbacks", mine)
    resumes = is_fit and any(backs_up for _, backs_up in plans)
    taken = {path for theirs, _ in plans[: workers.index] for path in theirs}
    with contextlib.ExitStack() as stack:
        if resumes:
            callbacks = stack.enter_context(backed_up(workers, call, callbacks))
        callbacks = [*callbacks, *last]
        if isinstance(ready := call.arguments.get("callbacks"), keras.callbacks.CallbackList):
            stack.enter_context(setting(ready, callbacks=callbacks))
            if resumes:  # Ours must see each step end.
                stack.enter_context(setting(ready, _async_train=False))
        else:
            call.arguments["callbacks"] = callbacks
        for (callback, name), path in zip(logs, paths, strict=True):
            if path in taken:
                stack.enter_context(_redirected(callback, name, workers.index))
        yield
    if any(theirs or backs_up for theirs, backs_up in plans):
        workers.barrier("the end of the callbacks")


@contextlib.contextmanager
def _redirected(callback: Any, attribute: str, worker: int) -> Iterator[None]:
    """The callback still runs, as a subclass may call collectives."""
    path = getattr(callback, attribute)
    with tempfile.TemporaryDirectory(prefix="tfdist-") as scratch:
        setattr(callback, attribute, os.path.join(scratch, "log"))
        try:
            yield
        finally:
            setattr(callback, attribute, path)
            traces.keep(os.path.join(scratch, "log"), path, worker)


def set_model(original: Wrapper, self: keras.callbacks.Callback, model: keras.Model) -> None:
    """Sets the hooks of a callback that writes a model's files, if the model is ours."""
    original(self, model)
    for kind, wrappers in _OVERRIDES.items():
        for name, wrapper in wrappers.items() if isinstance(self, kind) else ():
            if workers_of(model) is None:
                remove_override(self, name)
            elif name not in vars(self):  # A `fit` that backs up has set its own.
                override(self, name, wrapper)


def _make_folder(
    original: Wrapper,
    self: keras.callbacks.Callback,
    epoch: int,
    batch: Any,
    logs: Any,
    filepath: str,
) -> bool:
    """Keras looks for the folder and then makes it, which fails if another worker was quicker."""
    should_save, folder = original(self, epoch, batch, logs, filepath), os.path.dirname(filepath)
    if should_save and folder and atomic_writes.is_local(folder):
        os.makedirs(folder, exist_ok=True)
    return should_save


_OVERRIDES: dict[type, dict[str, Wrapper]] = {
    keras.callbacks.ModelCheckpoint: {"_should_save_model": _make_folder},
    keras.callbacks.BackupAndRestore: backup.OVERRIDES,
}
