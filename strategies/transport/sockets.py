"""Takes care of this process's sockets, including those that gRPC and MPI open and do not name."""

import contextlib
import functools
import os
import socket
import stat
import struct
import threading
import weakref
from collections.abc import Callable, Container, Iterator
from typing import Any

from strategies.cluster.network import LOOPBACK

_KEEP_ALIVE_SECONDS = 60  # Address translators forget a connection that is idle for minutes.
_private: weakref.WeakSet[Any] = weakref.WeakSet()


def start_thread(target: Callable[..., object], *args: object) -> None:
    """Starts a thread that serves a socket until the process ends."""
    threading.Thread(target=target, args=args, name="tfdist-start-up", daemon=True).start()


def all_open() -> Iterator[socket.socket]:
    """Yields each of the process's sockets, on loan until the next is asked for."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        try:
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            # The flag keeps a default timeout from changing the mode, which the owner relies on.
            kind = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
            borrowed = socket.socket(type=kind, fileno=descriptor)
        except OSError:
            continue
        try:
            yield borrowed
        finally:
            borrowed.detach()


def local_port(held: socket.socket) -> int | None:
    """Returns the port of a TCP socket, and None for any other."""
    with contextlib.suppress(OSError):
        is_stream = held.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
        if is_stream and held.family in (socket.AF_INET, socket.AF_INET6):
            return int(held.getsockname()[1])
    return None


def listeners() -> Iterator[socket.socket]:
    """Yields each socket that listens on TCP, on loan."""
    for held in all_open():
        if local_port(held) and held.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            yield held


def keep_alive(connected: socket.socket) -> None:
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEP_ALIVE_SECONDS)


def free_at_close(ports: Container[int | None]) -> None:
    """Makes the connections on these ports end with a reset.

    After an orderly close Linux holds a port for a minute, and UCX would wait for it to come free.
    """
    for held in all_open():
        if local_port(held) in ports:
            held.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("2i", 1, 0))


def shut_out_other_hosts(listening: socket.socket) -> None:
    """Leaves a listener to loopback. Its connections stay. Before Linux 5.7 this needs root."""
    with contextlib.suppress(PermissionError):
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, LOOPBACK.encode())


def take_away(descriptor: int) -> None:
    """Closes a library's socket. The library keeps the number, on which nothing ever arrives."""
    os.dup2(_silent_pipe()[0], descriptor, inheritable=False)


@functools.cache
def _silent_pipe() -> tuple[int, int]:
    return os.pipe()


def close_in_children(is_ours: Callable[[socket.socket], bool]) -> None:
    """Makes every later fork drop the sockets for which `is_ours` holds.

    Their closing is what shows this process's death, which a data loader must not hide.
    """

    def drop() -> None:
        for held in all_open():
            with contextlib.suppress(OSError):
                if is_ours(held):
                    take_away(held.fileno())

    os.register_at_fork(after_in_child=drop)


def keep_from_children(*owners: Any) -> None:
    """Does the same for objects that have a `fileno`, for as long as they are open."""
    _watch_private()
    _private.update(owners)


@functools.cache
def _watch_private() -> None:
    def drop() -> None:
        for owner in list(_private):
            with contextlib.suppress(OSError):
                take_away(owner.fileno())

    os.register_at_fork(after_in_child=drop)
