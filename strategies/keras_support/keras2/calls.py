"""What happens around `fit`, `evaluate` and `predict`."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_keras

from strategies.keras_support.keras2 import agreement, backup
from strategies.keras_support.keras2.scope import is_distributed, is_ours
from strategies.runtime.patching import setting


def fit(original: Callable[..., Any], self: tf_keras.Model, *args: Any, **kwargs: Any) -> Any:
    strategy = self.distribute_strategy
    if not is_ours(strategy):
        return original(self, *args, **kwargs)
    call = inspect.signature(original).bind(self, *args, **kwargs)
    given = call.arguments.get("callbacks")
    callbacks = tf.nest.flatten(getattr(given, "callbacks", given) or [])
    with contextlib.ExitStack() as stack:
        if strategy.num_workers > 1:
            callbacks.append(agreement.Agreement(self, callbacks))
        for callback in callbacks:
            if isinstance(callback, tf_keras.callbacks.BackupAndRestore):
                stack.enter_context(backup.accepting(callback, strategy))
        if isinstance(given, tf_keras.callbacks.CallbackList):
            stack.enter_context(setting(given, callbacks=callbacks))
        else:
            call.arguments["callbacks"] = callbacks
        return original(*call.args, **call.kwargs)


def evaluate_or_predict(
    original: Callable[..., Any], self: tf_keras.Model, *args: Any, **kwargs: Any
) -> Any:
    strategy = self.distribute_strategy
    if is_distributed(strategy) and strategy.num_workers > 1:
        agreement.synchronize(self, training=False)
    return original(self, *args, **kwargs)
