"""What the tracer knows about each tensor that a step sees."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from strategies.placement import Partition, Placement


class Formula(NamedTuple):
    """How one device computes a tensor from others, of which some are `GlobalTensor`s."""

    compute: Callable[..., tf.Tensor]
    inputs: Sequence[Any]


@dataclasses.dataclass(eq=False)
class GlobalTensor:
    """A tensor of the one-device program, as the replicas hold it.

    The step itself sees a placeholder of the whole shape, which is never computed.

    Attributes:
        local: What this replica holds. Gradient tapes record this tensor.
        placement: How the replicas' `local` tensors make up the whole.
        whole: The whole value, once every replica has it.
        formula: For a partial sum that came from others. Applying it to their totals gives the
            very number that one device gets, where the sum of `local` might round otherwise.
        extent: Is the same object for tensors whose sharded axes are known to be equally long.
    """

    local: tf.Tensor
    placement: Placement
    whole: tf.Tensor | None = None
    formula: Formula | None = None
    extent: object = dataclasses.field(default_factory=object)


class Origin(enum.IntEnum):
    """What a replicated tensor was computed from. That decides how its gradient is spread."""

    WEIGHTS = 0  # Each replica holds a part of its gradient, until the optimizer sums those.
    TOTAL = 1  # It comes from an exchange, whose backward pass needs one gradient on all replicas.
    BATCH = 2  # As TOTAL, and it is as large as a batch, and so worth sharding again.


@dataclasses.dataclass
class Lineage:
    """What is known about a tensor that every replica computes whole.

    Attributes:
        origin: What it was computed from.
        first_axis: A partition that is known to fit its first axis.
        own_rows: Computes a replica's part of its first axis without the rest, as a random draw
            can. It returns None where that does not work.
        follows_gather: Whether it comes from a piece of the step that needed all rows.
        again: If it comes from sharded weights alone, this gathers those and computes it anew.
    """

    origin: Origin = Origin.WEIGHTS
    first_axis: Partition | None = None
    own_rows: Callable[[Partition], tf.Tensor | None] | None = None
    follows_gather: bool = False
    again: Callable[[], tf.Tensor] | None = None
