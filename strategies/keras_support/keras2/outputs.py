"""Combines what the replicas' steps return, so that every worker sees the whole batch's."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from strategies.keras_support.keras2.scope import is_distributed
from tfdist_values import PerReplica

_MARK = "tfdist_metric_result"
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")


def result_wrapper(original: Callable[..., Any], result_fn: Callable[..., Any]) -> Any:
    """Marks the results of a metric made in our scope: they cover all replicas already."""
    result = original(result_fn)
    if not is_distributed(tf.distribute.get_strategy()):
        return result

    @functools.wraps(result)
    def marked_result(*args: Any) -> Any:
        return tf.nest.map_structure(_marked, result(*args))

    return marked_result


def _marked(tensor: tf.Tensor) -> tf.Tensor:
    if not tf.executing_eagerly():
        return tf.identity(tensor, name=_MARK)
    setattr(tensor, _MARK, True)
    return tensor


def _is_metric_result(tensor: Any) -> bool:
    """Follows a symbolic tensor into a step that is a `tf.function` of its own."""
    while tf.is_symbolic_tensor(tensor):
        op = tensor.op
        if op.name.rpartition("/")[2].startswith(_MARK):
            return True
        if op.type == "Identity":
            tensor = op.inputs[0]
        elif op.type in _CALLS and (body := op.graph._get_function(op.get_attr("f").name).graph):
            tensor = body.outputs[tensor.value_index]
        else:
            return False
    return getattr(tensor, _MARK, False)


def reduce_per_replica(
    original: Callable[..., Any], values: Any, strategy: tf.distribute.Strategy, reduction: str
) -> Any:
    """Reduces over all workers. Keras would leave the others out, and sum metrics' results."""
    if not is_distributed(strategy) or reduction not in ("auto", "sum", "first", "concat"):
        return original(values, strategy, reduction)
    leaves = tf.nest.flatten(values)
    parts = [leaf.values if isinstance(leaf, PerReplica) else (leaf,) for leaf in leaves]
    results = [own[0] for own in parts]
    differing = {
        position: own
        for position, own in enumerate(parts)
        if len(own) == len(strategy.extended.worker_devices)
        and tf.is_tensor(own[0])
        and not isinstance(own[0], tf.Variable)
        and (reduction == "concat" or not _is_metric_result(own[0]))
    }
    if differing:
        combined = _combine(strategy, reduction, list(differing.values()))
        for position, value in zip(differing, combined, strict=True):
            results[position] = value
    return tf.nest.pack_sequence_as(values, results)


def _combine(
    strategy: tf.distribute.Strategy, reduction: str, by_leaf: list[tuple[tf.Tensor, ...]]
) -> list[tf.Tensor]:
    if reduction == "concat":
        rows = [PerReplica(p[None] if p.shape.rank == 0 else p for p in own) for own in by_leaf]
        return strategy.gather(rows, axis=0)
    if reduction == "first":
        firsts = [PerReplica([own[0][None]] * len(own)) for own in by_leaf]
        return [stacked[0] for stacked in strategy.gather(firsts, axis=0)]
    return strategy.reduce("SUM", list(map(PerReplica, by_leaf)), axis=None)
