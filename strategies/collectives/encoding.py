"""Arrays as bytes, for gathers and broadcasts. No pickle: a peer's bytes are only ever data."""

import math
from collections.abc import Sequence

import numpy as np

from strategies.transport import buffers
from strategies.transport.base import Transport

_INLINE_BYTES = 248


def encode(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Writes shapes and contents. The reader must know the dtypes."""
    parts = [np.empty(0, np.uint8)]
    for array in arrays:
        header, content = [array.ndim, *array.shape], array.ravel()
        if array.dtype.hasobject:
            header += map(len, content)
            content = np.frombuffer(b"".join(content), np.uint8)
        parts += [np.array(header, np.int64).view(np.uint8), content.view(np.uint8)]
    return np.concatenate(parts)


def decode(data: np.ndarray, dtypes: Sequence[np.dtype]) -> list[np.ndarray]:
    position = 0

    def read(count: int, dtype: np.dtype) -> np.ndarray:
        nonlocal position
        start, position = position, position + count * dtype.itemsize
        return data[start:position].view(dtype)

    int64, arrays = np.dtype(np.int64), []
    for dtype in dtypes:
        shape = read(int(read(1, int64)[0]), int64).tolist()
        if dtype.hasobject:
            lengths = read(math.prod(shape), int64).tolist()
            flat = np.empty(len(lengths), object)
            flat[:] = [read(length, data.dtype).tobytes() for length in lengths]
        else:
            flat = read(math.prod(shape), dtype)
        arrays.append(flat.reshape(shape))
    return arrays


def gather_bytes(transport: Transport, data: np.ndarray) -> list[np.ndarray]:
    """Gathers data of unequal lengths. Short data travels with its length, in one round."""
    heads = transport.gather(_head(data))
    sizes = [_size(head) for head in heads]
    if max(sizes) <= _INLINE_BYTES:
        return [head[8 : 8 + size] for head, size in zip(heads, sizes, strict=True)]
    rows = transport.gather(_padded(data, max(sizes)))
    return [row[:size] for row, size in zip(rows, sizes, strict=True)]


def gather_arrays(transport: Transport, arrays: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
    dtypes = [array.dtype for array in arrays]
    return [decode(row, dtypes) for row in gather_bytes(transport, encode(arrays))]


def all_to_all_arrays(
    transport: Transport, parts: Sequence[Sequence[np.ndarray]], dtypes: Sequence[np.dtype]
) -> list[list[np.ndarray]]:
    """Sends each worker some arrays of `dtypes`, or none, and returns those from each."""
    outgoing = [encode(() if i == transport.index else part) for i, part in enumerate(parts)]
    received = [decode(row, dtypes) if row.size else [] for row in transport.all_to_all(outgoing)]
    received[transport.index] = list(parts[transport.index])
    return received


def broadcast_bytes(transport: Transport, data: np.ndarray | None, root: int) -> np.ndarray:
    data = np.empty(0, np.uint8) if data is None or transport.index != root else data
    head = transport.broadcast(_head(data), root)
    size = _size(head)
    if size <= _INLINE_BYTES:
        return head[8 : 8 + size]
    return transport.broadcast(_padded(data, size), root)[:size]


def _head(data: np.ndarray) -> np.ndarray:
    head = np.zeros(8 + _INLINE_BYTES, np.uint8)
    head[:8].view(np.int64)[0] = data.size
    head[8 : 8 + data.size] = data[:_INLINE_BYTES]
    return head


def _size(head: np.ndarray) -> int:
    return int(head[:8].view(np.int64)[0])


def _padded(data: np.ndarray, size: int) -> np.ndarray:
    padded = buffers.take(buffers.rounded_up(size), np.uint8)
    padded[: data.size], padded[data.size :] = data, 0
    return padded
