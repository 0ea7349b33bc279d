"""Sends gradients in half precision, on the host or between GPUs."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from strategies.transport.base import Transport
from strategies.transport.buffers import as_tensor
from tfdist_values import _tf

_EXPONENT_BITS = 0x7FF << 52


@dataclasses.dataclass(frozen=True)
class HalfPrecision:
    """Sums a bucket of float32 gradients in `dtype`, with the same result on every replica.

    It first scales them by a power of two on which all agree, so that the sum cannot overflow.
    """

    dtype: tf.DType

    def on_host(self, transport: Transport, bucket: np.ndarray) -> np.ndarray:
        peak = np.maximum(bucket.max(), -bucket.min())
        peaks = transport.gather(np.array([peak], np.float64).view(np.uint8)).view(np.float64)
        if not math.isfinite(bound := float(peaks.sum())):
            return transport.sum(bucket)  # Loss scaling has to see the overflow.
        scale = 2.0 ** min(15 - math.frexp(bound)[1], 120)
        # TensorFlow's casts are vectorised, and NumPy's are not.
        with _tf.context.eager_mode(), tf.device("CPU:0"):
            total = transport.sum(tf.cast(as_tensor(bucket) * scale, self.dtype)._numpy())
            return (tf.cast(as_tensor(total), tf.float32) * (1 / scale))._numpy()

    def on_device(
        self, all_reduce: Callable[[tf.Tensor], tf.Tensor], bucket: tf.Tensor
    ) -> tf.Tensor:
        """What is not finite stays so. No value decides a branch, for which the host would wait.

        It always sends float16, as TensorFlow's collectives take no bfloat16 on GPUs.
        """
        bound = all_reduce(tf.cast(tf.reduce_max(tf.abs(bucket), keepdims=True), tf.float64))
        bits = tf.bitwise.bitwise_and(tf.bitcast(bound, tf.int64), _EXPONENT_BITS)
        power = tf.clip_by_value(tf.bitcast(bits, tf.float64), 2.0**-106, 2.0**127)
        scale = tf.cast(2.0**14 / power, tf.float32)
        return tf.cast(all_reduce(tf.cast(bucket * scale, tf.float16)), tf.float32) / scale


COMPRESSIONS = {"fp16": HalfPrecision(tf.float16), "bf16": HalfPrecision(tf.bfloat16)}


def find_compression(name: str | None) -> HalfPrecision | None:
    if name is not None and name not in COMPRESSIONS:
        raise ValueError(f"compression must be None or one of {list(COMPRESSIONS)}, not {name!r}.")
    return None if name is None else COMPRESSIONS[name]
