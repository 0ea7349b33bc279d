"""Keras variables whose values are distributed."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.stateless_scope import in_stateless_scope

from strategies.keras_support import sharded_weights
from strategies.keras_support.scope import communicator_of, distributed_replica
from strategies.partitioning.view import current_view
from strategies.runtime.patching import Wrapper, override, setting
from strategies.variables.group import VariableGroup
from tfdist_values import MirroredVariable, SyncOnReadVariable


def initialize(original: Wrapper, self: keras.Variable, value: Any) -> None:
    """Creates the `tf.Variable` behind a Keras variable."""
    if communicator_of(tf.distribute.get_strategy()) is None:
        return original(self, value)
    # Each replica accumulates its own gradients, unless it has a shard of their sum.
    if self.name.endswith("_gradient_accumulator") and not _will_be_sharded(self):
        self._synchronization, self._aggregation = "on_read", "sum"
    original(self, value)
    sharded_weights.attach(self)
    if isinstance(self._value, MirroredVariable) and self.aggregation == "sum":
        override(self, "assign_add", _add)
        override(self, "assign_sub", _add)


def _will_be_sharded(variable: keras.Variable) -> bool:
    sharder = tf.distribute.get_strategy().extended._variables.sharder
    return sharder is not None and sharder.wants(tf.TensorSpec(variable.shape, variable.dtype), {})


def _add(original: Wrapper, self: keras.Variable, value: Any) -> Any:
    """Sums the replicas' changes. Keras assigns `self + value`, whose sum has `self` many times."""
    whole = (view := current_view()) is not None and view.region is None
    if whole or distributed_replica() is None or in_stateless_scope():
        return original(self, value)
    variable = self._value
    write = getattr(variable, original.__name__)
    return write(tf.broadcast_to(tf.cast(value, variable.dtype), variable.shape))


def summed_on_read(variables: Iterable[keras.Variable]) -> list[keras.Variable]:
    """Those among the variables whose value is spread over the replicas."""
    spread = (v for v in variables if isinstance(v._value, SyncOnReadVariable))
    readable = (v for v in spread if v._value.aggregation != tf.VariableAggregation.NONE)
    return list({id(variable): variable for variable in readable}.values())


def group_of(model: keras.Model) -> VariableGroup:
    """What reads the spread variables of a model under one of our strategies."""
    return model.distribute_strategy.extended._variables.group


@contextlib.contextmanager
def holding(variables: Sequence[keras.Variable], tensors: Sequence[tf.Tensor]) -> Iterator[None]:
    """Makes Keras variables read as these tensors for a while."""
    with contextlib.ExitStack() as stack:
        for variable, tensor in zip(variables, tensors, strict=True):
            stack.enter_context(setting(variable, _value=tensor))
        yield
