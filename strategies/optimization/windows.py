"""Bounds the memory of a large model's gradients, by updating it a window of variables at a time.

Left to itself, TensorFlow finishes the backward pass long before the first sums arrive, and so
holds all gradients at once. Here it goes on only as earlier windows have been updated.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from strategies.cluster.devices import has_one_thread
from strategies.replicas.context import ReplicaContext
from strategies.runtime import graphs

_WINDOW_BYTES = 32 << 20
# Run early, these let go of an activation.
_SHAPES = ("Rank", "Shape", "ShapeN", "Size")


def size(replica: ReplicaContext, total_bytes: int) -> int | None:
    """Returns the bytes in a window, or None for no windows. All workers decide alike.

    A graph does not show that a worker's replicas wait for each other, so with several, a delay
    could be for ever. GPUs are left to work ahead of the host. With backups, no variable may be
    written while an exchange can still fail.
    """
    communicator = replica.communicator
    one_each = communicator.num_replicas == communicator.workers.size
    is_traced = tf.compat.v1.get_default_graph().building_function and not tf.executing_eagerly()
    if not (is_traced and one_each) or communicator.has_device_collectives:
        return None
    limit = _limit(replica)
    return limit if total_bytes > 2 * limit and not communicator.workers.rollback.is_used else None


def in_turn(replica: ReplicaContext, windows: Sequence[Sequence[Any]]) -> Iterator[None]:
    """Yields once for each window of gradients. Trace its update before taking the next.

    No cycle can form: nothing is delayed that an earlier operation with an effect needs, and
    TensorFlow keeps such operations in the order in which they were traced.
    """
    if len(windows) == 1:
        yield
        return
    graph = tf.compat.v1.get_default_graph()
    # With a second thread, one window is computed while the one before it travels.
    ahead = 1 if has_one_thread(replica.device) else 2
    needed: set[tf.Operation] = set()
    finished: list[tf.Operation] = []
    start = 0
    for gradients in windows:
        graphs.add_ancestors(needed, filter(graphs.may_have_effect, graph.get_operations()[start:]))
        own = graphs.add_ancestors(needed, graphs.producers(gradients, graph))
        graphs.add_ancestors(needed, _joined_with(own))
        if len(finished) >= ahead:
            _delay(own, until=finished[-ahead])
        start = graph.num_operations()
        yield
        finished.append(tf.group(graphs.writes_since(graph, start)))


def _limit(replica: ReplicaContext) -> int:
    return max(_WINDOW_BYTES, replica.communicator.bytes_per_pack)


def _joined_with(operations: Sequence[tf.Operation]) -> list[tf.Operation]:
    """Returns the kernels' gradients that oneDNN computes in one operation with a bias's.

    If a later window delayed one of them, the graph would have a cycle.
    """
    biases = (op for op in operations if op.type == "BiasAddGrad")
    siblings = (each for op in biases for each in op.inputs[0].consumers())
    return [op for op in siblings if op.type == "Conv2DBackpropFilter"]


def _delay(operations: Sequence[tf.Operation], until: tf.Operation) -> None:
    """Adds an edge to only the first of each chain, as Grappler fuses no operation that has one."""
    delayed = {op for op in operations if op.inputs and op.type not in _SHAPES}
    for op in operations:
        if op in delayed and delayed.isdisjoint(tensor.op for tensor in op.inputs):
            op._add_control_input(until)
