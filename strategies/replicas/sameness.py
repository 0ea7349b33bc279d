"""Checks, outside `strategy.run`, that all replicas hold the same numbers."""

from collections.abc import Sequence

import tensorflow as tf

from strategies.collectives import request
from strategies.collectives.communicator import Communicator


def require_same(
    communicator: Communicator,
    name: str,
    by_replica: Sequence[tf.Tensor],
    problem: str,
    tolerance: float | None = None,
) -> list[tf.Operation]:
    """Raises on all workers unless the replicas' vectors agree. It is a collective.

    Args:
        communicator: The replicas.
        name: What messages call the exchange.
        by_replica: A vector for each of this worker's replicas.
        problem: The message of the error: a `ValueError`, or in a graph a failed assertion.
        tolerance: By what part of the first entry each entry may differ. One that is not
            finite then passes.

    Returns:
        In a graph, the operations that must run before anything that relies on the check.
    """
    asked = [request.stacking([vector[None]], name) for vector in by_replica]
    (rows,) = asked[0].open(communicator.across_replicas(asked)[0])
    with tf.device(communicator.workers.host):
        if tolerance is None:
            differs = rows != rows[0]
        else:
            differs = abs(rows - rows[0]) > tolerance * abs(rows[0, 0])
        is_same = tf.logical_not(tf.reduce_any(differs))
        if not tf.executing_eagerly():
            return [tf.raw_ops.Assert(condition=is_same, data=[tf.constant(problem)])]
    if not is_same:
        raise ValueError(problem)
    return []
