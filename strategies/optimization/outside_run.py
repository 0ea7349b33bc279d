"""Refuses an optimizer step outside `strategy.run` that would give each worker another model."""

import contextlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from strategies.collectives.communicator import Communicator
from strategies.replicas.sameness import require_same

_PROBLEM = (
    "An optimizer of the strategy is applied outside strategy.run, to gradients that differ "
    "between the workers, so each would train a model of its own. Decorate the step with "
    "@strategy.function in place of @tf.function, and pass it each worker's rows as a distributed "
    "batch or a PerReplica."
)
# Workers that compute the same gradient may round it differently.
_ROUNDING = 1e-4


def same_gradients(
    communicator: Communicator, grads: Sequence[Any]
) -> contextlib.AbstractContextManager[object]:
    """Surrounds an update that may only happen if all workers have the same gradients."""
    values = [getattr(grad, "values", grad) for grad in grads if grad is not None]
    if communicator.workers.size == 1 or not values:
        return contextlib.nullcontext()
    sums = tf.add_n(list(map(_sums, values)))
    sums = [sums] * len(communicator.devices)
    checks = require_same(communicator, "an update outside run", sums, _PROBLEM, _ROUNDING)
    return tf.control_dependencies(checks)


def _sums(value: Any) -> tf.Tensor:
    """Returns the sum of a gradient's magnitudes, and one that depends on signs and places."""
    flat = tf.cast(tf.reshape(value, [-1]), tf.float32)
    places = tf.sin(tf.cast(tf.range(tf.size(flat)), tf.float32) + 1)
    return tf.stack([tf.reduce_sum(abs(flat)), tf.reduce_sum(flat * places)])
