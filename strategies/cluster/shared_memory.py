"""Sums through memory that the workers of one host share. gRPC copies each byte many times."""

from collections.abc import Callable, Sequence

import numpy as np

from strategies.cluster import buffers

BOARD_BYTES = 4 << 20


class SharedSums:
    """Each worker writes only its own board, which has a cell for every worker.

    It leaves in each other worker's cell the part that that one is to add up, and in its own cell
    the sum of its own part. All meet after each of the two steps, which is enough to keep a cell
    from being written while it is read.
    """

    def __init__(self, boards: Sequence[np.ndarray], index: int) -> None:
        cell_bytes = BOARD_BYTES // (len(boards) * buffers.ALIGNMENT) * buffers.ALIGNMENT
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
