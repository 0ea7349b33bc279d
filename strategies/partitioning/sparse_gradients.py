"""Keeps a sparse gradient from being listed once for each replica.

If every replica runs a lookup whole, each holds 1/N of its gradient, with the same indices. The
sum of those is right, but Adam and others square the entries before they add those of one row. So
the first replica reports the whole entries, and the others report none.
"""

from typing import Any

import tensorflow as tf

from strategies.partitioning.effects import calls_functions
from strategies.partitioning.global_tensor import Origin
from strategies.partitioning.view import GlobalView
from tfdist_values import _tf


def may_look_up(definition: Any) -> bool:
    """Returns whether operations with this definition may have sparse gradients."""
    has_indices = any(argument.name == "indices" for argument in definition.input_arg)
    return has_indices or calls_functions(definition)


def reported_once(view: GlobalView, tensor: tf.Tensor) -> tf.Tensor:
    """Returns what a tape is to record in the place of an input of such an operation.

    If that is another tensor, the operation's outputs must be marked `Origin.TOTAL`, so that their
    gradients are the same on all replicas.
    """
    is_table = tensor.dtype == tf.resource or (tensor.dtype.is_floating and tensor.shape.rank != 0)
    is_weights = view.lineage(tensor).origin is Origin.WEIGHTS and not view.own_batches
    if not (is_table and is_weights and _tf.record.should_record_backprop([tensor])):
        return tensor
    replica = view.replica

    def backward(grad: Any) -> list[Any]:
        if not isinstance(grad, tf.IndexedSlices):
            return [grad]
        values = tf.convert_to_tensor(grad.values) * replica.count
        kept = slice(None if replica.global_index == 0 else 0)
        return [tf.IndexedSlices(values[kept], grad.indices[kept], grad.dense_shape)]

    with _tf.record.stop_recording():
        alias = tf.identity(tensor)
    _tf.record.record_operation("tfdist", [alias], [tensor], backward)
    return alias
