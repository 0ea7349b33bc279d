"""Adds many short rows to a matrix, which XLA does five times as fast as TensorFlow's CPU kernel.

Both add in the same order. XLA compiles anew for each shape, so lengths are rounded up.
"""

import math

import tensorflow as tf

from strategies.cluster.devices import is_gpu
from strategies.collectives.bucketing import LARGE
from strategies.replicas.context import current_replica

_LEAST_ROWS = 256
_SKIPPED = -1  # XLA leaves out a row that is out of range.

_compiled = tf.function(
    tf.tensor_scatter_nd_add, jit_compile=True, autograph=False, reduce_retracing=True
)


def add(matrix: tf.Tensor, indices: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Returns `tf.tensor_scatter_nd_add(matrix, indices, rows)`, for indices that are in range."""
    replica = current_replica()
    is_small = (rows.shape.num_elements() or math.inf) < LARGE
    if replica is None or is_gpu(replica.device) or is_small or (rows.shape.rank or 0) < 2:
        return tf.tensor_scatter_nd_add(matrix, indices, rows)
    padded = _compiled(_padded(matrix, 0), _padded(indices, _SKIPPED), _padded(rows, 0))
    return tf.ensure_shape(padded[: tf.shape(matrix)[0]], matrix.shape)


def _padded(tensor: tf.Tensor, value: int) -> tf.Tensor:
    """Pads the first axis to a power of two."""
    length = tf.shape(tensor)[0]
    powers = tf.constant([1 << n for n in range(_LEAST_ROWS.bit_length() - 1, 31)])
    missing = tf.reduce_min(tf.where(powers >= length, powers, tf.int32.max)) - length
    paddings = [[0, missing], *[[0, 0]] * (tensor.shape.rank - 1)]
    return tf.pad(tensor, paddings, constant_values=value)
