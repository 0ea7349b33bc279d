"""Gives seeds to the shuffles that have none, so that another worker or run can repeat them."""

import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from strategies.inputs import stages
from strategies.inputs.rewriting import copies, shuffles


def seeded(
    datasets: Sequence[tf.data.Dataset], seed: int, anew: bool = False, lasting: bool = True
) -> list[tf.data.Dataset]:
    """Returns the datasets with a seed in each shuffle that has none, and in a deterministic order.

    A stage that cannot be copied stays as it is, with all before it. So does a shuffle that splits
    the rows for good, as another dataset may take the rest.

    Args:
        datasets: Any datasets, which may share stages. They are not changed.
        seed: What the new seeds follow from. Backups hold it, so that rule must not change.
        anew: Whether seeded shuffles start again from their first orders too.
        lasting: Whether to change the orders that outlast a pass, which are also those in caches.
    """
    later, kept = stages.later_kinds(*datasets), set[int]()
    for stage in stages.walk(*datasets):
        is_free = stages.has_seeds(stage) and not stages.is_seeded(stage)
        lasts = is_free and (not stages.reshuffles(stage) or "Cache" in later[id(stage)])
        splits = stages.kind(stage) == "Shuffle" and stages.splits(later[id(stage)])
        if (
            (lasts and (splits or not lasting))
            or (stages.kind(stage) == "Cache" and not lasting)
            or not copies.can_copy(stage)
            or stages.is_filled(stages.cache_file(stage))
        ):
            kept.update(map(id, stages.walk(stage)))
    serials = itertools.count(1)

    def change(stage: Any, inputs: list[Any]) -> Any:
        if id(stage) in kept:
            return stage
        if stages.has_seeds(stage) and (anew or not stages.is_seeded(stage)):
            if stages.is_seeded(stage):
                result = copies.copy(stage, inputs)
            else:
                result = shuffles.with_seeds(stage, inputs, (seed, next(serials)))
            shuffles.Orders.of(result, is_unread=True)
            return result
        is_loose = lasting and getattr(stage, "_deterministic", None) == "false"
        return copies.copy(stage, inputs) if is_loose else None

    return [
        copies.in_order(result) if lasting and result.options().deterministic is False else result
        for result in copies.rewrite(datasets, change)
    ]
