"""Makes this host's workers the ranks of one MPICH job, with no mpiexec and no open port."""

import contextlib
import functools
import secrets
import threading
import time
from collections.abc import Iterator

from strategies.cli.run.evidence import Evidence, Exit
from strategies.cluster import network
from strategies.cluster.pmi import PmiServer


class Ranks:
    """Answers the start-up requests of `count` ranks. With 0, it gives the workers nothing."""

    def __init__(self, count: int) -> None:
        self._store: dict[str, str] = {}
        self._barrier = threading.Barrier(max(count, 1))
        job = f"tfdist{secrets.token_hex(8)}"
        self._aborts: dict[int, Exit] = {}
        self._servers = [
            PmiServer(job, rank, [0] * count, self._share, functools.partial(self._abort, rank))
            for rank in range(count)
        ]

    def _abort(self, rank: int, code: int) -> None:
        self._aborts[rank] = Exit(time.time(), code)

    def _share(self, pairs: dict[str, str]) -> dict[str, str]:
        self._store.update(pairs)
        self._barrier.wait()
        return dict(self._store)

    @contextlib.contextmanager
    def handing_over(self, rank: int) -> Iterator[tuple[dict[str, str], list[int]]]:
        """Yields the variables and the descriptors that a worker must inherit."""
        if not self._servers:
            yield {}, []
            return
        server = self._servers[rank]
        with server.rank_socket:
            yield server.variables | network.mpich_settings(None), [server.rank_socket.fileno()]

    def add_to(self, evidence: Evidence) -> None:
        """Notes which ranks have started MPI, have yet to finalize it, or have aborted it."""
        for rank, server in enumerate(self._servers):
            if server.has_started:
                evidence.joined.add(rank)
        evidence.in_mpi = {rank for rank, server in enumerate(self._servers) if server.is_in_mpi}
        evidence.leaving |= self._aborts.copy()

    def close(self) -> None:
        self._barrier.abort()
        for server in self._servers:
            server.rank_socket.close()
