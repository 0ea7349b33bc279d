"""Asks whether the workers' servers are up. Run as a program, it warns of a slow start."""

import contextlib
import errno
import select
import signal
import socket
import subprocess
import sys
import threading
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


def free_port() -> int:
    with socket.socket() as trial:
        trial.bind(("", 0))
        return int(trial.getsockname()[1])


@contextlib.contextmanager
def ctrl_c_kills() -> Iterator[None]:
    """Lets Ctrl-C end a call that never returns to Python to raise KeyboardInterrupt."""
    main = threading.current_thread() is threading.main_thread()
    if not main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@contextlib.contextmanager
def warn_if_slow(addresses: Sequence[str]) -> Iterator[None]:
    """Uses a process, because TensorFlow holds the GIL while it waits for the cluster."""
    command = [sys.executable, "-m", __name__, str(timeout.WARN_AFTER_SECONDS), *addresses]
    timer = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    try:
        yield
    finally:
        timer.kill()
        timer.communicate()


if __name__ == "__main__":
    seconds = float(sys.argv[1])
    # Standard input ends when the worker does.
    if not select.select([sys.stdin], [], [], seconds)[0]:
        down = [index for index, address in enumerate(sys.argv[2:]) if not probe(address)]
        absent = logs.name_all("worker", down) or "the network"
        logs.logger.warning(timeout.warning_message(seconds, "start-up", absent))
