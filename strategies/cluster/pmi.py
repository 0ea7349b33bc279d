"""Stands in for mpiexec, by answering the requests with which an MPICH rank finds the others.

The protocol is PMI-1: lines of `name=value` on a socket that the rank inherits. Each rank puts its
network address in a store, waits at a barrier, and gets the others' addresses.
"""

import contextlib
import itertools
import socket
import threading
from collections.abc import Callable, Mapping, Sequence

# Takes the pairs that this rank has put, and returns all ranks' once every rank has called it.
Barrier = Callable[[dict[str, str]], Mapping[str, str]]


class PmiServer:
    """Serves one rank, on a thread of its own.

    Attributes:
        rank_socket: The rank's end of the connection, which `variables` names.
        variables: What the rank's environment must hold when MPI starts.
        has_started: Whether the rank has begun to start MPI.
        is_in_mpi: Whether it has, and has not finalized MPI.
    """

    def __init__(
        self,
        job: str,
        rank: int,
        hosts: Sequence[object],
        barrier: Barrier,
        on_abort: Callable[[int], object],
    ) -> None:
        """`job` is a word that no other job has, and `hosts` is equal for ranks that share one.

        `on_abort` gets the exit code when the rank calls MPI_Abort, or MPI meets a fatal error.
        """
        self._on_abort = on_abort
        self._job, self._size, self._barrier = job, len(hosts), barrier
        self._store = {"PMI_process_mapping": _process_mapping(hosts)}
        self._pending: dict[str, str] = {}
        self._socket, self.rank_socket = socket.socketpair()
        for end in (self._socket, self.rank_socket):
            end.setblocking(True)  # In spite of `socket.setdefaulttimeout`.
        neighbours = [other for other, host in enumerate(hosts) if host == hosts[rank]]
        self.variables = {
            "MPIR_CVAR_PMI_VERSION": "1",
            "PMI_FD": str(self.rank_socket.fileno()),
            "PMI_RANK": str(rank),
            "PMI_SIZE": str(len(hosts)),
            "MPI_LOCALRANKID": str(neighbours.index(rank)),
            "MPI_LOCALNRANKS": str(len(neighbours)),
        }
        self.has_started = self.is_in_mpi = False
        threading.Thread(target=self._serve, name="tfdist-start-up", daemon=True).start()

    def answer_last_request(self) -> None:
        """Answers ahead, for a rank in this process. MPICH asks once Python has shut down."""
        with contextlib.suppress(OSError):
            self._socket.sendall(b"cmd=finalize_ack\n")

    def _serve(self) -> None:
        # A barrier that cannot complete raises BrokenBarrierError. MPICH would crash if its
        # socket closed then, so the rank is left to wait for whoever ends the job.
        with (
            contextlib.suppress(OSError, threading.BrokenBarrierError),
            self._socket.makefile(encoding="latin-1") as lines,
        ):
            for line in lines:
                request = dict(word.partition("=")[::2] for word in line.split())
                if reply := self._answer(request):
                    self._socket.sendall(f"cmd={reply}\n".encode("latin-1"))
            self._socket.close()

    def _answer(self, request: Mapping[str, str]) -> str | None:
        match request.get("cmd"):
            case "init":
                self.has_started = self.is_in_mpi = True
                return "response_to_init pmi_version=1 pmi_subversion=1 rc=0"
            case "get_maxes":
                return "maxes kvsname_max=256 keylen_max=64 vallen_max=1024 rc=0"
            case "get_appnum":
                return "appnum appnum=0 rc=0"
            case "get_my_kvsname":
                return f"my_kvsname kvsname={self._job} rc=0"
            case "get_universe_size":
                return f"universe_size size={self._size} rc=0"
            case "put":
                self._pending[request["key"]] = self._store[request["key"]] = request["value"]
                return "put_result rc=0"
            case "get":
                value = self._store.get(request["key"])
                return "get_result " + ("rc=1 msg=unknown" if value is None else f"rc=0 {value=!s}")
            case "barrier_in":
                self._store.update(self._barrier(self._pending))
                self._pending = {}
                return "barrier_out"
            case "finalize":
                self.is_in_mpi = False
                return "finalize_ack"
            case "abort":  # The rank waits to be ended.
                self._on_abort(int(request.get("exitcode", 1)) % 256 or 1)
                return None
            case None:  # A request to spawn processes has many lines, and this is its last.
                return "spawn_result rc=1 msg=unsupported" if "endcmd" in request else None
            case _:
                return "unsupported rc=1"


def _process_mapping(hosts: Sequence[object]) -> str:
    """Lists the ranks' hosts in order, as (first host, number of hosts, ranks on each)."""
    numbers = {host: number for number, host in enumerate(dict.fromkeys(hosts))}
    blocks: list[list[int]] = []
    for host, ranks in itertools.groupby(hosts):
        number, count = numbers[host], len(list(ranks))
        if blocks and (blocks[-1][0] + blocks[-1][1], blocks[-1][2]) == (number, count):
            blocks[-1][1] += 1
        else:
            blocks.append([number, 1, count])
    return f"(vector,{','.join('({},{},{})'.format(*block) for block in blocks)})"
