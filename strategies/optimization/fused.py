"""Applies an element-by-element update rule to many variables in few operations."""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import tensorflow as tf

from strategies.collectives.bucketing import LARGE, buckets, joinable, joined, split_rows

_JOINED_UP_TO = 1 << 19


class Update(NamedTuple):
    """One variable's part of an optimizer's step.

    Attributes:
        slots: The optimizer's state for the variable, each of its shape.
        decays: Whether weight decay applies.
    """

    variable: tf.Variable
    gradient: tf.Tensor | tf.IndexedSlices
    slots: Sequence[tf.Variable]
    decays: bool

    @property
    def size(self) -> int:
        return math.prod(self.variable.shape)


class Rule(Protocol):
    """An update that treats each element by itself. A state is the weights, and then each slot."""

    def on_values(
        self,
        gradient: tf.Tensor | tf.IndexedSlices,
        state: Sequence[tf.Tensor],
        decays: bool,
        compiled: bool,
    ) -> list[tf.Tensor]:
        """Returns the next state.

        If `compiled`, the rows that a sparse gradient does not name are padding, to be dropped.
        """

    def in_place(
        self, gradient: tf.Tensor, state: Sequence[tf.Tensor], decays: bool
    ) -> list[tf.Tensor]:
        """Updates in XLA the parts of a state that are handles, and returns the others' values."""

    def on_other_rows(self, variables: Sequence[tf.Variable], decays: bool) -> None:
        """Updates a state in place as if a sparse gradient named no row, if that changes it."""


def update(rule: Rule, updates: Sequence[Update]) -> None:
    """Updates each large variable in XLA, and joins the small ones, given dense gradients."""
    small = collections.defaultdict[object, dict[int, tf.TensorShape]](dict)
    # In the order of a bucket, whose gradients are then joined already.
    for position, each in reversed(list(enumerate(updates))):
        variable = each.variable
        if each.size >= LARGE:
            rule.in_place(each.gradient, [v.handle for v in (variable, *each.slots)], each.decays)
        else:
            small[variable.dtype, each.decays][position] = variable.shape
    for alike in itertools.chain(*map(joinable, small.values())):
        for group in buckets({i: updates[i].size for i in alike}, _JOINED_UP_TO):
            _update_joined(rule, [updates[position] for position in group])


def _update_joined(rule: Rule, updates: Sequence[Update]) -> None:
    columns = list(zip(*((each.variable, *each.slots) for each in updates), strict=True))
    state = rule.on_values(
        joined([each.gradient for each in updates]),
        [joined(list(map(read, column))) for column in columns],
        updates[0].decays,
        compiled=sum(each.size for each in updates) >= LARGE,
    )
    for column, value in zip(columns, state, strict=True):
        write_joined(column, value)


def write_joined(variables: Sequence[tf.Variable], value: tf.Tensor) -> None:
    """Gives each variable its part of the first axis."""
    parts = split_rows(value, [variable.shape for variable in variables])
    for variable, part in zip(variables, parts, strict=True):
        write(variable, part)


# The methods of a variable take several times as long to trace.
def read(variable: tf.Variable) -> tf.Tensor:
    value = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
    value.set_shape(variable.shape)
    return value


def write(variable: tf.Variable, value: tf.Tensor) -> None:
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value, validate_shape=True)
