"""Keeps workers that cannot overlap an exchange with computation from waiting for each other.

TensorFlow runs ready operations in an order that differs between workers. With one inter-op thread,
a worker that starts an exchange early then idles, and later makes the others wait while it catches
up. So such a worker finishes each phase of a step before it starts the next.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from strategies.cluster.devices import has_one_thread
from strategies.replicas.context import ReplicaContext
from strategies.runtime import graphs


def after(values: Sequence[Any]) -> contextlib.AbstractContextManager[object]:
    """Makes the operations that are traced inside wait for all `values` but None."""
    if tf.executing_eagerly():
        return contextlib.nullcontext()
    return tf.control_dependencies([tf.group([each for each in values if each is not None])])


def next_phase(
    replica: ReplicaContext, values: Sequence[Any]
) -> contextlib.AbstractContextManager[object]:
    """Makes later operations wait for `values`, if this worker has peers and one compute thread.

    It could not overlap computing with an exchange anyway, and a fixed order keeps the workers in
    step.
    """
    in_phases = replica.communicator.workers.size > 1 and has_one_thread(replica.device)
    return after(values) if in_phases else contextlib.nullcontext()


def keep_backward_order(replica: ReplicaContext, gradients: Sequence[Any]) -> None:
    """Makes each exchange of a backward pass wait for the costly operations traced before it.

    A kernel's gradient is not needed by the next batch norm's exchange. With one compute thread,
    one worker would otherwise compute it before that exchange, and another after.
    """
    if tf.executing_eagerly() or replica.communicator.workers.size == 1:
        return
    if not has_one_thread(replica.device):
        return
    graph = tf.compat.v1.get_default_graph()
    needed, awaited = set[tf.Operation](), set[tf.Operation]()
    graphs.add_ancestors(needed, graphs.producers(gradients, graph))
    pending: list[tf.Operation] = []
    for op in graph.get_operations():
        if op in needed and ("MatMul" in op.type or "Backprop" in op.type):
            pending.append(op)
        elif op in needed and op.type == "PyFunc":
            graphs.add_ancestors(awaited, [op])
            op._add_control_inputs([each for each in pending if each not in awaited])
            pending.clear()
