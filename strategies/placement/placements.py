"""The three ways in which a tensor or a variable can be spread over the replicas."""

import dataclasses
from typing import TypeAlias

from strategies.placement.partition import Partition


@dataclasses.dataclass(frozen=True)
class Replicate:
    """Every replica holds the whole value, as it does a weight."""


@dataclasses.dataclass(frozen=True)
class Shard:
    """Each replica holds a consecutive part of one axis, as it does a batch or a sharded slot.

    Attributes:
        axis: The axis that is divided.
        partition: Which part of that axis each replica holds.
    """

    axis: int
    partition: Partition


@dataclasses.dataclass(frozen=True)
class Partial:
    """The value is the sum of what the replicas hold, as with a gradient or a metric's total."""


Placement: TypeAlias = Replicate | Shard | Partial
