"""Keeps a forked child from holding the sockets whose closing shows its parent's death."""

import contextlib
import os
import socket
import stat
from collections.abc import Callable


def close_in_children(is_ours: Callable[[socket.socket], bool]) -> None:
    """Makes every later fork of this process drop the sockets for which `is_ours` holds."""
    os.register_at_fork(after_in_child=lambda: _drop(is_ours))


def _drop(is_ours: Callable[[socket.socket], bool]) -> None:
    """Searches the descriptors, since gRPC and MPI do not tell which are theirs."""
    with contextlib.suppress(OSError), open(os.devnull, "r+b", buffering=0) as null:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK(os.fstat(descriptor).st_mode) and _ask(is_ours, descriptor):
                    # Its owner may still close the number, which must not be another file's then.
                    os.dup2(null.fileno(), descriptor, inheritable=False)


def _ask(is_ours: Callable[[socket.socket], bool], descriptor: int) -> bool:
    # The flag keeps a default timeout from changing the mode, which the parent's copy shares.
    kind = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
    borrowed = socket.socket(type=kind, fileno=descriptor)
    try:
        return is_ours(borrowed)
    finally:
        borrowed.detach()
