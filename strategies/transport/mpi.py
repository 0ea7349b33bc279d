"""The MPI transport. Every wait polls, so that the watchdog can end it.

It sends only point-to-point messages. MPI's own collectives move more bytes for large arrays, and
MPICH's crash the process when a peer on another host has died, so that it could not back up.
"""

import os
import time
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from mpi4py import MPI

from strategies.transport import buffers, ring, trees

_RING_FROM_BYTES = 32 << 10  # For each rank.
_MESSAGE_BYTES = 1 << 26  # Open MPI counts bytes in 32 bits.
# Where ranks may not read each other's memory, as in many containers, data moves only while both
# poll. A wait that slept before such a copy was through would take a hundred times as long.
_SLOWEST_COPY = 500e6  # Bytes a second.

_Messages = Sequence[tuple[np.ndarray, int]]


class MpiTransport:
    """Implements `Transport` on a communicator of its own."""

    name = "mpi"
    call_cost = 1 << 20

    def __init__(self, comm: MPI.Comm, on_close: Callable[[bool], None]) -> None:
        self._comm, self._on_close = comm, on_close
        self.index, self.size = comm.rank, comm.size
        self._error: Exception | None = None
        self._tags = np.empty(2, np.int64)

    def route(self) -> str:
        return "MPI"

    def begin(self, tag: int, on_mismatch: Callable[[], None]) -> None:
        self._tags[0], self._tags[1] = tag, -tag
        extremes = trees.all_reduce(self._tags, np.maximum, self.index, self.size, self._meet)
        if extremes[0] != -extremes[1]:
            on_mismatch()
            while self._error is None:
                time.sleep(0.01)
            raise self._error

    def sum(self, array: np.ndarray) -> np.ndarray:
        # A ring takes two rounds for each rank, so among many it only pays for longer parts.
        least = self.size * max(self.size // 8, 1) * _RING_FROM_BYTES
        if array.nbytes >= least or array.itemsize <= 2:
            return ring.sum_on_ring(array, self.index, self.size, self._pass_on)
        return trees.all_reduce(array, np.add, self.index, self.size, self._swap)

    def reduce_scatter(self, array: np.ndarray) -> np.ndarray:
        return ring.reduce_scatter_on_ring(array, self.index, self.size, self._pass_on)

    def gather(self, data: np.ndarray) -> np.ndarray:
        if data.size >= _RING_FROM_BYTES:
            return ring.gather_on_ring(data, self.index, self.size, self._pass_on)
        return trees.all_gather(data, self.index, self.size, self._swap)

    def broadcast(self, data: np.ndarray, root: int) -> np.ndarray:
        def swap(part: np.ndarray, target: int | None, _: np.ndarray, source: int | None) -> None:
            hops = (self.size - 1).bit_length()  # The last rank waits for all of them.
            self._swap(part, target, part, source, spin=hops * part.size / _SLOWEST_COPY)

        for start in range(0, data.size, _MESSAGE_BYTES):
            part = data[start : start + _MESSAGE_BYTES]
            trees.broadcast(part, root, self.index, self.size, swap)
        return data

    def all_to_all(self, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
        others = [(self.index + distance) % self.size for distance in range(1, self.size)]
        own = np.array([[part.size] for part in parts], np.int64)
        sizes = np.zeros_like(own)
        self._transfer([(own[i], i) for i in others], [(sizes[i], i) for i in others])
        received = [buffers.take(int(size), np.uint8) for (size,) in sizes]
        received[self.index] = parts[self.index]

        def messages(arrays: Sequence[np.ndarray]) -> list[tuple[np.ndarray, int]]:
            return [
                (arrays[i][start : start + _MESSAGE_BYTES], i)
                for i in others
                for start in range(0, arrays[i].size, _MESSAGE_BYTES)
            ]

        self._transfer(messages(parts), messages(received))
        return received

    def _pass_on(self, outgoing: np.ndarray, incoming: np.ndarray) -> None:
        self._swap(outgoing, (self.index + 1) % self.size, incoming, (self.index - 1) % self.size)

    def _meet(
        self, outgoing: np.ndarray, target: int | None, incoming: np.ndarray, source: int | None
    ) -> None:
        """Swaps at the start of an exchange, where the others are often a moment behind."""
        self._swap(outgoing, target, incoming, source, spin=0.05)

    def _swap(
        self,
        outgoing: np.ndarray,
        target: int | None,
        incoming: np.ndarray,
        source: int | None,
        spin: float = 0.0,
    ) -> None:
        """Implements `trees.Swap`."""
        sends = [] if target is None else [(outgoing, target)]
        self._transfer(sends, [] if source is None else [(incoming, source)], spin)

    def _transfer(self, sends: _Messages, receives: _Messages, spin: float = 0.0) -> None:
        """Sends arrays to ranks and fills others from ranks, all at once.

        It polls flat out for `spin` seconds, or as long as a copy could take, or 1 ms. After that
        it leaves the core to computation.
        """
        size = max(sum(array.nbytes for array, _ in each) for each in (sends, receives))
        relax_at = time.monotonic() + max(spin, size / _SLOWEST_COPY, 0.001)
        requests = []
        try:
            for array, source in receives:
                requests.append(self._comm.Irecv([array, MPI.BYTE], source))
            for array, target in sends:
                requests.append(self._comm.Isend([array, MPI.BYTE], target))
            while not MPI.Request.Testall(requests):
                if self._error is not None:
                    raise self._error
                if time.monotonic() < relax_at:
                    os.sched_yield()
                else:
                    time.sleep(0.0002)
        except BaseException as error:
            _abandoned.append((requests, sends, receives))
            if isinstance(error, MPI.Exception):
                raise tf.errors.UnavailableError(None, None, f"MPI says: {error}") from None
            raise

    def interrupt(self, error: Exception) -> None:
        self._error = error

    def must_outlast_peers(self) -> bool:
        return True  # MPI_Finalize would wait for them anyway, and deaf to their failures.

    def close(self, orderly: bool) -> None:
        self._on_close(orderly)


# MPI may still use the arrays of an unfinished request.
_abandoned: list[object] = []
