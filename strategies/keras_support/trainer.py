"""Feeds `fit`, `evaluate` and `predict`, and collects what their steps return."""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from strategies.extended import Extended
from strategies.inputs import dataset as inputs
from strategies.inputs.iterator import DistributedIterator
from strategies.inputs.pipeline import Pipeline
from strategies.keras_support import metrics
from strategies.keras_support.optimizers import in_scope
from strategies.keras_support.ours import extended_of, one_of_several
from strategies.keras_support.step import stepping
from tfdist_values import DistributedVariable, select_replica

_state = threading.local()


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


def make_function(original: Callable[..., Any], self: Any, step_function: Any) -> Any:
    extended = extended_of(self)
    if extended is None or extended._num_replicas_in_sync == 1:
        return original(self, step_function)
    metrics.watch_results()

    def step(data: Any) -> Any:
        replica = one_of_several()
        assert replica is not None
        with stepping(replica, self, data) as state:
            return metrics.whole_logs(state, step_function(data))

    function = original(self, step)
    source = Pipeline(tf.data.Dataset.range(0))  # Nothing is known of where lone batches are from.

    def shared_out(batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            tensors = tf.nest.map_structure(_as_tensor, keras.tree.lists_to_tuples(batch))
            yield inputs.share_batch(tensors, extended._collectives, source)

    @functools.wraps(function)
    def on_shares(iterator: Any) -> Any:
        if isinstance(iterator, DistributedIterator):
            return iterator._lend(function, self.steps_per_execution)
        is_shared = isinstance(iterator, tf.distribute.DistributedIterator)
        return function(iterator if is_shared else shared_out(iterator))

    return on_shares


def _as_tensor(leaf: Any) -> Any:
    keep = leaf is None or isinstance(leaf, (tf.RaggedTensor, tf.SparseTensor))
    return leaf if keep else tf.convert_to_tensor(leaf)


def collect_outputs(
    original: Callable[..., Any], values: Any, strategy: Any, reduction: str
) -> Any:
    if not isinstance(strategy.extended, Extended) or strategy.num_replicas_in_sync == 1:
        return original(values, strategy, reduction)
    if reduction != "concat" or getattr(_state, "whole_batch", False):
        return select_replica(0, values)  # The replicas already agree.
    leaves = tf.nest.flatten(values)
    is_scalar = [v is not None and select_replica(0, v).shape.rank == 0 for v in leaves]
    rows = strategy.gather([None if s else v for v, s in zip(leaves, is_scalar, strict=True)], 0)
    means = strategy.reduce(
        "MEAN", [v if s else None for v, s in zip(leaves, is_scalar, strict=True)]
    )
    outputs = [mean if s else row for row, mean, s in zip(rows, means, is_scalar, strict=True)]
    return tf.nest.pack_sequence_as(values, outputs)


def predict(original: Callable[..., Any], self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Sharding by file would return the rows in another order."""
    if extended_of(self) is not None and isinstance(x, tf.data.Dataset):
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = (
            tf.data.experimental.AutoShardPolicy.DATA
        )
        x = x.with_options(options)
    return original(self, x, *args, **kwargs)


def predict_on_batch(original: Callable[..., Any], self: Any, x: Any) -> Any:
    """Its input is not shared out, so it needs a trace that gathers nothing."""
    if extended_of(self) is None:
        return original(self, x)
    self.make_predict_function()
    gathering = self.predict_function
    self.predict_function = getattr(gathering, "_tfdist_whole_batch", None)
    _state.whole_batch = True
    try:
        return original(self, x)
    finally:
        _state.whole_batch = False
        gathering._tfdist_whole_batch, self.predict_function = self.predict_function, gathering
