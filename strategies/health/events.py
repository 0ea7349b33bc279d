"""What the workers' monitors tell each other."""

import dataclasses
from typing import Literal

from strategies.health.event_log import Event

FailureKind = Literal["deadline", "mismatch", "lost"]


@dataclasses.dataclass
class StatusRequest(Event):
    """Asks `workers`, or else all, for their status. Those `behind` that exchange add a stack."""

    workers: list[int] | None = None
    behind: int = 0


@dataclasses.dataclass
class Status(Event):
    """The exchange that a worker is in or, without a tag, the last that it finished."""

    number: int
    tag: int | None
    signature: str
    failed_steps: int
    since_saving: float | None
    missing_replicas: str
    stack: str = ""

    def why_late(self) -> str:
        if self.missing_replicas:
            return f"alive, but its {self.missing_replicas} has not got there"
        if self.since_saving is not None and self.since_saving < 1:
            return "saving"
        return "alive, but has not got there"


@dataclasses.dataclass
class StepError(Event):
    """A worker gave up a step, after this many exchanges."""

    failed_steps: int
    exchanges: int
    cause: str


@dataclasses.dataclass
class Departure(Event):
    """A worker will make no more exchanges. `cause` is the exception that ended it."""

    exchanges: int
    cause: str | None


@dataclasses.dataclass
class Failure(Event):
    """The job is over."""

    kind: FailureKind
    culprit: int | None
    cause: str
