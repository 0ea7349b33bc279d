"""Keeps layers' state alike on all replicas, and their random streams apart."""

import contextlib
import copy
import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.common.stateless_scope import in_stateless_scope

from strategies import tracing
from strategies.keras_support.optimizers import UPDATING
from strategies.keras_support.ours import one_of_several
from strategies.replicas.context import ReplicaContext
from tfdist_values import MirroredVariable

_STATISTICS = "batch-norm statistics"
_MADE_ON_FIRST_USE = ("global_seed_generator", "object_name_uids")


def moments(original: Callable[..., Any], self: Any, inputs: Any, mask: Any) -> Any:
    replica = one_of_several()
    if replica is None:
        return original(self, inputs, mask)
    if self.synchronized:
        if mask is None:
            return original(self, inputs, mask)
        return _masked_moments(replica, inputs, mask, self._reduction_axes)
    mean, variance = original(self, inputs, mask)
    if replica.is_top_level():
        count = tf.size(inputs) if mask is None else tf.math.count_nonzero(mask)
        _average_afterwards(self, tf.cast(count, tf.float32))
    else:  # The count cannot leave a branch, and a function may not be traced again.
        _average_afterwards(self)
        tracing.remind(lambda _: _average_afterwards(self))
    # An empty replica's are NaN, which would reach the gradients.
    filled = tf.size(inputs) > 0
    return (
        tf.where(filled, mean, tf.cast(self.moving_mean, mean.dtype)),
        tf.where(filled, variance, tf.cast(self.moving_variance, variance.dtype)),
    )


def _masked_moments(replica: ReplicaContext, inputs: Any, mask: Any, axes: list[int]) -> Any:
    """Keras does not synchronise these."""
    keep = tf.broadcast_to(tf.cast(mask, tf.bool)[..., None], tf.shape(inputs))

    def total(values: Any) -> tf.Tensor:
        return tf.reduce_sum(tf.where(keep, values, 0), axes, keepdims=True)

    sums, count = replica.all_reduce("SUM", [total(inputs), total(tf.ones_like(inputs))])
    count += keras.config.epsilon()
    mean = sums / count
    variance = replica.all_reduce("SUM", total(tf.square(inputs - mean))) / count
    return tf.squeeze(mean, axes), tf.squeeze(variance, axes)


def _average_afterwards(layer: Any, weight: Any = 1.0) -> None:
    """Each replica moves its own statistics, and one exchange at the end of the run joins them."""
    if (replica := one_of_several()) is not None:
        touched = replica.notes.setdefault(_STATISTICS, {})
        touched[id(layer)] = (layer, weight)
        replica.at_finish[_STATISTICS] = functools.partial(_average, replica, touched)


def _average(replica: ReplicaContext, touched: dict[int, tuple[Any, tf.Tensor]]) -> None:
    pairs = [
        (variable.value, weight)
        for layer, weight in touched.values()
        for variable in layer.non_trainable_weights
        if isinstance(variable.value, MirroredVariable)
    ]
    # The floor keeps the statistics of a layer that no replica had rows for.
    weights = [tf.cast(tf.maximum(weight, 1e-10), v.dtype) for v, weight in pairs]
    weighted = [variable * weight for (variable, _), weight in zip(pairs, weights, strict=True)]
    sums = replica.reduce("SUM", weighted + weights, _STATISTICS)
    for (variable, _), total, weight in zip(pairs, sums, sums[len(pairs) :], strict=False):
        variable.assign(total / weight, read_value=False)


def add_to_variable(original: Callable[..., Any], self: Any, value: Any) -> Any:
    """Keras assigns `self + value`, whose sum over the replicas holds the old value many times."""
    variable = self._value
    summed = isinstance(variable, MirroredVariable) and variable.aggregation.name == "SUM"
    if not summed or one_of_several() is None or in_stateless_scope():
        return original(self, value)
    write = getattr(variable, original.__name__)
    return write(tf.broadcast_to(tf.cast(value, variable.dtype), variable.shape))


def look_up(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """After a sparse update, TensorFlow would copy the whole table for Keras to take a few rows."""
    table = getattr(self._embeddings, "_value", None) if self.built else None
    replica = one_of_several()
    # XLA has no kernel for it, and a nested function may yet be called from a compiled one.
    uncompiled = (
        replica and replica.is_top_level() and not tf.__internal__.get_enclosing_xla_context()
    )
    if uncompiled and isinstance(table, MirroredVariable) and table.trainable:
        tf.raw_ops.DisableCopyOnRead(resource=table.handle)
    return original(self, *args, **kwargs)


def next_seed(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """The state stays the same everywhere, so it saves and restores on any number of replicas."""
    seed, replica = original(self, *args, **kwargs), one_of_several()
    if replica is None or replica.global_index == 0 or UPDATING in replica.modes:
        return seed
    if replica.is_setting_up():
        return seed
    salt = zlib.crc32(str(replica.global_index).encode()) >> 1
    return tf.bitwise.bitwise_xor(seed, tf.constant([salt, 0], seed.dtype))


def build_for_all_replicas(original: Callable[..., Any], self: Any, *args: Any) -> Any:
    """Only the first replica to call a layer builds it, so what it writes must reach all."""
    replica = None if self.built else one_of_several()
    if replica is None or not tf.executing_eagerly():
        return original(self, *args)
    with replica.in_mode("setting up"):
        return original(self, *args)


def with_own_losses(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Another replica may call the layer between this one's call and its use of `losses`."""
    replica = one_of_several()
    if replica is not None:
        vars(self)["_losses"] = replica.notes.setdefault(("losses", id(self)), [])
    return original(self, *args, **kwargs)


def carry_global_state() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Keras keeps its settings, such as the dtype policy, for each thread."""
    callers = vars(global_state.GLOBAL_STATE_TRACKER)

    @contextlib.contextmanager
    def restored() -> Iterator[None]:
        own = vars(global_state.GLOBAL_STATE_TRACKER)
        own.update({k: copy.copy(v) if isinstance(v, list) else v for k, v in callers.items()})
        yield
        for name in _MADE_ON_FIRST_USE:
            if name in own:
                callers.setdefault(name, own[name])

    return restored
