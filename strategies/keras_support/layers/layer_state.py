"""Keeps the state of layers, such as their seeds and losses, right on every replica."""

import collections
import contextlib
import copy
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.common.stateless_scope import in_stateless_scope

from strategies.keras_support.scope import distributed_replica
from strategies.partitioning import regions
from strategies.partitioning.random import stateful
from strategies.partitioning.view import current_view
from strategies.replicas.context import CallState, ReplicaContext, current_replica
from strategies.runtime import versions
from strategies.runtime.patching import Wrapper
from tfdist_values import DistributedVariable, MirroredVariable

_MADE_ON_FIRST_USE = ("global_seed_generator", "object_name_uids")
# Keras divides an activity regularizer's loss by the batch size only since 3.14.
_ACTIVITY_REDUCTION = "mean" if versions.release(keras.__version__) >= (3, 14) else "sum"


def look_up(original: Wrapper, self: keras.Layer, *args: Any, **kwargs: Any) -> Any:
    """After a sparse update, TensorFlow would copy the whole table for Keras to take a few rows."""
    replica = distributed_replica()
    table = getattr(getattr(self, "_embeddings", None), "_value", None)
    # XLA has no kernel for it, and a nested function may yet be called from a compiled one.
    uncompiled = (
        replica and replica.is_top_level() and not tf.__internal__.get_enclosing_xla_context()
    )
    if uncompiled and isinstance(table, MirroredVariable) and table.trainable:
        tf.raw_ops.DisableCopyOnRead(resource=table.handle)
    return original(self, *args, **kwargs)


def next_seed(
    original: Wrapper, self: keras.random.SeedGenerator, *args: Any, **kwargs: Any
) -> Any:
    """Gives replicas the same seed in a step, and different ones where each has its own batch.

    The state stays the same everywhere, so it saves and restores on any number of replicas.
    """
    replica = current_replica()
    if replica is None or replica.is_setting_up() or in_stateless_scope():
        return original(self, *args, **kwargs)
    stateful.note_generator(self.state._value)
    view = current_view()
    whole = view is not None and not view.draws_apart()
    is_plain = not isinstance(self.state.value, DistributedVariable)
    if view is not None and whole and view.joins_others and is_plain:
        # Made outside the scope, it may differ between workers, and their replicas share it.
        with view.internal():
            own = tf.zeros_like(self.state) if replica.index else original(self, *args, **kwargs)
        return replica.reduce("FIRST", [own], "the seed")[0]
    seed = original(self, *args, **kwargs)
    if whole or replica.global_index == 0 or replica.mode.updating:
        return seed
    salt = zlib.crc32(str(replica.global_index).encode()) >> 1
    return tf.bitwise.bitwise_xor(seed, tf.constant([salt, 0], seed.dtype))


def build_for_all_replicas(original: Wrapper, self: keras.Layer, *args: Any) -> Any:
    """Only the first replica to call a layer builds it, so what it writes must reach all."""
    replica = None if self.built else distributed_replica()
    if replica is None or not tf.executing_eagerly():
        return original(self, *args)
    with replica.in_mode(setting_up=True):
        return original(self, *args)


def expect_activity_losses(layer: keras.Layer, outputs: Any) -> None:
    """Notes that the layer's next losses are Keras's own, one for each output."""
    view = current_view()
    if view is not None and view.region is not None:
        count = sum(map(keras.ops.is_tensor, keras.tree.flatten(outputs)))
        view.replica.state(_Losses).activities_due[id(layer)] = count


def add_loss(original: Wrapper, self: keras.Layer, loss: Any) -> Any:
    """A layer that sees one replica's rows adds a loss of only those."""
    view = current_view()
    if view is not None and (region := view.region) is not None:
        due = view.replica.state(_Losses).activities_due
        with view.setting(reduction=_ACTIVITY_REDUCTION if due[id(self)] else view.reduction):
            loss = regions.map_tensors(lambda value: regions.leave(view, region, value), loss)
        due[id(self)] = max(due[id(self)] - 1, 0)
    return with_own_losses(original, self, loss)


class _Losses(CallState):
    """What one replica's layers have given to `add_loss`."""

    def __init__(self, replica: ReplicaContext) -> None:
        super().__init__(replica)
        self.by_layer: dict[int, list[tf.Tensor]] = collections.defaultdict(list)
        self.activities_due: collections.Counter[int] = collections.Counter()


def with_own_losses(original: Wrapper, self: keras.Layer, *args: Any, **kwargs: Any) -> Any:
    """Another replica may call the layer between this one's call and its use of `losses`."""
    replica = distributed_replica()
    if replica is not None:
        vars(self)["_losses"] = replica.state(_Losses).by_layer[id(self)]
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
