"""Starts TensorFlow's server, connects it to the other workers', and makes it stop listening.

The server runs any graph that it is sent, takes no credentials, and binds every interface whatever
address it is given. So it starts only once the workers have met, and its listener is closed as soon
as each has a connection to every other. Those connections must then last for the whole job.
"""

import contextlib
import os
import socket
from collections.abc import Iterator

import tensorflow as tf

from strategies.cluster import network
from strategies.cluster.addresses import split_address
from strategies.runtime.logs import logger
from strategies.transport import sockets
from strategies.transport.meeting import Meeting
from tfdist_values import _tf

_LEADER = "/job:worker/replica:0/task:0"
# By default gRPC closes a connection after 30 idle minutes. It takes this number to mean never.
_CHANNEL_OPTIONS = f"grpc.client_idle_timeout_ms={2**31 - 1},grpc.enable_http_proxy=0"
_CONNECT_SECONDS = 20

# The server cannot be stopped, and so outlives any process group.
is_started = False
_abort_would_hang = False


def check_not_too_late() -> None:
    """Raises RuntimeError if the server can no longer be started."""
    if not is_started and _tf.context.context()._context_handle is not None:
        raise RuntimeError(
            "TensorFlow has already started, and its collectives can only be enabled before "
            "that. Move `strategy = strategies.MultiWorkerMirroredStrategy()` to the top of the "
            "program, before any tensor, variable, dataset, model or other strategy is made and "
            "before tf.config.list_logical_devices() is called."
        )


def start_server(meeting: Meeting, seconds: float) -> None:
    """Returns once every worker is connected. Whatever their jobs, they are tasks of one here."""
    global is_started
    if is_started:
        return
    addresses = list(meeting.addresses)
    if meeting.on_one_host:
        addresses = [f"127.0.0.1:{split_address(address)[1]}" for address in addresses]
    port = split_address(addresses[meeting.index])[1]
    with meeting.reporting():
        check_not_too_late()
        network.keep_nccl_on(meeting.interface)
        meeting.gather("ready for the server", None, seconds)
        was_listening = meeting.listener is not None and meeting.listener.close_port()
        before = _connections()
        try:
            with _channel_options():
                _start(addresses, meeting.index)
                for listening in sockets.listeners():
                    if meeting.on_one_host and sockets.local_port(listening) == port:
                        sockets.shut_out_other_hosts(listening)
                meeting.gather("server", None, seconds)
                _connect_to_all(addresses, meeting.index)
            calls = [own for own, _ in _connections() - before if own[1] != port]
            everyones_calls = meeting.gather("connections", calls, seconds)
        finally:
            for listening in sockets.listeners():
                if sockets.local_port(listening) == port:
                    sockets.take_away(listening.fileno())
        workers_calls = {(ip, number) for row in everyones_calls for ip, number in row}
        _keep_only(workers_calls, port, before, meeting.size - 1)
        if was_listening and meeting.listener:
            meeting.listener.open_port()
    is_started = True


def _start(addresses: list[str], index: int) -> None:
    context = _tf.context.context()
    context.configure_collective_ops(_LEADER, (), device_filters=(f"/job:worker/task:{index}",))
    server = tf.train.ServerDef(
        cluster=tf.train.ClusterSpec({"worker": addresses}).as_cluster_def(),
        default_session_config=context.config,
        job_name="worker",
        task_index=index,
        protocol="grpc",
    )
    context.enable_collective_ops(server)
    context.ensure_initialized()


@contextlib.contextmanager
def _channel_options() -> Iterator[None]:
    """Sets the variable that TensorFlow reads as it makes its first channel. A first value wins."""
    name = "TF_GRPC_DEFAULT_OPTIONS"
    users = os.environ.get(name)
    os.environ[name] = f"{_CHANNEL_OPTIONS},{users}" if users else _CHANNEL_OPTIONS
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({name: users} if users else {})


def _connect_to_all(addresses: list[str], index: int) -> None:
    """Opens every connection now. TensorFlow would open each when a collective first needs it."""
    for distance in range(1, len(addresses)):
        worker = (index + distance) % len(addresses)
        try:
            _tf.context.context().check_collective_ops_peer_health(
                f"/job:worker/replica:0/task:{worker}", 1000 * _CONNECT_SECONDS
            )
        except tf.errors.OpError as error:
            raise tf.errors.UnavailableError(
                None,
                None,
                f"worker {index} cannot reach worker {worker} at {addresses[worker]}. Check that "
                "address, and let the firewall admit every worker to every other's port.",
            ) from error


_End = tuple[str, int]


def _ends(held: socket.socket) -> tuple[_End, _End] | None:
    """Returns this end of a TCP connection and the other, or None for any other socket."""
    with contextlib.suppress(OSError):
        if sockets.local_port(held):
            own, peer = held.getsockname(), held.getpeername()
            return (str(network.parse_ip(own[0])), own[1]), (
                str(network.parse_ip(peer[0])),
                peer[1],
            )
    return None


def _connections() -> set[tuple[_End, _End]]:
    return set(filter(None, map(_ends, sockets.all_open())))


def _keep_only(
    workers_calls: set[_End], port: int, before: set[tuple[_End, _End]], expected: int
) -> None:
    """Cuts off whoever else reached the server while it listened, and keeps the rest alive."""
    opened = _connections() - before
    callers = {peer for own, peer in opened if own[1] == port}
    strangers = callers - workers_calls
    if len(callers) - len(strangers) < expected:  # The network rewrites the workers' addresses.
        if len(callers) > expected:
            raise RuntimeError(
                f"Port {port} had {len(callers)} callers while the job started, but there are only "
                f"{expected} other workers. Find out what else calls it, and start the job again."
            )
        strangers = set()
    for held in sockets.all_open():
        if (ends := _ends(held)) and ends in opened:
            with contextlib.suppress(OSError):
                if ends[0][1] == port and ends[1] in strangers:
                    held.shutdown(socket.SHUT_RDWR)
                else:
                    sockets.keep_alive(held)
    sockets.close_in_children(lambda held: sockets.local_port(held) == port)


def abort(error: Exception) -> None:
    """Frees every blocked TensorFlow collective. None can run in this process afterwards."""
    if _abort_would_hang:
        logger.error("%s: %s", type(error).__name__, error)
        os._exit(1)
    _tf.context.context().abort_collective_ops(tf.errors.ABORTED, str(error))


@contextlib.contextmanager
def exiting_in_place_of_abort() -> Iterator[None]:
    """Surrounds the start of NCCL, which waits for every peer under the lock that `abort` needs."""
    global _abort_would_hang
    _abort_would_hang = True
    try:
        yield
    finally:
        _abort_would_hang = False
