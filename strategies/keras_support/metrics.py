"""Reads the metrics of all replicas between steps."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.stateless_scope import in_stateless_scope

from strategies.keras_support.scope import extended_of
from tfdist_values import SyncOnReadVariable


def summed_on_read(variables: Sequence[Any]) -> list[Any]:
    """The Keras variables among these whose value is spread over the replicas."""
    spread = (v for v in variables if isinstance(v._value, SyncOnReadVariable))
    readable = (v for v in spread if v._value.aggregation != tf.VariableAggregation.NONE)
    return list({id(variable): variable for variable in readable}.values())


def spread_variables(model: Any) -> list[Any]:
    return summed_on_read([variable for metric in model.metrics for variable in metric.variables])


def all_results(original: Callable[..., Any], model: Any) -> Any:
    """Reads all metrics in one exchange, not one for each variable."""
    extended = extended_of(model)
    in_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
    if extended is None or in_stateless_scope() or in_replica:
        return original(model)
    group = extended._variables.group
    variables = [v for v in spread_variables(model) if v._value._group is group]
    totals = group.read_totals([variable._value for variable in variables])
    mapping = list(zip(variables, totals, strict=True))
    with keras.StatelessScope(mapping, initialize_variables=False):
        return original(model)
