"""What the hooks share: whether they have anything to do, and how they change an object."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from strategies.extended import Extended


def is_ours(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy.extended, Extended)


def is_distributed(strategy: tf.distribute.Strategy) -> bool:
    """Whether `strategy` is ours, and has several replicas."""
    return is_ours(strategy) and strategy.num_replicas_in_sync > 1


@contextlib.contextmanager
def with_attributes(owner: object, **attributes: object) -> Iterator[None]:
    """Sets attributes of an object for a while."""
    previous = {name: vars(owner)[name] for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(previous)
