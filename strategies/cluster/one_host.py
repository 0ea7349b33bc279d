"""Connects workers on one host through pipes and shared memory, which they open in /proc.

Neither has a name in any file system, so nothing is left behind when the processes end.
"""

import contextlib
import mmap
import os
import secrets
from collections.abc import Callable

import numpy as np

from strategies.cluster.pipes import Pipes
from strategies.cluster.shared_memory import BOARD_BYTES, SharedSums


def connect(
    index: int, size: int, gather: Callable[[np.ndarray], np.ndarray], check: Callable[[], None]
) -> tuple[Pipes, SharedSums] | None:
    """Called by every worker. Returns None to all unless each can reach all the others."""
    token, memory = secrets.randbits(62), -1
    readers, outgoing, incoming, boards = [-1] * size, {}, {}, []
    with contextlib.ExitStack() as unless_agreed:

        def held(descriptor: int) -> int:
            unless_agreed.callback(os.close, descriptor)
            return descriptor

        with contextlib.suppress(OSError, AttributeError):  # Only Linux has all this.
            for worker in set(range(size)) - {index}:
                readers[worker], outgoing[worker] = map(held, os.pipe())
            memory = held(os.memfd_create(f"tfdist-{token}"))
            os.ftruncate(memory, BOARD_BYTES)
        offer = np.array([os.getpid(), token, memory, *readers], np.int64)
        offers = gather(offer.view(np.uint8)).view(np.int64).tolist()
        with contextlib.suppress(OSError, ValueError):  # As between containers, or users.
            for worker, (pid, their_token, their_memory, *pipes) in enumerate(offers):
                board = _map(f"/proc/{pid}/fd/{their_memory}", their_token, worker == index)
                if worker != index:
                    path = f"/proc/{pid}/fd/{pipes[index]}"
                    incoming[worker] = held(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
                boards.append(board)
        if not gather(np.array([len(boards) == size], np.uint8)).all():
            return None
        unless_agreed.pop_all()
    return Pipes(outgoing, incoming, check), SharedSums(boards, index)


def _map(path: str, token: int, writable: bool) -> np.ndarray:
    """The token shows that the path leads to the worker, and not to another process with its id."""
    if not os.readlink(path).startswith(f"/memfd:tfdist-{token} "):
        raise FileNotFoundError(path)
    with open(path, "r+b" if writable else "rb", buffering=0) as file:
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        return np.frombuffer(mmap.mmap(file.fileno(), BOARD_BYTES, access=access), np.uint8)
