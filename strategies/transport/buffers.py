"""Aligned host memory that TensorFlow adopts without a copy, reused once it is free."""

import itertools
import math
import threading
import weakref
from collections.abc import Callable

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfdist_values import _tf

ALIGNMENT = 64  # TensorFlow copies an array that starts anywhere else.
LARGEST_SMALL_BLOCK = 8 << 20

_POOLED_FROM_BYTES = 1 << 16
_MAX_LENT_BYTES = 32 << 20
_MAX_IDLE_TAKES = 256


class _Lease:
    """Lends a block to an array. Every view of that, and every tensor, keeps the lease alive."""

    def __init__(self, memory: np.ndarray) -> None:
        self._memory, self.__array_interface__ = memory, memory.__array_interface__


class _Block:
    def __init__(self, size: int) -> None:
        self.memory = _aligned(size)
        self.last_take = 0
        self.lease: Callable[[], _Lease | None] = lambda: None


_lock = threading.Lock()
_blocks: dict[int, list[_Block]] = {}  # By size.
_takes = itertools.count()
_largest_block = math.inf


def take(count: int, dtype: npt.DTypeLike) -> np.ndarray:
    """Returns an uninitialised flat array. Fresh pages cost as much as the exchange itself."""
    size = count * np.dtype(dtype).itemsize
    if size < _POOLED_FROM_BYTES:
        return _aligned(size).view(dtype)
    with _lock:
        now = next(_takes)
        block = next((block for block in _blocks.get(size, ()) if not block.lease()), None)
        if block is None:
            if size > _largest_block or _lent_bytes() >= max(_MAX_LENT_BYTES, 4 * size):
                return _from_tensorflow(size).view(dtype)
            _trim(now, free_limit=max(4 * max([size, *_blocks]), 1 << 28))
            block = _Block(size)
            _blocks.setdefault(size, []).append(block)
        lease = _Lease(block.memory)
        block.lease, block.last_take = weakref.ref(lease), now
    return np.asarray(lease).view(dtype)


def as_tensor(array: np.ndarray) -> tf.Tensor:
    """Wraps an array without a copy where TensorFlow can."""
    address, read_only = array.__array_interface__["data"]
    if read_only or address % ALIGNMENT or array.dtype.kind not in "fi" or not array.size:
        return tf.constant(array)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def add(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> np.ndarray:
    if a.itemsize > 2:
        with np.errstate(all="ignore"):
            return np.add(a, b, out=out)
    with _tf.context.eager_mode(), tf.device("CPU:0"):  # NumPy adds 16-bit floats one by one.
        out[:] = tf.add(as_tensor(a), as_tensor(b))._numpy()
    return out


def keep_small() -> None:
    """Stops pooling large arrays, so that they share TensorFlow's memory with other tensors."""
    global _largest_block
    _largest_block = LARGEST_SMALL_BLOCK


def release() -> None:
    """Gives back the free blocks, after work whose sizes will not come again."""
    with _lock:
        _trim(next(_takes), free_limit=0)


def _lent_bytes() -> int:
    return sum(size for size, blocks in _blocks.items() for block in blocks if block.lease())


def _from_tensorflow(size: int) -> np.ndarray:
    """Lets the sums of a large model reuse the memory of the gradients that have left."""
    with _tf.context.eager_mode(), tf.device("CPU:0"):
        return tf.raw_ops.Empty(shape=[size], dtype=tf.uint8)._numpy()


def _aligned(size: int) -> np.ndarray:
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.__array_interface__["data"][0] % ALIGNMENT
    return memory[start : start + size]


def _trim(now: int, free_limit: int) -> None:
    """Drops old blocks, and free ones over the limit, so that changing sizes do not pile up."""
    blocks = sorted(itertools.chain(*_blocks.values()), key=lambda block: -block.last_take)
    _blocks.clear()
    for block in blocks:
        free_limit -= 0 if block.lease() else block.memory.size
        if now - block.last_take < _MAX_IDLE_TAKES and (block.lease() or free_limit >= 0):
            _blocks.setdefault(block.memory.size, []).append(block)


def rounded_up(size: int) -> int:
    """Returns a multiple of 8 that is at most an eighth more, as TensorFlow records every size."""
    step = 1 << max(size.bit_length() - 4, 3)
    return -(-size // step) * step
