"""Connects the workers to the chief, and turns away whoever is not a worker of this job.

Both sides prove that they know the job's token and its description of the cluster, by the
challenges of `multiprocessing.connection`. Nothing that a caller sends is parsed before that, and
nothing is ever unpickled.
"""

import contextlib
import errno
import json
import os
import socket
import struct
import threading
import time
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from strategies.cluster import network
from strategies.cluster.addresses import canonical, split_address
from strategies.cluster.membership import Membership
from strategies.runtime.logs import logger
from strategies.transport import sockets

_HANDSHAKE_SECONDS = 10
_MOST_HANDSHAKES = 128
_MOST_WARNINGS = 20
_UNEXPECTED = (OSError, EOFError, AssertionError, ValueError)  # From one that is no worker at all.


class Link:
    """A connection that carries JSON. One thread may send while another receives."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(True)
        self.socket = connected
        self.connection = Connection(os.dup(connected.fileno()))
        sockets.keep_from_children(connected, self.connection)
        self.local_ip: str | None = None
        if connected.family != socket.AF_UNIX:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sockets.keep_alive(connected)
            self.local_ip = connected.getsockname()[0]
        self.limit_waits(_HANDSHAKE_SECONDS)

    def limit_waits(self, seconds: int) -> None:
        """Makes `receive` raise OSError after that long, or with 0 never."""
        limit = struct.pack("2l", seconds, 0)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)

    def send(self, message: object) -> None:
        self.connection.send_bytes(json.dumps(message).encode())

    def receive(self) -> Any:
        return json.loads(self.connection.recv_bytes())

    def close(self) -> None:
        self.connection.close()
        self.socket.close()


class RefusedError(Exception):
    """The caller does not belong to the job. The text says why, and can follow "because"."""


def _authenticate(link: Link, membership: Membership, is_chief: bool) -> None:
    description = [membership.job_id, *map(canonical, membership.addresses)]
    proofs = {
        "the two have different values of TFDIST_TOKEN": os.fsencode(f"token {membership.token}"),
        "the two describe different clusters or jobs": json.dumps(description).encode(),
    }
    # The caller answers first, so that it cannot have the chief answer a challenge for it.
    steps = [deliver_challenge, answer_challenge]
    for reason, key in proofs.items():
        try:
            for step in steps if is_chief else reversed(steps):
                step(link.connection, key)
        except AuthenticationError:
            raise RefusedError(reason) from None


def _local_name(port: int) -> str:
    """Names a socket that only this host can reach, and that ends with its process."""
    return f"\0tfdist-chief-{port}"


def _is_on_this_host(membership: Membership) -> bool:
    hosts = dict.fromkeys(split_address(address)[0] for address in membership.addresses)
    return all(map(network.is_this_host, hosts))


def port_in_use(membership: Membership) -> ValueError:
    return ValueError(
        f"{membership.source} gives this worker the address "
        f"{membership.addresses[membership.index]}, but that port is in use. End the process that "
        "holds it, which may be left from an earlier run or have the same task index, or choose "
        "another port (under Slurm, with TFDIST_BASE_PORT)."
    )


def call_chief(membership: Membership) -> Link | None:
    """Returns a link once the chief has admitted this worker, or None to try again later.

    Raises:
        ValueError: The chief has turned this worker away.
    """
    chief, link = membership.addresses[0], None
    try:
        link = Link(_connect(membership))
        _authenticate(link, membership, is_chief=False)
        link.send(membership.index)
        if refusal := link.receive():
            raise RefusedError(refusal)
        link.limit_waits(0)
        return link
    except (RefusedError, *_UNEXPECTED) as error:
        if link:
            link.close()
        if not isinstance(error, RefusedError):
            return None
        raise ValueError(
            f"The chief at {chief} turned this worker away, because {error}. It may belong to "
            "another job, or be left from an earlier run. Give all workers of a job the same "
            f"cluster (this one's is from {membership.source}) and the same TFDIST_TOKEN, each "
            "its own index, and each job its own ports."
        ) from None


def _connect(membership: Membership) -> socket.socket:
    host, port = split_address(membership.addresses[0])
    if local := _connect_locally(host, port):
        return local
    connected = socket.create_connection((host.strip("[]"), port), timeout=3)
    if connected.getsockname() == connected.getpeername():  # Linux gave the call the chief's port.
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("2i", 1, 0))
        connected.close()
        raise ConnectionRefusedError
    if local := _connect_locally(host, port):  # The chief has started since the first try.
        connected.close()
    return local or connected


def _connect_locally(host: str, port: int) -> socket.socket | None:
    with socket.socket(socket.AF_UNIX) as local:
        is_there = network.is_this_host(host) and local.connect_ex(_local_name(port)) == 0
        return local.dup() if is_there else None


class Listener:
    """The chief's side. It goes on answering after the job has formed, to tell strangers so."""

    def __init__(self, membership: Membership, admit: Callable[[int, Link], None]) -> None:
        """`admit` answers a worker that has passed, and serves it. It may raise RefusedError."""
        self._membership, self._admit = membership, admit
        self._handshakes = threading.Semaphore(_MOST_HANDSHAKES)
        self._warned: set[tuple[str, str]] = set()
        self._tcp: socket.socket | None = None
        host, self._port = split_address(membership.addresses[0])
        try:
            self._host = str(network.parse_ip(host)) if network.is_this_host(host) else ""
        except ValueError:  # A name may lead the others to any interface.
            self._host = ""
        if _is_on_this_host(membership):
            self._host = "::1" if host == "[::1]" else "127.0.0.1"
        local = socket.socket(socket.AF_UNIX)
        try:
            local.bind(_local_name(self._port))
            local.listen(socket.SOMAXCONN)  # First, or a worker of this host might call over TCP.
            self.open_port()
        except OSError as error:
            local.close()
            if error.errno == errno.EADDRINUSE:
                raise port_in_use(membership) from None
            raise
        self._start(local)

    def open_port(self) -> None:
        """Listens on the chief's TCP port."""
        both = not self._host and socket.has_dualstack_ipv6()
        self._tcp = socket.create_server(
            (self._host, self._port),
            family=socket.AF_INET6 if both or ":" in self._host else socket.AF_INET,
            backlog=socket.SOMAXCONN,
            dualstack_ipv6=both,
        )
        self._start(self._tcp)

    def close_port(self) -> bool:
        """Stops listening on TCP, and returns whether it did listen. The links stay."""
        listening, self._tcp = self._tcp, None
        if listening:
            listening.shutdown(socket.SHUT_RDWR)  # Frees the port, and ends `accept`.
        return listening is not None

    def _start(self, listening: socket.socket) -> None:
        listening.setblocking(True)
        sockets.keep_from_children(listening)
        sockets.start_thread(self._accept_all, listening)

    def _accept_all(self, listening: socket.socket) -> None:
        with listening:
            while True:
                try:
                    connected, peer = listening.accept()
                except OSError as error:
                    if error.errno == errno.EINVAL:
                        return
                    time.sleep(0.1)  # It may be short of descriptors for a moment.
                    continue
                self._handshakes.acquire()
                origin = str(network.parse_ip(peer[0])) if isinstance(peer, tuple) else "this host"
                sockets.start_thread(self._answer, connected, origin)

    def _answer(self, connected: socket.socket, origin: str) -> None:
        with connected, contextlib.suppress(*_UNEXPECTED), contextlib.ExitStack() as stack:
            try:
                try:
                    link = stack.enter_context(contextlib.closing(Link(connected)))
                    _authenticate(link, self._membership, is_chief=True)
                    index = link.receive()
                finally:
                    self._handshakes.release()
                link.limit_waits(0)
                self._admit(index, link)
            except RefusedError as error:
                self._warn(origin, str(error))

    def _warn(self, origin: str, reason: str) -> None:
        if (origin, reason) not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add((origin, reason))
            logger.warning(
                "The chief turned away a worker that called from %s, because %s. It may belong to "
                "another job, or be left from an earlier run. This job goes on without it.",
                *(origin, reason),
            )
