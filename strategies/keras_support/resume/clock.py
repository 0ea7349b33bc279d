"""Asks for backups by the clock, in a job whose survivors could not back up after a death."""

import time

from strategies.collectives.host import Workers
from strategies.keras_support.resume.progress import Progress

_SHARE = 0.02  # Of the training time, that goes into such backups.
# For the first one, whose cost is not known yet.
_LEAST_SECONDS, _BYTES_A_SECOND = 0.5, 200e6


class Clock:
    """Keeps the chief's time. Its wish reaches the others with the next batch."""

    def __init__(self, workers: Workers, progress: Progress) -> None:
        self._workers, self._progress = workers, progress
        self._due: float | None = None
        workers.flags.wants_backup = workers.flags.backup_is_due = False

    def is_due(self) -> bool:
        """Returns the same on all workers, after each step."""
        workers, now = self._workers, time.monotonic()
        if workers.index == 0 and workers.size > 1 and self._progress.has_news:
            if self._due is None:
                self._wait_for(_LEAST_SECONDS + self._progress.nbytes() / _BYTES_A_SECOND)
            elif now > self._due and self._progress.can_rescue():
                self._due = None
            elif now > self._due:
                workers.flags.wants_backup = True
        return workers.flags.backup_is_due

    def note_backup(self, seconds: float) -> None:
        """Starts the wait anew, after any backup."""
        self._workers.flags.wants_backup = self._workers.flags.backup_is_due = False
        self._wait_for(seconds)

    def _wait_for(self, cost: float) -> None:
        self._due = time.monotonic() + cost * (1 - _SHARE) / _SHARE
