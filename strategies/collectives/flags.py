"""What workers tell each other at every step, in the exchange that agrees on the next batch."""

import dataclasses
from collections.abc import Callable, Sequence


@dataclasses.dataclass
class Flags:
    """One worker's flags.

    Attributes:
        stop: Asks all workers to take the next batch for the end of their data.
        digest: Up to 32 bits, of something that must be alike on all before a step.
        on_different_digests: Called on every worker if it is not.
        stopped: Whether any worker asked to stop, in the last exchange.
        signalled: Whether this worker has had a SIGTERM.
        any_signalled: Whether any had, as far as the exchanges have told. It is alike on all.
        wants_backup: Whether this worker's clock asks for a backup.
        backup_is_due: Whether any worker's did, in the last exchange.
        is_fresh: Whether there has been an exchange since this was last cleared.
    """

    stop: bool = False
    digest: int = 0
    on_different_digests: Callable[[], None] | None = None
    stopped: bool = False
    signalled: bool = False
    any_signalled: bool = False
    wants_backup: bool = False
    backup_is_due: bool = False
    is_fresh: bool = False

    def note_signal(self) -> None:
        self.signalled = True

    def encode(self) -> int:
        return self.digest << 3 | self.wants_backup << 2 | self.signalled << 1 | self.stop

    def receive(self, by_worker: Sequence[int]) -> None:
        self.stopped = any(flags & 1 for flags in by_worker)
        self.any_signalled, self.is_fresh = any(flags & 2 for flags in by_worker), True
        self.backup_is_due = any(flags & 4 for flags in by_worker)
        if len({flags >> 3 for flags in by_worker}) > 1 and self.on_different_digests is not None:
            self.on_different_digests()
