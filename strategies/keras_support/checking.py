"""What `tfdist check` changes in Keras, in the processes that it starts and in no others.

It shows an observer each update. In a plain `strategy.run`, where each replica draws numbers of its
own, it also gives every row the same ones from Keras, on one device as on several.
"""

import inspect
import threading
from collections.abc import Sequence
from typing import Any, Protocol

import tensorflow as tf

from strategies.partitioning.random.stateful import current_draws
from strategies.replicas.context import current_replica
from strategies.runtime.patching import Patch, Wrapper

_DRAWS = ("normal", "randint", "truncated_normal", "uniform")
_OTHER_DRAWS = ("beta", "binomial", "categorical", "gamma", "shuffle")


class Observer(Protocol):
    """Is told what Keras does.

    Attributes:
        scratch: A folder for backups, so that no run resumes from another's.
    """

    scratch: str

    def note_update(self, variables: Sequence[Any], gradients: Sequence[Any], rate: Any) -> None:
        """An optimizer is about to clip and apply these sums. This may be while tracing."""

    def note_logs(self, logs: dict[str, Any]) -> None:
        """A step of `fit` has ended."""

    def note_half_precision(self) -> None:
        """A layer computes in 16 bits."""

    def note_draw(self) -> None:
        """Random numbers are drawn that depend on how the batch is split."""

    def note_batch_norm(self) -> None:
        """A batch normalisation was made that does not synchronise by itself."""


def install(observer: Observer) -> None:
    """Sets the patches in Keras 3."""
    import keras
    from keras.src.backend.tensorflow import random
    from keras.src.optimizers.base_optimizer import BaseOptimizer

    from strategies.keras_support.optimizers import update

    applying = threading.local()

    def apply(original: Wrapper, self: Any, grads: Any, trainable_variables: Any) -> None:
        applying.variables = trainable_variables
        original(self, grads, trainable_variables)

    def clip(original: Wrapper, self: Any, grads: Any) -> Any:
        observer.note_update(applying.variables, grads, self.learning_rate)
        return original(self, grads)

    def draw_unchanged(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        observer.note_draw()
        return original(*args, **kwargs)

    def plan_whole_sums(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs | {"needs_whole_sums": True})

    install_common(observer, keras)
    Patch(update, "make_plan", plan_whole_sums).apply()
    Patch(BaseOptimizer, "_backend_apply_gradients", apply).apply()
    Patch(BaseOptimizer, "_clip_gradients", clip).apply()
    Patch(random, "dropout", _drop_out).apply()
    for name in _DRAWS:
        Patch(random, name, _draw).apply()
    for name in _OTHER_DRAWS:
        Patch(random, name, draw_unchanged).apply()


def install_common(observer: Observer, keras: Any) -> None:
    """Sets the patches that are alike in Keras 2 and 3."""

    def end_step(original: Wrapper, self: Any, batch: int, logs: Any = None) -> None:
        original(self, batch, logs)
        observer.note_logs(logs or {})

    def create_backup(original: Wrapper, self: Any, backup_dir: Any, *a: Any, **k: Any) -> None:
        original(self, observer.scratch, *a, **k)

    def add_weight(original: Wrapper, self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.compute_dtype in ("float16", "bfloat16"):
            observer.note_half_precision()
        if isinstance(self, keras.layers.BatchNormalization) and not self.synchronized:
            observer.note_batch_norm()
        return original(self, *args, **kwargs)

    Patch(keras.callbacks.CallbackList, "on_train_batch_end", end_step).apply()
    Patch(keras.callbacks.BackupAndRestore, "__init__", create_backup).apply()
    Patch(keras.layers.Layer, "add_weight", add_weight).apply()


def draws_by_replica() -> bool:
    """Returns whether the running code's random numbers depend on how the batch is split."""
    replica = current_replica()
    return replica is not None and not replica.is_setting_up() and current_draws() is None


def one_row(inputs: tf.Tensor, noise_shape: Any) -> Any:
    """Returns the shape of a dropout mask that all rows share."""
    if noise_shape is None:
        noise_shape = tf.unstack(tf.shape(inputs))
    elif tf.is_tensor(noise_shape):
        noise_shape = tf.unstack(noise_shape)
    return [1, *noise_shape[1:]] if 0 < len(noise_shape) == inputs.shape.rank else noise_shape


def _drop_out(
    original: Wrapper, inputs: Any, rate: Any, noise_shape: Any = None, seed: Any = None
) -> Any:
    if not draws_by_replica():
        return original(inputs, rate, noise_shape, seed)
    return original(inputs, rate, one_row(tf.convert_to_tensor(inputs), noise_shape), 0)


def _draw(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    # An initializer has a number for a seed, and gives the same values everywhere already.
    if not draws_by_replica() or isinstance(call.arguments.get("seed"), int):
        return original(*args, **kwargs)
    shape = tf.cast(call.arguments["shape"], tf.int32)
    call.arguments.update(shape=tf.concat([tf.ones_like(shape[:1]), shape[1:]], 0), seed=0)
    return tf.broadcast_to(original(*call.args, **call.kwargs), shape)
