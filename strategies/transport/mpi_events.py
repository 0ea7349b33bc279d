"""Carries a process group's events as MPI messages, for ranks that have no other connection."""

import contextlib
import threading
import time
from collections.abc import Callable

from mpi4py import MPI

_SUBMITTED, _PUBLISHED = 1, 2


class MpiEvents:
    """Implements `Peers` on a communicator of its own."""

    def __init__(self, comm: MPI.Comm, has_died: Callable[[int], bool]) -> None:
        """`has_died` takes a rank of the whole job. MPI itself cannot tell."""
        self._comm, self._has_died = comm, has_died
        self.index, self.size = comm.rank, comm.size
        self._world_ranks = comm.group.Translate_ranks(None, MPI.COMM_WORLD.group)
        self._lock = threading.Lock()
        self._sends: list[MPI.Request] = []
        self._last_event = 0.0
        self._posted = threading.Event()
        self._closed = False

    def is_gone(self, worker: int) -> bool:
        return self._has_died(self._world_ranks[worker])

    def post(self, event: str) -> None:
        with self._lock:
            self._send(event.encode(), 0, _SUBMITTED)
        self._posted.set()

    def receive(self) -> str:
        """Returns the next event. Rank 0 also passes on all that are posted, in one order."""
        while True:
            with self._lock:
                while self.index == 0 and (submitted := self._poll(_SUBMITTED)) is not None:
                    for rank in range(self.size):
                        self._send(submitted, rank, _PUBLISHED)
                event = self._poll(_PUBLISHED)
                self._sends = [request for request in self._sends if not _is_over(request)]
            if event is not None:
                self._last_event = time.monotonic()
                return event.decode()
            # Events come in bursts; between them, stay out of the training threads' way.
            if self._posted.wait(0.002 if time.monotonic() - self._last_event < 0.2 else 0.1):
                self._posted.clear()
                self._last_event = time.monotonic()

    def close(self) -> None:
        if self.index == 0:
            time.sleep(0.02)  # The last events are still being passed on.
        with self._lock:
            self._closed = True

    def _send(self, data: bytes, rank: int, tag: int) -> None:
        if self._closed or MPI.Is_finalized():
            raise EOFError
        with contextlib.suppress(MPI.Exception):  # That rank has died, and the rest must hear.
            self._sends.append(self._comm.Isend([data, MPI.BYTE], rank, tag))

    def _poll(self, tag: int) -> bytes | None:
        if self._closed or MPI.Is_finalized():
            raise EOFError
        status = MPI.Status()
        # The first probe may only make the progress that lets the second one match.
        probes = (self._comm.Improbe(MPI.ANY_SOURCE, tag, status) for _ in range(2))
        message = next(filter(None, probes), None)
        if not message:
            return None
        data = bytearray(status.Get_count())
        message.Recv([data, MPI.BYTE])
        return bytes(data)


def _is_over(request: MPI.Request) -> bool:
    try:
        return request.Test()
    except MPI.Exception:
        return True
