"""Where the calling code runs: in which replica, update or TPU computation."""

from typing import Any

import tensorflow as tf

from tfdist_values import _tf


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


def wants_totals() -> bool:
    """Whether a replica has asked to read sync-on-read variables whole, as Keras 2's metrics do."""
    return (
        _tf.distribute_lib.in_variable_sync_on_read_context()
        and tf.distribute.has_strategy()
        and not tf.distribute.in_cross_replica_context()
        and not in_update()
    )


def saving_every_copy() -> bool:
    """Whether a SavedModel is being written with `EXPAND_DISTRIBUTED_VARIABLES`."""
    if not _tf.save_context.in_save_context():
        return False
    policy = _tf.save_context.get_save_options().experimental_variable_policy
    return policy == tf.saved_model.experimental.VariablePolicy.EXPAND_DISTRIBUTED_VARIABLES


def saving_one_copy() -> bool:
    """Whether a SavedModel is being written in which each variable is a plain one."""
    return _tf.save_context.in_save_context() and not saving_every_copy()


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
