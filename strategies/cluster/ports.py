"""Finds out which of this host's ports are free."""

import contextlib
import errno
import socket
from collections.abc import Iterator

from strategies.cluster.addresses import split_address


def is_taken(address: str) -> bool:
    """Whether this host's port is in use. Binds for a moment, and never listens."""
    with socket.socket() as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            trial.bind(("", split_address(address)[1]))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False


@contextlib.contextmanager
def reserved() -> Iterator[int]:
    """Yields a free port, which the system gives to nobody else meanwhile."""
    with socket.socket() as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # Its taker need not wait.
        trial.bind(("", 0))
        yield trial.getsockname()[1]


def free_loopback_addresses(count: int) -> list[str]:
    """Returns addresses on this host whose ports were free a moment ago."""
    with contextlib.ExitStack() as stack:
        return [f"127.0.0.1:{stack.enter_context(reserved())}" for _ in range(count)]
