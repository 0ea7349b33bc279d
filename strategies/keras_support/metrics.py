"""Gives every worker the logs of the whole batch."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.stateless_scope import in_stateless_scope

from strategies import tracing
from strategies.cross_device import parcel
from strategies.keras_support.losses import is_float_scalar, whole_and_share
from strategies.keras_support.ours import extended_of
from strategies.keras_support.step import Step, current_step
from tfdist_values import SyncOnReadVariable


def summed_on_read(variables: Sequence[Any]) -> list[Any]:
    """The Keras variables among these whose value is spread over the replicas."""
    spread = (v for v in variables if isinstance(v._value, SyncOnReadVariable))
    readable = (v for v in spread if v._value.aggregation != tf.VariableAggregation.NONE)
    return list({id(variable): variable for variable in readable}.values())


def all_results(original: Callable[..., Any], model: Any) -> Any:
    """Reads all metrics in one exchange, not one for each variable."""
    extended = extended_of(model)
    in_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
    if extended is None or in_stateless_scope() or (in_replica and current_step() is None):
        return original(model)
    with _reading_totals(extended, model.metrics):
        return _declared(original(model))


def watch_results() -> None:
    """Wraps `result` in every metric class, since each has its own and none calls the base's."""
    classes = [keras.metrics.Metric]
    for kind in classes:
        classes += kind.__subclasses__()
        if "result" in vars(kind) and not hasattr(kind.result, "_tfdist_wrapped"):
            kind.result = _with_totals(kind.result)


def _with_totals(result: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(result)
    def wrapped(metric: Any, *args: Any, **kwargs: Any) -> Any:
        step = current_step()
        if step is None or in_stateless_scope() or tracing.in_control_flow():
            return result(metric, *args, **kwargs)
        with _reading_totals(step.replica.strategy.extended, [metric]):
            return _declared(result(metric, *args, **kwargs))

    vars(wrapped)["_tfdist_wrapped"] = True
    return wrapped


def _reading_totals(extended: Any, metrics: Sequence[Any]) -> contextlib.AbstractContextManager:
    """Makes the metrics' variables read as their totals over all replicas."""
    step, wanted = current_step(), _spread_variables(metrics)
    known = step.unchanged_totals() if step else {}
    if any(id(variable) not in known for variable in wanted):
        # A custom step asks for one result after another, so fetch the others too.
        fetched = _spread_variables([*metrics, *(step.model.metrics if step else ())])
        totals = extended._variables.group.read_totals([variable._value for variable in fetched])
        known = dict(zip(map(id, fetched), totals, strict=True))
        if step:
            step.keep_totals(known)
    mapping = [(variable, known[id(variable)]) for variable in wanted]
    return keras.StatelessScope(mapping, initialize_variables=False)


def _spread_variables(metrics: Sequence[Any]) -> list[Any]:
    return summed_on_read([variable for metric in metrics for variable in metric.variables])


def _declared(results: Any) -> Any:
    if step := current_step():
        for result in tf.nest.flatten(results):
            step.terms.declare(result, "whole")
    return results


def update_mean(
    original: Callable[..., Any], self: Any, values: Any, sample_weight: Any = None
) -> Any:
    """A scalar stands for the whole batch, of which this replica saw only a part."""
    step = current_step()
    one_weight = sample_weight is None or tf.convert_to_tensor(sample_weight).shape.rank == 0
    if step is None or not is_float_scalar(values) or not one_weight or step.terms.is_whole(values):
        return original(self, values, sample_weight)
    whole, share = whole_and_share(step, values, as_loss=False)
    fraction = tf.cast(step.fraction(), values.dtype)
    value = 0 if whole is None else whole
    if share is not None:
        value += tf.math.divide_no_nan(share, fraction)
    return original(self, value, fraction if sample_weight is None else sample_weight)


def whole_logs(step: Step, logs: Any) -> Any:
    """Combines, in one exchange, whatever a custom step logs beside its metrics' results."""
    leaves = tf.nest.flatten(logs)
    packed, wholes = parcel.Parcel("logs"), {}
    for position, leaf in enumerate(leaves):
        if leaf is None or step.terms.is_whole(leaf):
            continue
        whole, share, op = None, tf.convert_to_tensor(leaf), "FIRST"
        if is_float_scalar(share):
            (whole, share), op = whole_and_share(step, share, as_loss=False), "SUM"
        elif share.dtype.is_floating:
            op = "MEAN"
        if share is None:
            leaves[position] = whole
        else:
            wholes[position] = whole
            parcel.add_dense(packed, op, share, step.replica.num_replicas_in_sync)
    totals = step.replica.exchange(packed) if wholes else []
    for (position, whole), total in zip(wholes.items(), totals, strict=True):
        leaves[position] = total if whole is None else whole + total
    return tf.nest.pack_sequence_as(logs, leaves)
