"""Aligned host memory that TensorFlow adopts without a copy, reused once it is free."""

import sys
import threading

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfdist_values import _tf

ALIGNMENT = 64  # TensorFlow copies an array that starts anywhere else.

_POOLED_FROM_BYTES = 1 << 16
_MAX_IDLE_TAKES = 256

_lock = threading.Lock()
_blocks: dict[int, list[list]] = {}  # Size -> [block, the take that last used it].
_takes = 0


def take(count: int, dtype: npt.DTypeLike) -> np.ndarray:
    """Returns an uninitialised flat array. Fresh pages cost as much as the exchange itself."""
    size = count * np.dtype(dtype).itemsize
    block = _pooled(size + ALIGNMENT) if size >= _POOLED_FROM_BYTES else _fresh(size + ALIGNMENT)
    start = -block.__array_interface__["data"][0] % ALIGNMENT
    return block[start : start + size].view(dtype)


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


def release() -> None:
    """Gives back the free blocks, after work whose sizes will not come again."""
    with _lock:
        for entries in _blocks.values():
            entries[:] = [entry for entry in entries if _references(entry) != _UNUSED]


def _fresh(size: int) -> np.ndarray:
    return np.empty(size, np.uint8)


def _references(entry: list) -> int:
    return sys.getrefcount(entry[0])


# Every view of a block, and so every tensor made from one, holds a reference to it.
_UNUSED = _references([_fresh(1)])


def _pooled(size: int) -> np.ndarray:
    global _takes
    with _lock:
        _takes += 1
        entries = _blocks.setdefault(size, [])
        entry = next((e for e in entries if _references(e) == _UNUSED), None)
        if entry is None:
            _forget_idle()
            entry = [_fresh(size), _takes]
            _blocks.setdefault(size, []).append(entry)
        entry[1] = _takes
        return entry[0]


def _forget_idle() -> None:
    """Keeps the pool from growing when sizes keep changing."""
    free_bytes = 0
    largest = max(_blocks)
    recent_first = sorted(
        ((size, entry) for size, entries in _blocks.items() for entry in entries),
        key=lambda item: -item[1][1],
    )
    _blocks.clear()
    for size, entry in recent_first:
        free_bytes += size if _references(entry) == _UNUSED else 0
        if _takes - entry[1] < _MAX_IDLE_TAKES and free_bytes <= max(4 * largest, 1 << 28):
            _blocks.setdefault(size, []).append(entry)
