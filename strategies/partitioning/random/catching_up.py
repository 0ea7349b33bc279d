"""Lets `tf.random.categorical` and `tf.random.poisson` go on from a backup.

No stateless operation draws what these two do, and their kernels keep their counters to
themselves. So a kernel that is behind the step's count first draws the missing numbers, and drops
them. The time for that grows with the numbers that were drawn before the backup.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from strategies.runtime import graphs

_MOST_AT_ONCE = 1 << 18  # This bounds the memory of the dropped numbers.
_SAMPLES_IN_A_UNIT = 4


class Kernel(NamedTuple):
    """How an operation's kernel moves its counter, in units that are its own.

    Attributes:
        inputs: The names of the operation's two inputs.
        units: Returns how far the counter moves for such inputs.
        cheapest: Returns inputs that move it by a number of units, given the real ones.
    """

    inputs: tuple[str, str]
    units: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    cheapest: Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]


KERNELS = {
    "multinomial": Kernel(
        ("logits", "num_samples"),
        lambda logits, samples: (
            tf.shape(logits, tf.int64)[0] * -(-tf.cast(samples, tf.int64) // _SAMPLES_IN_A_UNIT)
        ),
        lambda units, logits, samples: (
            tf.zeros([1, 1], logits.dtype),
            tf.cast(units * _SAMPLES_IN_A_UNIT, samples.dtype),
        ),
    ),
    "random_poisson_v2": Kernel(
        ("shape", "rate"),
        lambda shape, rate: tf.reduce_prod(tf.cast(shape, tf.int64)) * tf.size(rate, tf.int64),
        lambda units, shape, rate: (tf.cast([units], shape.dtype), tf.zeros([], rate.dtype)),
    ),
}


def units_behind(drawn: tf.Tensor, units: tf.Tensor, device: str) -> tf.Tensor:
    """Returns how far an operation's kernel is behind the step's count, which is `drawn`.

    It keeps the kernel's own count in a new variable, and sets that to `drawn + units`.
    """
    handle = graphs.plain_variable(np.int64(0), device, "kernel_count").handle
    reached = tf.ensure_shape(tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int64), [])
    tf.raw_ops.AssignVariableOp(resource=handle, value=drawn + units)
    return tf.maximum(drawn - reached, 0)


def draw(
    kernel: Kernel, operation: Callable[..., tf.Tensor], inputs: list[tf.Tensor], behind: tf.Tensor
) -> tf.Tensor:
    """Returns `operation(*inputs)`, once its kernel has caught up.

    Each node of a graph has a kernel of its own, so one node in a loop makes all the draws.
    """
    inputs = list(map(tf.stop_gradient, inputs))
    like = operation(*inputs)  # Only its type and shape are used.

    def step(behind: tf.Tensor, _: Any) -> tuple[tf.Tensor, tf.Tensor]:
        units = tf.minimum(behind, _MOST_AT_ONCE)
        chosen = tf.cond(units > 0, lambda: kernel.cheapest(units, *inputs), lambda: tuple(inputs))
        return behind - tf.maximum(units, 1), operation(*chosen)

    _, result = tf.while_loop(
        lambda behind, _: behind >= 0,
        step,
        (behind, tf.zeros([], like.dtype)),
        shape_invariants=(tf.TensorShape([]), tf.TensorShape(None)),
        parallel_iterations=1,
    )
    return tf.ensure_shape(result, like.shape)
