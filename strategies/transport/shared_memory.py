"""Sums through memory that the workers of one host share, and open in /proc.

It has no name in any file system, so nothing is left behind when the processes end.
"""

import contextlib
import mmap
import os
import secrets
from collections.abc import Callable, Sequence

import numpy as np

from strategies.transport import buffers

_BOARD_BYTES = 4 << 20


class SharedSums:
    """Each worker writes only its own board, which has a cell for every worker.

    It leaves in each other worker's cell the part that that one is to add up, and in its own cell
    the sum of its own part. All meet after each of the two steps, which is enough to keep a cell
    from being written while it is read.
    """

    def __init__(self, boards: Sequence[np.ndarray], index: int) -> None:
        cell_bytes = _BOARD_BYTES // (len(boards) * buffers.ALIGNMENT) * buffers.ALIGNMENT
        self._boards = [b[: len(boards) * cell_bytes].reshape(len(boards), -1) for b in boards]
        self._index = index

    def sum(self, array: np.ndarray, meet: Callable[[], object]) -> np.ndarray:
        """`meet` returns once every worker has called it."""
        result = buffers.take(array.size, array.dtype)
        boards = [board.view(array.dtype) for board in self._boards]
        me, workers = self._index, range(len(boards))
        others = [worker for worker in workers if worker != me]
        for start in range(0, array.size, boards[me].size):
            length = min(boards[me].size, array.size - start)
            ends = [start + length * worker // len(boards) for worker in range(len(boards) + 1)]
            parts = [array[ends[worker] : ends[worker + 1]] for worker in workers]
            for worker in others:
                boards[me][worker, : parts[worker].size] = parts[worker]
            meet()
            total, size = parts[me], parts[me].size
            for worker in others:
                total = buffers.add(total, boards[worker][me, :size], out=boards[me][me, :size])
            meet()
            for worker, part in enumerate(parts):
                result[ends[worker] : ends[worker + 1]] = boards[worker][worker, : part.size]
        return result


def connect(index: int, gather: Callable[[np.ndarray], np.ndarray]) -> SharedSums | None:
    """Called by every worker. Returns None to all unless each can open all the others' boards."""
    token, memory, boards = secrets.randbits(62), -1, []
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, AttributeError):  # Only Linux has it.
            memory = os.memfd_create(f"tfdist-{token}")
            stack.callback(os.close, memory)
            os.ftruncate(memory, _BOARD_BYTES)
        offer = np.array([os.getpid(), memory, token], np.int64)
        offers = gather(offer.view(np.uint8)).view(np.int64).tolist()
        with contextlib.suppress(OSError, ValueError):  # As between containers, or users.
            for worker, (pid, their_memory, their_token) in enumerate(offers):
                boards.append(_map(f"/proc/{pid}/fd/{their_memory}", their_token, worker == index))
        agreed = gather(np.array([len(boards) == len(offers)], np.uint8)).all()
    return SharedSums(boards, index) if agreed else None


def _map(path: str, token: int, writable: bool) -> np.ndarray:
    """The token shows that the path leads to the worker, and not to another process with its id."""
    if not os.readlink(path).startswith(f"/memfd:tfdist-{token} "):
        raise FileNotFoundError(path)
    with open(path, "r+b" if writable else "rb", buffering=0) as file:
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        return np.frombuffer(mmap.mmap(file.fileno(), _BOARD_BYTES, access=access), np.uint8)
