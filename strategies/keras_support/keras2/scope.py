"""Tells a hook whether it has anything to do."""

import tensorflow as tf

from strategies.extended import Extended


def is_ours(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy.extended, Extended)


def is_distributed(strategy: tf.distribute.Strategy) -> bool:
    """Whether `strategy` is ours, and has several replicas."""
    return is_ours(strategy) and strategy.extended._num_replicas_in_sync > 1
