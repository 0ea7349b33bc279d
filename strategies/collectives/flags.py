"""What workers tell each other at every step, in the exchange that agrees on the next batch."""

import dataclasses
from collections.abc import Callable, Sequence


@dataclasses.dataclass
class Flags:
    """One worker's flags.

    Attributes:
        stop: Asks all workers to take the next batch for the end of their data.
        digest: Up to 32 bits, of something that must be alike on all before a step.
        on_unlike_digests: Called on every worker if it is not.
        stopped: Whether any worker asked to stop, in the last exchange.
    """

    stop: bool = False
    digest: int = 0
    on_unlike_digests: Callable[[], None] | None = None
    stopped: bool = False

    def encode(self) -> int:
        return self.digest << 1 | self.stop

    def receive(self, by_worker: Sequence[int]) -> None:
        self.stopped = any(flags & 1 for flags in by_worker)
        if len({flags >> 1 for flags in by_worker}) > 1 and self.on_unlike_digests is not None:
            self.on_unlike_digests()
