"""`redistribute`, which converts tensors from one placement to another, and its gradients.

The gradient of a replicated tensor is the sum of the replicas' gradients of it. The result of an
all-gather or an all-reduce gets the same gradient on every replica, as long as it reaches a
replica's own rows only through `for_local_use`. So neither needs an exchange in the backward pass.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from strategies.collectives import request
from strategies.placement.partition import Partition, zero_unless
from strategies.placement.placements import Partial, Placement, Replicate, Shard
from strategies.replicas.context import ReplicaContext
from strategies.replicas.gradients import is_recorded
from tfdist_values import _tf


def redistribute(
    replica: ReplicaContext,
    values: Sequence[Any],
    source: Placement,
    target: Placement,
    name: str = "",
    *,
    is_gradient: bool = False,
    results: Sequence[tf.Tensor] | None = None,
) -> list[Any]:
    """Converts this replica's parts of some tensors to another placement, in one exchange at most.

    | From      | To               | Exchange       |
    | --------- | ---------------- | -------------- |
    | Shard     | Replicate        | all-gather     |
    | Partial   | Replicate        | all-reduce     |
    | Partial   | Shard            | reduce-scatter |
    | Replicate | Shard or Partial | none           |

    Args:
        replica: The replica in progress. All replicas must make the same call.
        values: Its parts of the tensors.
        source: Their placement.
        target: The placement of the results. A reduce-scatter takes one row for each replica.
        name: What messages and the profiler call the exchange.
        is_gradient: Whether the values are an optimizer's gradients, which may be compressed.
        results: What an earlier call with these values has returned. No exchange is made then,
            and only the tapes that are active now learn of the conversion.
    """
    backward: Callable[[tf.Tensor], tf.Tensor]
    match source, target:
        case _ if source == target or not values:
            return list(values)
        case Replicate(), Shard(axis, partition):
            return [partition.own(value, axis) for value in values]
        case Replicate(), Partial():
            return [zero_unless(replica.global_index == 0, value) for value in values]
        case Partial(), Replicate():
            asked = request.reduction("SUM", values, replica.count, name)
            backward = functools.partial(_gradient_of_sum, replica)
        case Shard(axis, partition), Replicate():
            if partition.uneven_widths or partition.rows is None:
                return [partition.gather_any(value, axis) for value in values]
            asked = _gathering(values, axis, partition, name)
            backward = functools.partial(_gradient_of_gather, partition, axis)
        case Partial(), Shard(0, partition) if partition.is_one_row_each:
            asked = request.scattering(values, name)
            backward = _no_gradient
        case _:
            raise NotImplementedError(f"There is no conversion from {source} to {target}.")
    asked.is_gradient = is_gradient
    results = replica.exchange(asked) if results is None else results
    pairs = zip(values, results, strict=True)
    return [with_gradient(replica, value, result, backward) for value, result in pairs]


def for_local_use(replica: ReplicaContext, whole: tf.Tensor) -> tf.Tensor:
    """Returns a replicated tensor for each replica to combine with its own rows.

    Each replica then computes another gradient of it, so the backward pass all-reduces those.
    """
    if not is_recorded(whole):
        return whole
    name = replica.gradient_name("a value of the whole batch")

    def mean(grad: tf.Tensor) -> tf.Tensor:
        return redistribute(replica, [grad], Partial(), Replicate(), name)[0] / replica.count

    return with_gradient(replica, whole, whole, mean)


def with_gradient(
    replica: ReplicaContext, source: Any, value: Any, backward: Callable[[tf.Tensor], tf.Tensor]
) -> Any:
    """Returns `value`, whose gradient the active tapes send to `source` through `backward`."""
    if not is_recorded(source):
        return value
    order = replica.backward_order
    return order.record([source], [value], lambda grad: [backward(tf.convert_to_tensor(grad))])[0]


def _gathering(
    values: Sequence[tf.Tensor], axis: int, partition: Partition, name: str
) -> request.Request:
    if partition.is_one_row_each and axis == 0:  # Equal parts need no exchange of their lengths.
        return request.stacking(values, name)
    with _tf.record.stop_recording():
        return request.gathering([partition.without_copy(v, axis) for v in values], axis, name)


def _gradient_of_sum(replica: ReplicaContext, grad: tf.Tensor) -> tf.Tensor:
    return for_local_use(replica, grad) * replica.count


def _gradient_of_gather(partition: Partition, axis: int, grad: tf.Tensor) -> tf.Tensor:
    own = partition.own(for_local_use(partition.replica, grad), axis)
    return zero_unless(partition.has_rows, own * partition.replica.count)


def _no_gradient(grad: tf.Tensor) -> tf.Tensor:
    raise NotImplementedError("Only the optimizer reduce-scatters, and its update has no gradient.")
