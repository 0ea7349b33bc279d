"""What stands behind a tensor that a traced step sees, and that no replica holds as such."""

import dataclasses
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from strategies.partitioning.partition import Length, Partition


@dataclasses.dataclass(eq=False)
class Rows:
    """Each replica holds its rows, along `axis`. `whole` is set once they have been gathered."""

    local: tf.Tensor
    axis: int
    partition: Partition
    whole: tf.Tensor | None = None


@dataclasses.dataclass(eq=False)
class Partial:
    """The value is the sum of the replicas' `local`. `whole` is set once that has been taken."""

    local: tf.Tensor
    whole: tf.Tensor | None = None


@dataclasses.dataclass(eq=False)
class Pieces:
    """The values or indices of a sparse gradient, of which each replica holds any number."""

    local: tf.Tensor


@dataclasses.dataclass(eq=False)
class Alias:
    """Every replica holds the value in `whole`, or else in `local`, which takes its gradient."""

    local: tf.Tensor
    whole: tf.Tensor | None = None


class Size(NamedTuple):
    """One entry of a shape. It is a multiple of the rows of `partition`, if that is given."""

    value: Length
    partition: Partition | None = None


@dataclasses.dataclass(eq=False)
class Sizes:
    """A shape or a part of one: an object array of at most one dimension, of `Size`."""

    entries: np.ndarray


Placement: TypeAlias = Rows | Partial | Pieces | Alias | Sizes
