"""What a transport between workers must offer. Everything above this is written once."""

from collections.abc import Callable
from typing import Protocol

import numpy as np


class Transport(Protocol):
    """Moves flat arrays and short notices between the workers.

    All workers make the same calls in the same order, one at a time.
    """

    name: str
    index: int
    size: int
    call_cost: int  # The bytes that can be copied in the time that a call takes.

    def begin(self, tag: int, on_mismatch: Callable[[], None]) -> None:
        """Starts an exchange. No data may pass between workers that gave unlike tags.

        They block instead, until `interrupt`. A transport that notices calls `on_mismatch` first.
        """

    def sum(self, array: np.ndarray) -> np.ndarray:
        """Sums 16, 32 or 64-bit floats or 32 or 64-bit integers."""

    def gather(self, data: np.ndarray) -> np.ndarray:
        """Returns a row for each worker, given the same number of bytes from each."""

    def broadcast(self, data: np.ndarray, root: int) -> np.ndarray:
        """Returns the root's bytes. The others give an array of that length to be overwritten."""

    def interrupt(self, error: Exception) -> None:
        """Makes the call in progress, and every later one, raise."""

    def is_gone(self, worker: int) -> bool:
        """Whether the worker's process is known to have died."""

    def post(self, event: str) -> None:
        """Sends a notice to all workers, this one too. All receive notices in one order."""

    def receive(self) -> str:
        """Blocks until the next notice. This and `post` raise EOFError once none can pass."""

    def must_outlast_peers(self) -> bool:
        """Whether a worker that ends well has to wait for the others to end."""

    def close(self, orderly: bool) -> None:
        """Called as the process exits. `orderly` says that every worker is doing so."""
