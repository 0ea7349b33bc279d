"""Where the calling code runs: in which replica, update or TPU computation."""

from typing import Any

import tensorflow as tf

from tfdist_values import _tf
from tfdist_values._autograph import unconverted


@unconverted
def current_replica() -> int | None:
    """The local index of the update in progress, else of the replica in progress, else None."""
    update = _tf.distribute_lib.get_update_replica_id()
    # The default strategy stores the variable here, not an index.
    if isinstance(update, int):
        return update
    context = tf.distribute.get_replica_context()
    if context is None or context.strategy is _tf.distribute_lib._get_default_strategy():
        return None
    replica = context._replica_id
    # On a TPU one trace serves every replica, and the id is a tensor.
    return replica if isinstance(replica, int) else None


def in_update() -> bool:
    """Whether `extended.update` is running its function for one component."""
    return isinstance(_tf.distribute_lib.get_update_replica_id(), int)


def enclosing_tpu_context() -> Any:
    """The replicated TPU computation being traced, seen through nested functions, or None."""
    if tf.executing_eagerly():
        return None
    graph = _tf.ops.get_default_graph()
    while graph is not None:
        context = graph._get_control_flow_context()
        while context is not None:
            if hasattr(context, "get_replicated_var_handle"):
                return context
            context = context.outer_context
        graph = getattr(graph, "outer_graph", None)
    return None
