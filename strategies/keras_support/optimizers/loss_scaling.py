"""Lets an optimizer that needs no strategy have all ranks skip a step that overflows on one."""

import functools

import keras
import tensorflow as tf

from strategies.runtime.patching import Patch, Wrapper


@functools.cache
def install() -> None:
    """Patches the class, as an optimizer is not told of the one that wraps it."""
    Patch(keras.optimizers.LossScaleOptimizer, "check_finite", _check_finite).apply()


def _check_finite(original: Wrapper, self: keras.Optimizer, grads: list[tf.Tensor]) -> tf.Tensor:
    finite = original(self, grads)
    agree = getattr(self.inner_optimizer, "_finite_everywhere", None)
    return finite if agree is None else agree(finite)
