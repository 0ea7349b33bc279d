"""Tells a hook whether the model or the code in progress is under one of our strategies."""

import contextlib

import keras
import tensorflow as tf

from strategies.collectives.communicator import Communicator
from strategies.collectives.host import Workers
from strategies.replicas.context import ReplicaContext, current_replica


def communicator_of(strategy: tf.distribute.Strategy | None) -> Communicator | None:
    """The replicas of a strategy, if it is one of ours."""
    found = getattr(getattr(strategy, "extended", None), "_communicator", None)
    return found if isinstance(found, Communicator) else None


def workers_of(model: keras.Model) -> Workers | None:
    """The workers of a model's strategy, if it is one of ours."""
    communicator = communicator_of(getattr(model, "distribute_strategy", None))
    return None if communicator is None else communicator.workers


def distributed_replica() -> ReplicaContext | None:
    """The replica in progress, if it is ours and has others to agree with."""
    replica = current_replica()
    return replica if replica is not None and replica.count > 1 else None


def in_scope(strategy: tf.distribute.Strategy) -> contextlib.AbstractContextManager[object]:
    """Enters the strategy's scope, unless the code is in one already."""
    return contextlib.nullcontext() if tf.distribute.has_strategy() else strategy.scope()


def is_keras(value: object) -> bool:
    """Whether a class or function is Keras's own, and not a user's."""
    return getattr(value, "__module__", "").startswith("keras.src.")
