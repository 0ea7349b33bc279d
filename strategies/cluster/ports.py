"""Asks whether the workers' servers are up. Run as a program, it warns of a slow start."""

import contextlib
import errno
import math
import select
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence

from strategies.cluster.addresses import split_address
from strategies.health import timeout
from strategies.runtime import logs


def probe(address: str) -> bool | None:
    """True if something listens there, False if the host says that nothing does, else None."""
    host, port = split_address(address)
    try:
        socket.create_connection((host.strip("[]"), port), timeout=0.5).close()
    except ConnectionRefusedError:
        return False
    except OSError:
        return None
    return True


def is_taken(address: str) -> bool:
    """Whether this host's port is in use. Binds for a moment, and never listens."""
    with socket.socket() as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            trial.bind(("", split_address(address)[1]))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False


def free_ports(count: int, host: str = "") -> list[int]:
    """Returns ports of this host that were free a moment ago."""
    with contextlib.ExitStack() as stack:
        trials = [stack.enter_context(socket.socket()) for _ in range(count)]
        for trial in trials:
            trial.bind((host, 0))
        return [trial.getsockname()[1] for trial in trials]


@contextlib.contextmanager
def warn_if_slow(addresses: Sequence[str]) -> Iterator[None]:
    """Warns of a slow start from another process, as TensorFlow holds the GIL while it waits."""
    command = [sys.executable, "-m", __name__, str(timeout.WARN_AFTER_SECONDS), *addresses]
    timer = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    try:
        yield
    finally:
        timer.kill()
        timer.communicate()


if __name__ == "__main__":
    seconds = timeout.WARN_AFTER_SECONDS = float(sys.argv[1])
    # Standard input ends when the worker does.
    if not select.select([sys.stdin], [], [], seconds)[0]:
        down = [index for index, address in enumerate(sys.argv[2:]) if not probe(address)]
        absent = logs.name_all("worker", down) or "the network"
        timeout.Deadline("start-up", math.inf, waited=seconds).check(absent)
