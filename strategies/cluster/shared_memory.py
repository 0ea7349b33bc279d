"""Sums through memory that the workers of one host share. gRPC copies each byte many times."""

import contextlib
import mmap
import os
import secrets
from collections.abc import Callable, Sequence

import numpy as np

from strategies.cluster import buffers

_BOARD_BYTES = 8 << 20

Boards = Sequence[np.ndarray]
Gather = Callable[[np.ndarray], np.ndarray]


class SharedSums:
    """Each worker writes only its own board, which has a cell for every worker.

    It leaves in each other worker's cell the part that that one is to add up, and in its own cell
    the sum of its own part. A gather after each of the two steps is all the waiting there is, so
    the transport's checks and timeouts hold here too.
    """

    def __init__(self, boards: Boards, index: int, gather: Gather) -> None:
        cell_bytes = _BOARD_BYTES // (len(boards) * buffers.ALIGNMENT) * buffers.ALIGNMENT
        self._boards = [b[: len(boards) * cell_bytes].reshape(len(boards), -1) for b in boards]
        self._index, self._gather = index, gather
        self._turn = 0

    def sum(self, array: np.ndarray) -> np.ndarray:
        result = buffers.take(array.size, array.dtype)
        boards = [board.view(array.dtype) for board in self._boards]
        sum_piece, room = self._sum_in_parts, boards[0].size
        if len(boards) == 2:
            sum_piece, room = self._swap_and_sum, boards[0][0].size
        for start in range(0, array.size, room):
            sum_piece(boards, array[start : start + room], result[start : start + room])
        return result

    def _swap_and_sum(self, boards: Boards, source: np.ndarray, result: np.ndarray) -> None:
        """Two workers need wait only once. They change cells, as the other may still be reading."""
        self._turn = 1 - self._turn
        cells = [board[self._turn, : source.size] for board in boards]
        cells[self._index][:] = source
        self._meet()
        buffers.add(cells[0], cells[1], out=result)

    def _sum_in_parts(self, boards: Boards, source: np.ndarray, result: np.ndarray) -> None:
        me, parts = self._index, np.array_split(source, len(boards))
        others = [worker for worker in range(len(boards)) if worker != me]
        for worker in others:
            boards[me][worker, : parts[worker].size] = parts[worker]
        self._meet()
        total, size = parts[me], parts[me].size
        for worker in others:
            total = buffers.add(total, boards[worker][me, :size], out=boards[me][me, :size])
        self._meet()
        for worker, part in enumerate(np.array_split(result, len(boards))):
            part[:] = boards[worker][worker, : part.size]

    def _meet(self) -> None:
        self._gather(np.zeros(8, np.uint8))


def connect(index: int, gather: Gather) -> SharedSums | None:
    """Called by every worker. Returns None to all unless each can read the others' memory.

    The memory has no name in any file system, and goes with the last process that holds it.
    """
    token, descriptor, boards = secrets.randbits(62), -1, []
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, AttributeError):  # Only Linux has it.
            descriptor = os.memfd_create(f"tfdist-{token}")
            stack.callback(os.close, descriptor)
            os.ftruncate(descriptor, _BOARD_BYTES)
        places = gather(np.array([os.getpid(), descriptor, token], np.int64).view(np.uint8))
        with contextlib.suppress(OSError, ValueError):  # As between containers, or users.
            boards = [
                _map(f"/proc/{pid}/fd/{fd}", theirs, writable=worker == index)
                for worker, (pid, fd, theirs) in enumerate(places.view(np.int64).tolist())
            ]
        agreed = gather(np.array([bool(boards)], np.uint8)).all()
    return SharedSums(boards, index, gather) if agreed else None


def _map(path: str, token: int, writable: bool) -> np.ndarray:
    if not os.readlink(path).startswith(f"/memfd:tfdist-{token} "):
        raise FileNotFoundError(path)
    with open(path, "r+b" if writable else "rb", buffering=0) as file:
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        return np.frombuffer(mmap.mmap(file.fileno(), _BOARD_BYTES, access=access), np.uint8)
