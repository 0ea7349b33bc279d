"""What happens around `fit`, `evaluate` and `predict`."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
import tf_keras

from strategies.keras_support.keras2 import agreement
from strategies.keras_support.keras2.scope import is_distributed, is_ours
from strategies.runtime.logs import logger


def fit(original: Callable[..., Any], self: tf_keras.Model, *args: Any, **kwargs: Any) -> Any:
    strategy = self.distribute_strategy
    if not is_ours(strategy):
        return original(self, *args, **kwargs)
    if is_distributed(strategy):
        _check_batch_norm(self)
        _explain_meaning()
    call = inspect.signature(original).bind(self, *args, **kwargs)
    given = call.arguments.get("callbacks")
    callbacks = tf.nest.flatten(getattr(given, "callbacks", given) or [])
    with contextlib.ExitStack() as stack:
        for callback in callbacks:
            if isinstance(callback, tf_keras.callbacks.BackupAndRestore):
                stack.enter_context(_accepting(callback, strategy))
        if strategy.num_workers > 1:
            callbacks.append(agreement.Agreement(self, callbacks))
        if isinstance(given, tf_keras.callbacks.CallbackList):
            stack.enter_context(_set(given, callbacks=callbacks))
        else:
            call.arguments["callbacks"] = callbacks
        return original(*call.args, **call.kwargs)


def evaluate_or_predict(
    original: Callable[..., Any], self: tf_keras.Model, *args: Any, **kwargs: Any
) -> Any:
    strategy = self.distribute_strategy
    if is_distributed(strategy):
        _explain_meaning()
        if strategy.num_workers > 1:
            agreement.synchronize(self, training=False)
    return original(self, *args, **kwargs)


def _check_batch_norm(model: tf_keras.Model) -> None:
    for layer in model._flatten_layers() if model.distribute_strategy._sync_batch_norm else ():
        if isinstance(layer, tf_keras.layers.BatchNormalization) and not layer.synchronized:
            raise ValueError(
                f"sync_batch_norm=True does not reach Keras 2's layers, such as {layer.name!r}. "
                "Create each as BatchNormalization(synchronized=True)."
            )


@functools.cache
def _explain_meaning() -> None:
    logger.warning(
        "This is a Keras 2 model. Keras's losses and metrics cover the whole batch, but your own "
        "losses, layers and steps see one replica's rows, as under tf.distribute. With Keras 3 "
        "they too would give the result of one device."
    )


@contextlib.contextmanager
def _accepting(
    backup: tf_keras.callbacks.BackupAndRestore, strategy: tf.distribute.Strategy
) -> Iterator[None]:
    """Adds `strategy` to those that the callback knows, which it lists by class."""
    if backup.save_before_preemption:
        problem = "BackupAndRestore's save_before_preemption needs tf.distribute's own strategy"
        if not backup.save_freq:
            raise ValueError(f"{problem}. Set save_freq to 'epoch' or a number of steps.")
        logger.warning("%s, so backups are made only as save_freq says.", problem)
    with _set(backup, _supported_strategies=type(strategy), save_before_preemption=False):
        yield


@contextlib.contextmanager
def _set(owner: object, **attributes: object) -> Iterator[None]:
    previous = {name: vars(owner)[name] for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(previous)
