"""Connects this process to its cluster, once."""

import functools
import socket
from typing import Any

import numpy as np

from strategies.cluster import ports
from strategies.cluster.membership import Membership
from strategies.health import startup
from strategies.runtime import logs
from strategies.transport import grpc_start, mpi_start, tcp_start
from strategies.transport.grpc import GrpcTransport
from strategies.transport.process_group import ProcessGroup

_groups: dict[str, ProcessGroup | None] = {}
_server: tuple[str, ...] | None = None


def join(membership: Membership, seconds: float) -> ProcessGroup | None:
    """Returns the link to the other workers, or None for a lone worker."""
    process_group = _join(membership, seconds)
    if process_group is None and membership.sign_of_peers:
        _warn_alone(membership.sign_of_peers)
    return process_group


@functools.cache
def _warn_alone(variable: str) -> None:
    logs.logger.warning(
        "%s suggests that a launcher started several processes, but this worker found no others, "
        "so it trains alone. Describe the cluster in TF_CONFIG, or install mpi4py for the "
        'launcher\'s own MPI and pass transport="mpi". To train alone, unset the variable.',
        variable,
    )


def _join(membership: Membership, seconds: float) -> ProcessGroup | None:
    if not membership.size_is_known and not mpi_start.can_reach_launcher():
        return None
    if membership.transport == "mpi":
        return _over_mpi(membership, seconds)
    alone = membership.size == 1 if membership.size_is_known else not _over_mpi(membership, seconds)
    if alone:
        return None
    direct = tcp_start.is_wanted()
    startup.note_joining(membership.index)
    addresses = start_server(membership, seconds)
    if "collective" not in _groups:
        _groups["collective"] = ProcessGroup(GrpcTransport(addresses, membership.index, direct))
    return _groups["collective"]


def has_peers() -> bool:
    """Whether this process has joined other workers."""
    return any(_groups.values())


def join_communicator(membership: Membership, seconds: float, comm: Any) -> ProcessGroup | None:
    """Returns a new link to the other ranks of `comm`, or of the job if that is None."""
    startup.note_joining(membership.index)
    transport = mpi_start.connect(membership, seconds, comm)
    return ProcessGroup(transport) if transport.size > 1 else None


def start_server(membership: Membership, seconds: float) -> tuple[str, ...]:
    """Starts TensorFlow's collective server, which NCCL needs too. Returns all addresses."""
    global _server
    if _server is None:
        addresses, index = membership.addresses, membership.index
        if not addresses:
            addresses, index = _addresses_over_mpi(membership, seconds)
        grpc_start.start_server(addresses, index, membership.source, seconds)
        _server = addresses
    elif membership.addresses and membership.addresses != _server:
        raise ValueError(
            f"This process has joined the cluster {list(_server)} and cannot join another, but "
            f"{membership.source} names {list(membership.addresses)}."
        )
    return _server


def _over_mpi(membership: Membership, seconds: float) -> ProcessGroup | None:
    if "mpi" not in _groups:
        _groups["mpi"] = join_communicator(membership, seconds, None)
    return _groups["mpi"]


def _addresses_over_mpi(membership: Membership, seconds: float) -> tuple[tuple[str, ...], int]:
    process_group = _over_mpi(membership, seconds)
    assert process_group is not None
    mine = f"{socket.gethostname()}:{ports.free_port()}".encode().ljust(320)
    with process_group.exchange("start-up", seconds) as transport:
        rows = transport.gather(np.frombuffer(mine, np.uint8))
    pairs = [row.tobytes().decode().strip().rsplit(":", 1) for row in rows]
    one_host = len({host for host, _ in pairs}) == 1
    addresses = tuple(f"{'127.0.0.1' if one_host else host}:{port}" for host, port in pairs)
    return addresses, process_group.transport.index
