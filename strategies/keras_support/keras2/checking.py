"""What `tfdist check` changes in Keras 2. `keras_support/checking.py` says why."""

from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras.src.backend import RandomGenerator
from tf_keras.src.optimizers.optimizer import _BaseOptimizer

from strategies.keras_support import checking
from strategies.runtime.patching import Patch, Wrapper


def install(observer: checking.Observer) -> None:
    """Sets the patches. Both kinds of optimizer have summed the gradients before these calls."""

    def apply(original: Wrapper, self: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = list(grads_and_vars)
        is_legacy = isinstance(self, tf_keras.optimizers.legacy.Optimizer)
        rate = self._decayed_lr(tf.float32) if is_legacy else _current_rate(self)
        observer.note_update([v for _, v in pairs], [g for g, _ in pairs], rate)
        return original(self, pairs, *args, **kwargs)

    checking.install_common(observer, tf_keras)
    Patch(_BaseOptimizer, "apply_gradients", apply).apply()
    Patch(tf_keras.optimizers.legacy.Optimizer, "_transform_gradients", apply).apply()
    Patch(RandomGenerator, "dropout", _drop_out).apply()


def _current_rate(optimizer: Any) -> Any:
    rate = optimizer._learning_rate
    return rate(optimizer.iterations) if callable(rate) else rate


def _drop_out(original: Wrapper, self: Any, inputs: Any, rate: Any, noise_shape: Any = None) -> Any:
    if not checking.draws_by_replica():
        return original(self, inputs, rate, noise_shape)
    shape = checking.one_row(inputs, noise_shape)
    return tf.nn.experimental.stateless_dropout(inputs, rate, [0, 0], noise_shape=shape)
