"""Short gathers between the workers of one host, without the latency of gRPC."""

import os
import select
import struct
import time
from collections.abc import Callable, Mapping

import numpy as np

MAX_BYTES = 4000  # With its header, a message is then written whole or not at all.

_LOOK_UP_MS = 50


class Pipes:
    """One pipe to each other worker and one from it.

    A worker is at most one message ahead of another, so a write never has to wait.
    """

    def __init__(
        self, outgoing: Mapping[int, int], incoming: Mapping[int, int], check: Callable[[], None]
    ) -> None:
        """`check` raises once the job has failed, which alone ends a wait for a lost worker."""
        self._outgoing, self._incoming, self._check = outgoing, incoming, check

    def gather(self, data: np.ndarray, tag: int) -> np.ndarray:
        self._check()
        header = struct.pack("2q", tag, data.size)
        message = header + data.tobytes()
        for pipe in self._outgoing.values():
            os.write(pipe, message)
        rows = np.empty((len(self._incoming) + 1, data.size), np.uint8)
        rows[:] = data
        for worker, pipe in self._incoming.items():
            theirs = self._read(pipe, len(message))
            while not theirs.startswith(header):  # It has died, or is in another collective.
                self._check()
                time.sleep(_LOOK_UP_MS / 1000)
            rows[worker] = np.frombuffer(theirs, np.uint8, offset=len(header))
        return rows

    def _read(self, pipe: int, size: int) -> bytes:
        waiting = select.poll()
        waiting.register(pipe, select.POLLIN)
        while not waiting.poll(_LOOK_UP_MS):
            self._check()
        return os.read(pipe, size)
