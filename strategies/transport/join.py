"""Connects this process to its cluster, once, and chooses what carries the data."""

import dataclasses
import functools
import json
import secrets
import socket
from typing import TYPE_CHECKING, Any

import numpy as np

from strategies.cluster import network, ports
from strategies.cluster.membership import Membership
from strategies.health import startup
from strategies.runtime import logs
from strategies.transport import grpc_start, mpi_start, mpich
from strategies.transport.base import gather_numbers
from strategies.transport.grpc import GrpcTransport
from strategies.transport.meeting import Meeting
from strategies.transport.process_group import ProcessGroup

if TYPE_CHECKING:
    from mpi4py.MPI import Comm

_meeting: Meeting | None = None
# The workers' agreement to start MPICH, or why there is none. None until they have discussed it.
_world: mpich.World | str | None = None


def join(membership: Membership, seconds: float) -> ProcessGroup | None:
    """Returns the group of all workers, which it forms if need be, or None for a lone worker."""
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
    if _uses_mpi(membership, seconds):
        return _mpi_group(membership, seconds)
    if _is_alone(membership, seconds):
        return None
    if not (group := ProcessGroup.of_job("collective")):
        meeting = start_server(membership, seconds)
        transport = GrpcTransport(meeting.index, meeting.size)
        group = ProcessGroup(transport, meeting.open_channel(), seconds)
    return group


def _is_alone(membership: Membership, seconds: float) -> bool:
    return membership.size == 1 if membership.size_is_known else not _mpi_group(membership, seconds)


def _uses_mpi(membership: Membership, seconds: float) -> bool:
    """Whether MPI carries the data. Workers that have addresses meet first, to agree on that."""
    global _world
    if not membership.addresses or membership.size == 1:
        return membership.transport == "mpi"
    if membership.transport == "collective":
        grpc_start.check_not_too_late()  # Before a wait for the others, which could be long.
    meeting = _meet(membership, seconds)
    if _world is None:
        _world = mpich.negotiate(meeting, membership.transport != "collective", seconds)
        if (
            _world
            and isinstance(_world, str)
            and (meeting.index, membership.transport) == (0, "either")
        ):
            logs.logger.warning(
                "This job uses TensorFlow's collectives, which are slower than MPI, because %s",
                _world,
            )
    if isinstance(_world, str) and membership.transport == "mpi":
        reason = _world or "a worker has asked for the collective transport."
        raise RuntimeError(f"MPI was asked for, but the workers cannot use it, because {reason}")
    return isinstance(_world, mpich.World) and membership.transport != "collective"


def has_peers() -> bool:
    """Whether this process has joined other workers."""
    return bool(ProcessGroup.of_job("mpi") or ProcessGroup.of_job("collective"))


def gather_at_start(membership: Membership, seconds: float, value: Any) -> list[Any]:
    """Returns every worker's value, which must fit in JSON, without starting TensorFlow."""
    if _uses_mpi(membership, seconds) or not membership.addresses:
        group = _mpi_group(membership, seconds)
    elif membership.size > 1 and not has_peers():
        return _meet(membership, seconds).gather("value", value, seconds)
    else:
        group = ProcessGroup.of_job("collective")
    return _gather(group, seconds, value) if group else [value]


def _gather(group: ProcessGroup, seconds: float, value: Any) -> list[Any]:
    data = json.dumps(value).encode()
    with group.exchange("start-up", seconds) as transport:
        (longest,) = max(gather_numbers(transport.gather, len(data)))
        rows = transport.gather(np.frombuffer(data.ljust(longest), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def join_communicator(
    membership: Membership, seconds: float, comm: "Comm | None"
) -> ProcessGroup | None:
    """Returns a new group of the ranks of `comm`, or of the whole job if that is None."""
    startup.note_joining(membership.index)
    world = _world if isinstance(_world, mpich.World) else None
    connection = mpi_start.connect(membership, seconds, comm, world)
    return ProcessGroup(*connection, seconds, is_whole_job=comm is None) if connection else None


def _mpi_group(membership: Membership, seconds: float) -> ProcessGroup | None:
    """Returns the group of all of MPI's ranks, or None if there is only one or no MPI."""
    if membership.transport == "local" or (membership.addresses and membership.size == 1):
        return None
    if not membership.size_is_known and not mpi_start.can_reach_launcher():
        return None
    return ProcessGroup.of_job("mpi") or join_communicator(membership, seconds, None)


def start_server(membership: Membership, seconds: float) -> Meeting:
    """Starts TensorFlow's collective server, which NCCL needs too."""
    meeting = _meet(membership, seconds)
    grpc_start.start_server(meeting, seconds)
    return meeting


def _meet(membership: Membership, seconds: float) -> Meeting:
    global _meeting
    if _meeting is None:
        startup.note_joining(membership.index)
        described = membership if membership.addresses else _describe_over_mpi(membership, seconds)
        _meeting = Meeting(described, seconds)
        if _meeting.listener and not membership.addresses:
            _meeting.listener.close_port()  # No other job knows of this port.
    elif membership.addresses and membership.addresses != _meeting.addresses:
        raise ValueError(
            f"This process has joined the cluster {list(_meeting.addresses)} and cannot join "
            f"another, but {membership.source} names {list(membership.addresses)}."
        )
    return _meeting


def _describe_over_mpi(membership: Membership, seconds: float) -> Membership:
    """Gives the ranks of an MPI launcher addresses to meet on, and a token."""
    group = _mpi_group(membership, seconds)
    assert group is not None
    with ports.reserved() as port:  # Until all have one, so that no two ranks get the same.
        own = [network.network_id(), socket.gethostname(), port, secrets.token_hex()]
        rows = _gather(group, seconds, own)
    one_host = len({row[0] for row in rows}) == 1
    addresses = tuple(f"{'127.0.0.1' if one_host else host}:{port}" for _, host, port, _ in rows)
    described = Membership.of_workers(addresses, group.transport.index, membership.source)
    return dataclasses.replace(described, token=rows[0][3])
