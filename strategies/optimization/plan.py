"""Decides, as plain data, how one optimizer step sums its gradients and updates its variables."""

import collections
import dataclasses
import enum
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from strategies.collectives.bucketing import buckets


class SumAt(enum.Enum):
    """Where in an optimizer's step the gradients go from `Partial` to `Replicate` or `Shard`."""

    NOWHERE = enum.auto()  # They are those of the whole batch already.
    START = enum.auto()  # Before the optimizer sees them.
    CLIPPING = (
        enum.auto()
    )  # After each replica has accumulated its own, and before they are clipped.
    UPDATE = enum.auto()  # In each window, just before its variables are updated.


class Method(enum.Enum):
    """How a variable is updated."""

    FUSED = enum.auto()  # Together with others, in a few operations.
    ROWS = enum.auto()  # The rows that a sparse gradient names are updated apart from the rest.
    SHARDED = enum.auto()  # Each replica updates its shard, and the shards are all-gathered.
    BY_OPTIMIZER = enum.auto()  # By the optimizer's own code.


class Parameter(NamedTuple):
    """What the plan knows about a variable that has a gradient."""

    identity: Hashable
    nbytes: int
    is_sparse: bool = False
    can_fuse: bool = False
    has_sharded_slots: bool = False
    is_summed: bool = False  # As that of a sharded weight is, by the backward pass.


class Limits(NamedTuple):
    """The most bytes of gradients in one all-reduce, and in one window if there are windows."""

    bucket: float
    window: int | None = None


@dataclasses.dataclass(frozen=True)
class Window:
    """Variables that are updated together. Each number is a position among the parameters.

    Attributes:
        positions: All of them, in the model's order.
        buckets: The gradients to all-reduce first, one exchange for each. Any other gradient that
            is still `Partial` is reduce-scattered.
        passes: A variable that is listed twice gets its second update in a second pass.
    """

    positions: Sequence[int]
    buckets: Sequence[Sequence[int]]
    passes: Sequence[Sequence[int]]


@dataclasses.dataclass(frozen=True)
class UpdatePlan:
    """One optimizer step.

    Attributes:
        sum_at: Where the gradients are summed.
        buckets: The all-reduces at the start or before clipping, in the order in which they leave.
        windows: The parts of the update, last layer first.
        methods: That of each parameter.
        takes_passengers: Whether other partial sums can travel with the gradients.
    """

    sum_at: SumAt
    buckets: Sequence[Sequence[int]]
    windows: Sequence[Window]
    methods: Sequence[Method]
    takes_passengers: bool


def make_plan(
    parameters: Sequence[Parameter],
    limits: Limits,
    *,
    is_summed: bool = False,
    accumulates: bool = False,
    needs_whole_sums: bool = True,
) -> UpdatePlan:
    """Plans an optimizer step. All replicas must come to the same plan.

    Args:
        parameters: In the model's order.
        limits: The sizes of buckets and windows.
        is_summed: Whether the gradients are those of the whole batch already.
        accumulates: Whether the optimizer adds up several steps' gradients before it updates.
        needs_whole_sums: Whether it clips, or has a rule that may look at whole variables.
    """
    everything = range(len(parameters))
    methods = list(map(_method, parameters))
    has_repeats = len({each.identity for each in parameters}) < len(parameters)
    scatters = Method.SHARDED in methods and not needs_whole_sums
    has_sums = is_summed or any(each.is_summed for each in parameters)
    window = None if has_sums or needs_whole_sums or has_repeats else limits.window
    if is_summed:
        sum_at = SumAt.NOWHERE
    elif needs_whole_sums:
        sum_at = SumAt.CLIPPING if accumulates else SumAt.START
    else:
        sum_at = SumAt.UPDATE if accumulates or scatters or window else SumAt.START

    def bucketed(positions: Sequence[int]) -> list[list[int]]:
        """Last layer first, so that one bucket can leave while the rest is computed."""
        sizes = {i: 0 if parameters[i].is_sparse else parameters[i].nbytes for i in positions}
        left = {i: size for i, size in reversed(sizes.items()) if not parameters[i].is_summed}
        return buckets(left, limits.bucket)

    def planned(positions: Sequence[int]) -> Window:
        reduced = [
            i for i in positions if methods[i] is not Method.SHARDED or parameters[i].is_sparse
        ]
        all_reduces = bucketed(reduced) if sum_at is SumAt.UPDATE else []
        return Window(positions, all_reduces, _passes(parameters, positions))

    sizes = {i: parameters[i].nbytes for i in reversed(everything)}
    parts = [sorted(part) for part in buckets(sizes, window)] if window else [list(everything)]
    return UpdatePlan(
        sum_at,
        bucketed(everything) if sum_at in (SumAt.START, SumAt.CLIPPING) else [],
        list(map(planned, parts)),
        methods,
        takes_passengers=bool(parameters) and not (is_summed or accumulates or scatters),
    )


def _method(parameter: Parameter) -> Method:
    if parameter.has_sharded_slots:
        return Method.SHARDED
    if not parameter.can_fuse:
        return Method.BY_OPTIMIZER
    return Method.ROWS if parameter.is_sparse else Method.FUSED


def _passes(parameters: Sequence[Parameter], positions: Sequence[int]) -> list[list[int]]:
    passes: dict[int, list[int]] = collections.defaultdict(list)
    seen: collections.Counter[Hashable] = collections.Counter()
    for position in positions:
        passes[seen[parameters[position].identity]].append(position)
        seen[parameters[position].identity] += 1
    return list(passes.values())
