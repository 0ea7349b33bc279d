"""Collectives through memory that the workers of one host share, and open in /proc.

It has no name in any file system, so nothing is left behind when the processes end.
"""

import contextlib
import mmap
import os
import secrets
from collections.abc import Callable, Sequence

import numpy as np

from strategies.transport import buffers
from strategies.transport.base import Gather, gather_numbers, who_failed

_BLOCK_BYTES = 4 << 20


class SharedMemory:
    """Exchanges arrays in blocks of memory: one for each worker, with a cell for every worker.

    A worker writes only its own block. It leaves in each other worker's cell the part that that
    one is to add up, and in its own cell the sum of its own part. A barrier after each of the two
    steps keeps a cell from being written while it is read.
    """

    def __init__(self, blocks: Sequence[np.ndarray], index: int) -> None:
        cell_bytes = _BLOCK_BYTES // (len(blocks) * buffers.ALIGNMENT) * buffers.ALIGNMENT
        self._blocks = [b[: len(blocks) * cell_bytes].reshape(len(blocks), -1) for b in blocks]
        self._index = index

    def sum(self, array: np.ndarray, barrier: Callable[[], object]) -> np.ndarray:
        """Returns the sum. `barrier` returns once every worker has called it."""
        result = buffers.take(array.size, array.dtype)
        blocks = [block.view(array.dtype) for block in self._blocks]
        me, workers = self._index, range(len(blocks))
        others = [worker for worker in workers if worker != me]
        for start in range(0, array.size, blocks[me].size):
            length = min(blocks[me].size, array.size - start)
            ends = [start + length * worker // len(blocks) for worker in range(len(blocks) + 1)]
            parts = [array[ends[worker] : ends[worker + 1]] for worker in workers]
            for worker in others:
                blocks[me][worker, : parts[worker].size] = parts[worker]
            barrier()
            total, size = parts[me], parts[me].size
            for worker in others:
                total = buffers.add(total, blocks[worker][me, :size], out=blocks[me][me, :size])
            barrier()
            for worker, part in enumerate(parts):
                result[ends[worker] : ends[worker + 1]] = blocks[worker][worker, : part.size]
        return result

    def reduce_scatter(self, array: np.ndarray, barrier: Callable[[], object]) -> np.ndarray:
        blocks, me = [block.view(array.dtype) for block in self._blocks], self._index
        parts, step = array.reshape(len(blocks), -1), blocks[me].shape[1]
        result = buffers.take(parts.shape[1], array.dtype)
        others = [worker for worker in range(len(blocks)) if worker != me]
        for start in range(0, result.size, step):
            own, total = result[start : start + step], parts[me, start : start + step]
            for worker in others:
                blocks[me][worker, : own.size] = parts[worker, start : start + step]
            barrier()
            for worker in others:
                total = buffers.add(total, blocks[worker][me, : own.size], out=own)
            barrier()
        return result

    def gather(self, data: np.ndarray, barrier: Callable[[], object]) -> np.ndarray:
        cells = [block[worker] for worker, block in enumerate(self._blocks)]
        rows = buffers.take(len(cells) * data.size, np.uint8).reshape(len(cells), -1)
        for start in range(0, data.size, cells[0].size):
            part = data[start : start + cells[0].size]
            barrier()  # The others may still be reading the last part, or the last sum.
            cells[self._index][: part.size] = part
            barrier()
            for row, cell in zip(rows, cells, strict=True):
                row[start : start + part.size] = cell[: part.size]
        return rows


def connect(index: int, gather: Gather) -> SharedMemory | None:
    """Called by every worker. Returns None to all unless each can open all the others' blocks."""
    token, memory, blocks = secrets.randbits(62), -1, []
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, AttributeError):  # Only Linux has it.
            memory = os.memfd_create(f"tfdist-{token}")
            stack.callback(os.close, memory)
            os.ftruncate(memory, _BLOCK_BYTES)
        offers = gather_numbers(gather, os.getpid(), memory, token)
        with contextlib.suppress(OSError, ValueError):  # As between containers, or users.
            for worker, (pid, their_memory, their_token) in enumerate(offers):
                blocks.append(_map(f"/proc/{pid}/fd/{their_memory}", their_token, worker == index))
        return (
            None if who_failed(gather, len(blocks) == len(offers)) else SharedMemory(blocks, index)
        )


def _map(path: str, token: int, writable: bool) -> np.ndarray:
    """Maps a block, if the token shows that it is a worker's and not another process's."""
    if not os.readlink(path).startswith(f"/memfd:tfdist-{token} "):
        raise FileNotFoundError(path)
    with open(path, "r+b" if writable else "rb", buffering=0) as file:
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        return np.frombuffer(mmap.mmap(file.fileno(), _BLOCK_BYTES, access=access), np.uint8)
