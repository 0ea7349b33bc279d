"""Reads the metrics of all replicas between steps."""

from typing import Any

import keras
from keras.src.backend.common.stateless_scope import in_stateless_scope

from strategies.keras_support.scope import workers_of
from strategies.keras_support.variables import group_of, summed_on_read
from strategies.replicas.context import in_run
from strategies.runtime.patching import Wrapper


def spread_variables(model: keras.Model) -> list[Any]:
    return summed_on_read([variable for metric in model.metrics for variable in metric.variables])


def all_results(original: Wrapper, model: keras.Model) -> Any:
    """Reads all metrics in one exchange, not one for each variable."""
    if workers_of(model) is None or in_stateless_scope() or in_run():
        return original(model)
    group = group_of(model)
    variables = [v for v in spread_variables(model) if v._value._group is group]
    totals = group.read_totals([variable._value for variable in variables])
    mapping = list(zip(variables, totals, strict=True))
    with keras.StatelessScope(mapping, initialize_variables=False):
        return original(model)
