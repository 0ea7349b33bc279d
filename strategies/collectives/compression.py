"""Ways to send gradients in fewer bytes. To add one, write a `Compression` and list it below."""

import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from strategies.transport.base import Transport
from strategies.transport.buffers import as_tensor
from tfdist_values import _tf

# Given one bucket of float32 gradients, returns their sum over the workers, the same on each.
Compression = Callable[[Transport, np.ndarray], np.ndarray]


def _in_half_precision(dtype: tf.DType, transport: Transport, bucket: np.ndarray) -> np.ndarray:
    """Scales by a power of two on which the workers agree, so that the sum cannot overflow."""
    peak = np.maximum(bucket.max(), -bucket.min())
    bound = float(
        transport.gather(np.array([peak], np.float64).view(np.uint8)).view(np.float64).sum()
    )
    if not math.isfinite(bound):
        return transport.sum(bucket)  # Loss scaling has to see the overflow.
    scale = 2.0 ** min(15 - math.frexp(bound)[1], 120)
    # TensorFlow's casts are vectorised, and NumPy's are not.
    with _tf.context.eager_mode(), tf.device("CPU:0"):
        total = transport.sum(tf.cast(as_tensor(bucket) * scale, dtype)._numpy())
        return (tf.cast(as_tensor(total), tf.float32) * (1 / scale))._numpy()


COMPRESSIONS: dict[str, Compression] = {
    "fp16": functools.partial(_in_half_precision, tf.float16),
    "bf16": functools.partial(_in_half_precision, tf.bfloat16),
}


def find_compression(name: str | None) -> Compression | None:
    if name is not None and name not in COMPRESSIONS:
        raise ValueError(f"compression must be None or one of {list(COMPRESSIONS)}, not {name!r}.")
    return None if name is None else COMPRESSIONS[name]
