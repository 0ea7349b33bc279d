"""The one timeout that bounds every wait."""

import dataclasses
import math
import os
import time
from collections.abc import Callable

from strategies.runtime.logs import logger

DEFAULT_SECONDS = 600.0
WARN_AFTER_SECONDS = 60.0
_LONGEST_SECONDS = 1e8  # Three years. Locks and TensorFlow overflow on much more.


def resolve_timeout(timeout: float | None = None, from_options: float | None = None) -> float:
    """Returns the first that is set: the argument, the options, TFDIST_TIMEOUT, the default."""
    # CommunicationOptions uses 0 as well as None for "not set".
    choices = {
        "timeout": timeout,
        "CommunicationOptions.timeout_seconds": from_options or None,
        "TFDIST_TIMEOUT": os.environ.get("TFDIST_TIMEOUT", "").strip() or None,
    }
    for name, value in choices.items():
        if value is None:
            continue
        try:
            seconds = float(value)
        except (TypeError, ValueError, OverflowError):
            seconds = math.nan
        if not 0 < seconds < math.inf:
            raise ValueError(f"{name} must be a positive number of seconds, but is {value!r}.")
        return min(seconds, _LONGEST_SECONDS)
    return DEFAULT_SECONDS


@dataclasses.dataclass
class Deadline:
    """The clock of one wait, which warns once after a minute and expires after `seconds`.

    Its owner adds to `waited`, and so can leave out time that should not count.
    """

    operation: str
    seconds: float
    waited: float = 0.0
    warned: bool = False

    @property
    def due(self) -> float:
        """The value of `waited` at which the wait next warns or expires."""
        return self.seconds if self.warned else min(self.seconds, WARN_AFTER_SECONDS)

    def check(self, absent: str) -> str | None:
        """Warns if that is due. Returns the error's message if the wait has expired."""
        if self.waited >= self.seconds:
            return self.message(absent)
        if self.waited >= self.due:
            self.warned = True
            logger.warning("Has waited %.0f s in %s for %s.", self.waited, self.operation, absent)
        return None

    def message(self, absent: str) -> str:
        return (
            f"Timed out after {self.seconds:g} s in {self.operation}, waiting for {absent}. If "
            "that much delay is normal, raise the strategy's timeout= or TFDIST_TIMEOUT."
        )

    def poll(
        self, is_done: Callable[[], object], absent: Callable[[], str], interval: float = 0.05
    ) -> str | None:
        """Waits until `is_done()`. Returns the error's message if the wait expires first."""
        start = time.monotonic() - self.waited
        while not is_done():
            self.waited = time.monotonic() - start
            if self.waited >= self.due and (message := self.check(absent())):
                return message
            time.sleep(interval)
        return None
