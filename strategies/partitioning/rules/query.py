"""What a rule is asked, what it answers, and the helpers that rules share."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from strategies.partitioning import sizes
from strategies.partitioning.sizes import Size
from strategies.placement import Partition

_Compute = Callable[[tf.Tensor], tf.Tensor]


class Split(NamedTuple):
    """A way to run an operation on each replica's part of its inputs.

    Attributes:
        inputs: The axis along which to shard each input. The other inputs are needed whole.
        output: The outputs' sharded axis, or None if the replicas' outputs are partial sums.
        build: Computes the output from the first input, where the operation itself will not do.
        shape: Computes a replica's first input, where that is the shape of the output.
        finish: A linear function that turns the sum of the outputs into the result.
        length: That of the output's sharded axis, where it may differ from the input's.
    """

    inputs: Mapping[int, int]
    output: int | None
    build: _Compute | None = None
    shape: Callable[[], tf.Tensor] | None = None
    finish: _Compute | None = None
    length: Size | None = None


class Query(NamedTuple):
    """Asks how `op` runs if its input at `position` is sharded along `axis`.

    A rule is only asked if the ranks of all inputs and outputs are known. A method that cannot
    give what it is asked for ends the rule, and the operation then runs on the whole batch.
    """

    op: tf.Operation
    position: int
    axis: int
    partition: Partition
    lookup: sizes.Lookup
    extent: object = None

    @property
    def rank(self) -> int:
        """The rank of the sharded input."""
        return self.op.inputs[self.position].shape.rank

    def constant(self, index: int) -> np.ndarray:
        """Returns the value of an input that is known while tracing."""
        value = sizes.constant(self.op.inputs[index])
        if value is None:
            raise _Unknown
        return np.asarray(value)

    def axes(self, index: int, rank: int | None = None) -> list[int]:
        """Returns the axes that an input lists, counted from the front."""
        return [int(axis) % (rank or self.rank) for axis in self.constant(index).flat]

    def sizes(self, index: int) -> list[Size]:
        """Returns the entries of an input that is a shape."""
        entries = self.lookup(self.op.inputs[index])
        if entries is None:
            raise _Unknown
        return list(entries.flat)

    def only_first(
        self, output: int | None, build: _Compute | None = None, finish: _Compute | None = None
    ) -> Split | None:
        """Returns the split in which only the first input is sharded, if that is the one asked."""
        return Split({0: self.axis}, output, build, None, finish) if self.position == 0 else None


class _Unknown(Exception):
    """The trace does not know an operand on which the rule depends."""


_Rule = Callable[[Query], Split | None]
RULES: dict[str, _Rule] = {}


def rule(op_types: str) -> Callable[[_Rule], _Rule]:
    """Registers a function as the rule for the operations that are named, with spaces between."""

    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(op_types.split(), function))
        return function

    return register


def find(query: Query) -> Split | None:
    """Returns how an operation can stay on each replica's rows, or None if it cannot."""
    op = query.op
    if op.type not in RULES or any(t.shape.rank is None for t in (*op.inputs, *op.outputs)):
        return None
    try:
        return RULES[op.type](query)
    except _Unknown:
        return None


def by_labels(query: Query, inputs: Sequence[Sequence[Hashable]], output: Any) -> Split | None:
    """Answers a query, given a label for each axis as in `einsum`.

    Axes with one label are sharded together. A label that the output lacks is summed over.
    """
    label = inputs[query.position][query.axis]
    if any(list(labels).count(label) > 1 for labels in (*inputs, output)):
        return None
    found = {i: list(labels).index(label) for i, labels in enumerate(inputs) if label in labels}
    sharded = {
        i: axis
        for i, axis in found.items()
        if i == query.position or query.op.inputs[i].shape[axis] != 1 or label not in output
    }
    return Split(sharded, list(output).index(label) if label in output else None)


def from_the_end(count: int) -> list[Hashable]:
    """Returns labels for `count` axes that line up as broadcasting does."""
    return list(range(-count, 0))


def after_removal(query: Query, removed: Sequence[int]) -> int:
    """Returns where the sharded axis is once some other axes are gone."""
    return query.axis - sum(axis < query.axis for axis in set(removed))


def is_exactly(size: Size, value: int | None) -> bool:
    """Returns whether the trace knows that an entry of a shape has this value."""
    return isinstance(size.value, int) and size.value == value


def with_entry(shape: Sequence[Size], axis: int, value: Any) -> tf.Tensor:
    """Returns a shape as a tensor, with one entry replaced."""
    return sizes.to_tensor(sizes.array([*shape[:axis], Size(value), *shape[axis + 1 :]]), tf.int32)
