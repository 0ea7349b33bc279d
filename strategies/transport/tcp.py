"""Collectives over plain TCP connections, which take a fraction of the CPU time of gRPC."""

import functools
import select
import socket
import struct
import time
from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from strategies.transport import buffers, ring

_HEADER = struct.Struct("<2q")  # The exchange's tag, and the bytes that follow.
_LOOK_UP_MS = 50
_RING_FROM_BYTES = 256 << 10
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


def distances(size: int) -> list[int]:
    """Returns how far ahead the workers are that each one sends to: 1, 2, 4 and so on."""
    return [1 << power for power in range((size - 1).bit_length())]


class Sockets:
    """One worker's connections, by distance. None of them may block."""

    def __init__(
        self,
        index: int,
        size: int,
        outgoing: Mapping[int, socket.socket],
        incoming: Mapping[int, socket.socket],
        check: Callable[[], None],
    ) -> None:
        """`check` raises once the job has failed, which alone ends a wait for a silent worker."""
        self._index, self._size = index, size
        self._outgoing, self._incoming, self._check = outgoing, incoming, check
        self._behind_by = (index - np.arange(size)) % size

    def sum(self, array: np.ndarray, tag: int) -> np.ndarray:
        return ring.sum_on_ring(
            array, self._index, self._size, functools.partial(self._pass_on, 1, tag)
        )

    def reduce_scatter(self, array: np.ndarray, tag: int) -> np.ndarray:
        pass_on = functools.partial(self._pass_on, 1, tag)
        return ring.reduce_scatter_on_ring(array, self._index, self._size, pass_on)

    def gather(self, data: np.ndarray, tag: int) -> np.ndarray:
        """Each round doubles the rows that a worker has. Row n is from the worker n behind."""
        if data.size >= _RING_FROM_BYTES:  # It has more rounds, but need not sort the rows.
            pass_on = functools.partial(self._pass_on, 1, tag)
            return ring.gather_on_ring(data, self._index, self._size, pass_on)
        rows = buffers.take(self._size * data.size, np.uint8).reshape(self._size, data.size)
        rows[0] = data
        for distance in self._outgoing:
            missing = rows[distance : 2 * distance]
            self._pass_on(distance, tag, rows[: len(missing)].ravel(), missing.ravel())
        return rows[self._behind_by]

    def broadcast(self, data: np.ndarray, root: int, tag: int) -> np.ndarray:
        """Each round doubles the workers that have it. The rest pass on the tag alone."""
        place, nothing = (self._index - root) % self._size, data[:0]
        for distance in self._outgoing:
            gives, gets = place < min(distance, self._size - distance), place // distance == 1
            self._pass_on(distance, tag, data if gives else nothing, data if gets else nothing)
        return data

    def close(self) -> None:
        for connection in (*self._outgoing.values(), *self._incoming.values()):
            connection.close()

    def _pass_on(self, distance: int, tag: int, outgoing: np.ndarray, incoming: np.ndarray) -> None:
        self._check()
        header = bytearray(_HEADER.size)
        unsent = [memoryview(_HEADER.pack(tag, outgoing.size)), outgoing.data]
        try:
            self._transfer(distance, unsent, [memoryview(header), incoming.data])
        except (OSError, EOFError) as error:
            cause = f"a connection of worker {self._index} was lost: {error}"
            raise tf.errors.UnavailableError(None, None, cause) from None
        while _HEADER.unpack(header) != (tag, incoming.size):  # It is in another collective.
            self._check()
            time.sleep(_LOOK_UP_MS / 1000)

    def _transfer(
        self, distance: int, unsent: list[memoryview], unfilled: list[memoryview]
    ) -> None:
        """Sends and receives alternately, or all workers would fill their buffers and then wait."""
        ahead, behind = self._outgoing[distance], self._incoming[distance]
        while True:
            if unsent:
                unsent = _after(_send(ahead, unsent), unsent)
            if unfilled:
                unfilled = _after(_receive(behind, unfilled), unfilled)
            if not unsent and not unfilled:
                return
            waiting = select.poll()
            if unsent:
                waiting.register(ahead, select.POLLOUT)
            if unfilled:
                waiting.register(behind, select.POLLIN)
            while not waiting.poll(_LOOK_UP_MS):
                self._check()


def _send(connection: socket.socket, parts: list[memoryview]) -> int:
    try:
        return connection.sendmsg(parts, (), _NO_SIGPIPE)
    except BlockingIOError:
        return 0


def _receive(connection: socket.socket, parts: list[memoryview]) -> int:
    try:
        count = connection.recvmsg_into(parts)[0]
    except BlockingIOError:
        return 0
    if not count:
        raise EOFError("the other end closed it")
    return count


def _after(count: int, parts: list[memoryview]) -> list[memoryview]:
    """Returns what is left of the parts after their first `count` bytes."""
    while parts and count >= len(parts[0]):
        count, parts = count - len(parts[0]), parts[1:]
    return [parts[0][count:], *parts[1:]] if parts else []
