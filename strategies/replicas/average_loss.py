"""Makes `tf.nn.compute_average_loss` divide by the rows of the whole batch."""

import operator
from typing import Any

import tensorflow as tf

from strategies.replicas import count
from strategies.replicas.context import current_replica
from strategies.runtime.patching import Patch, Wrapper
from tfdist_values import _tf


def patches() -> list[Patch]:
    """Returns the patches that are to be set while the replicas run."""
    found = [Patch.inside(tf.nn.compute_average_loss, _average_loss)]
    if hasattr(_tf.nn_impl_distribute, "_get_num_replicas_in_sync"):
        found.append(Patch(_tf.nn_impl_distribute, "_get_num_replicas_in_sync", _plain_count))
    return found


def _plain_count(_: Wrapper) -> int:
    """Returns the replica count as the Python integer that TensorFlow 2.22's losses require."""
    return operator.index(count.current(tf.distribute.get_strategy().num_replicas_in_sync))


def _average_loss(
    original: Wrapper,
    per_example_loss: Any,
    sample_weight: Any = None,
    global_batch_size: Any = None,
) -> tf.Tensor:
    """Counts the rows in `strategy.run`. TensorFlow would take all shares to be equal."""
    replica = current_replica()
    has_own_rows = replica is not None and replica.view is None and not replica.is_setting_up()
    if replica is not None and has_own_rows and global_batch_size is None and replica.count > 1:
        per_example_loss = tf.convert_to_tensor(per_example_loss)
        if per_example_loss.shape.rank != 0:  # TensorFlow has its own error for a scalar.
            rows = tf.shape(per_example_loss, tf.int64)[0]
            (global_batch_size,) = replica.reduce("SUM", [rows], "loss count")
    return original(per_example_loss, sample_weight, global_batch_size)
