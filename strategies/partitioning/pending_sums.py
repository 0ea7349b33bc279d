"""Puts off the all-reduce of partial sums, so that many of them share one exchange."""

import graphlib
from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from strategies.partitioning.global_tensor import GlobalTensor
from tfdist_values import _tf


class PendingSums:
    """The partial sums of one trace that nothing has used yet, and that are likely needed next.

    Args:
        all_reduce: Returns the totals of a replica's tensors.
    """

    def __init__(self, all_reduce: Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]) -> None:
        self._all_reduce = all_reduce
        self._pending: dict[GlobalTensor, None] = {}

    def add(self, partial: GlobalTensor) -> None:
        """Has the next exchange include a partial sum."""
        self._pending[partial] = None

    def discard(self, partial: GlobalTensor) -> None:
        """Leaves a partial sum out of the next exchange, as it has been used without its total."""
        self._pending.pop(partial, None)

    def total(self, partial: GlobalTensor) -> tf.Tensor:
        """Returns the value of a partial sum, with no gradient."""
        with _tf.record.stop_recording():
            if needs_exchange(partial):
                pending, self._pending = [*self._pending, partial], {}
                sources = [each for each in _unresolved(pending) if each.formula is None]
                totals = self._all_reduce([each.local for each in sources])
                for each, total in zip(sources, totals, strict=True):
                    each.whole = total
            for each in _unresolved([partial]):
                assert each.formula is not None
                inputs = [getattr(value, "whole", value) for value in each.formula.inputs]
                each.whole = each.formula.compute(*inputs)
        return partial.whole


def needs_exchange(partial: GlobalTensor) -> bool:
    """Returns whether the value of a partial sum depends on an all-reduce that is still to come."""
    return any(each.formula is None for each in _unresolved([partial]))


def _unresolved(partials: Iterable[GlobalTensor]) -> list[GlobalTensor]:
    """Lists those with no total yet, and the ones that they come from, each after its inputs."""
    inputs: dict[GlobalTensor, list[GlobalTensor]] = {}
    queue = [each for each in partials if each.whole is None]
    for each in queue:
        if each not in inputs:
            given = each.formula.inputs if each.formula else ()
            inputs[each] = [v for v in given if isinstance(v, GlobalTensor) and v.whole is None]
            queue += inputs[each]
    return list(graphlib.TopologicalSorter(inputs).static_order())
