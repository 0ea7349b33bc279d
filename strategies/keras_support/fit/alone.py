"""Lets one worker call `predict` or `evaluate` while the others do something else."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from strategies.keras_support.fit import metrics
from tfdist_values._group import LocalGroup

_state = threading.local()


def is_alone() -> bool:
    return getattr(_state, "kept", None) is not None


@contextlib.contextmanager
def working_alone() -> Iterator[None]:
    """Every local replica then runs whole batches, and nothing is exchanged."""
    kept: dict[int, tuple[Any, ...]] = {}
    previous, _state.kept = getattr(_state, "kept", None), kept
    try:
        yield
    finally:
        _state.kept = previous
        for variable, group, aggregation, parts in kept.values():
            variable._group, variable._aggregation = group, aggregation
            for component, part in zip(variable.values, parts, strict=True):
                component.assign(part)


def keep_metrics_local(model: keras.Model, is_new: bool = False) -> None:
    """Until the work alone ends, each metric's value is its first copy. Then it is as before."""
    for variable in (v._value for v in metrics.spread_variables(model)):
        if id(variable) not in _state.kept:
            parts = [tf.zeros_like(c) if is_new else c.read_value() for c in variable.values]
            _state.kept[id(variable)] = (variable, variable._group, variable.aggregation, parts)
            variable._group = LocalGroup(len(parts))
            variable._aggregation = tf.VariableAggregation.ONLY_FIRST_REPLICA
