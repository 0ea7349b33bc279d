"""Feeds `fit`, `evaluate` and `predict`."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from strategies.inputs import dataset as inputs
from strategies.keras_support import steps
from strategies.keras_support.optimizers import in_scope
from strategies.keras_support.ours import extended_of
from tfdist_values import DistributedVariable


def compile_in_scope(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """A model that was made in the scope may be compiled, or compiled again, outside it."""
    if extended_of(self) is None:
        return original(self, *args, **kwargs)
    strategy = self.distribute_strategy
    with in_scope(strategy):
        for given in keras.tree.flatten((args, kwargs)):
            if isinstance(given, (keras.optimizers.Optimizer, keras.metrics.Metric)):
                _adopt(given, strategy)
        return original(self, *args, **kwargs)


def _adopt(owner: Any, strategy: tf.distribute.Strategy) -> None:
    """Gives an optimizer or a metric from outside the scope variables on every replica."""
    if isinstance(owner, keras.optimizers.Optimizer):
        if owner.built:
            return  # Its slots belong to other variables, which its first step will say.
        owner._distribution_strategy = strategy
        if hasattr(owner, "inner_optimizer"):
            _adopt(owner.inner_optimizer, strategy)
    for variable in owner.variables:
        if not isinstance(variable.value, DistributedVariable):
            variable._initialize(tf.convert_to_tensor(variable.value))


def skip_early_build(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras would read a batch for its shapes, and drop it. One device builds in the first step."""
    return original(self, *args, **kwargs) if extended_of(self) is None else None


def is_dataset(original: Callable[..., Any], x: Any) -> bool:
    return isinstance(x, inputs.DistributedDataset) or original(x)


def count_steps(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> None:
    """Keras counts a dataset's batches, but a worker's own dataset makes more steps than that."""
    original(self, *args, **kwargs)
    shared, adapter = self._distributed_dataset, self.data_adapter
    if not isinstance(shared, inputs.DistributedDataset):
        return
    if hasattr(adapter, "_dataset"):
        adapter._dataset = shared
        self._num_batches = adapter.num_batches
    elif self._num_batches:  # Keras never reads past the end, so iterators would not learn of it.
        shared._steps = self._num_batches
    if self._distribute_strategy.num_replicas_in_sync > 1:
        self._distributed_dataset = shared._uncut() or shared


def predict(original: Callable[..., Any], self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Sharding by file would return the rows in another order."""
    if extended_of(self) is not None and isinstance(x, tf.data.Dataset):
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = (
            tf.data.experimental.AutoShardPolicy.DATA
        )
        x = x.with_options(options)
    is_own = isinstance(x, inputs.DistributedDataset) and x._uncut() is None
    feed = "own" if is_own else "whole"
    return steps.with_feed(self, feed, lambda: original(self, x, *args, **kwargs))
