"""What a transport between workers must offer. Everything above this is written once."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

Gather = Callable[[np.ndarray], np.ndarray]


class Transport(Protocol):
    """Moves flat arrays between the workers.

    All workers make the same calls in the same order, one at a time.
    """

    name: str
    index: int
    size: int
    call_cost: int  # The bytes that can be copied in the time that a call takes.

    def route(self) -> str:
        """Says in plain words what carries the data."""

    def begin(self, tag: int, on_mismatch: Callable[[], None]) -> None:
        """Starts an exchange. No data may pass between workers that gave different tags.

        They block instead, until `interrupt`. A transport that can tell calls `on_mismatch` first.
        """

    def sum(self, array: np.ndarray) -> np.ndarray:
        """Sums 16, 32 or 64-bit floats or 32 or 64-bit integers."""

    def reduce_scatter(self, array: np.ndarray) -> np.ndarray:
        """Cuts the sum into an equal part for each worker, and returns this one's."""

    def gather(self, data: np.ndarray) -> np.ndarray:
        """Returns a row for each worker, given the same number of bytes from each."""

    def broadcast(self, data: np.ndarray, root: int) -> np.ndarray:
        """Returns the root's bytes. The others give an array of that length to be overwritten."""

    def all_to_all(self, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Sends each worker its part, which is any number of bytes. Returns what each has sent."""

    def interrupt(self, error: Exception) -> None:
        """Makes the call in progress, and every later one, raise."""

    def must_outlast_peers(self) -> bool:
        """Whether a worker that ends well has to wait for the others to end."""

    def close(self, orderly: bool) -> None:
        """Gives up the connections. `orderly` says that every worker is doing so."""


def gather_numbers(gather: Gather, *numbers: int) -> list[list[int]]:
    """Returns each worker's numbers."""
    return gather(np.array(numbers, np.int64).view(np.uint8)).view(np.int64).tolist()
