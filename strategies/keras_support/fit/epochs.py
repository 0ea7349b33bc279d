"""Feeds `fit`, `evaluate` and `predict`."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

from strategies.collectives.flags import Flags
from strategies.inputs import dataset as inputs
from strategies.keras_support.fit import alone, py_dataset
from strategies.runtime.patching import TemporaryPatches, Wrapper
from tfdist_values import _tf

FEEDING = TemporaryPatches()


def is_dataset(original: Wrapper, x: Any) -> bool:
    return isinstance(x, inputs.DistributedDataset) or original(x)


def create(original: Wrapper, self: Any, *args: Any, **kwargs: Any) -> None:
    """Sets up the object that takes Keras through the steps of each epoch."""
    if alone.is_alone():
        kwargs["distribute_strategy"] = _tf.distribute_lib._get_default_strategy()
    original(self, *args, **kwargs)
    shared, adapter = self._distributed_dataset, self.data_adapter
    if not isinstance(shared, inputs.DistributedDataset):
        return
    # Keras counts a dataset's batches, but a worker's own dataset makes more steps than that.
    if hasattr(adapter, "_dataset"):
        adapter._dataset = shared
        self._num_batches = adapter.num_batches
    elif self._num_batches:  # Keras never reads past the end, so iterators would not learn of it.
        shared._steps = self._num_batches
    is_divided = shared._feed._communicator.num_replicas > 1
    may_take_turns = hasattr(adapter, "py_dataset") and shared._feed.workers.size > 1
    if may_take_turns and (in_turn := py_dataset.loaded_in_turn(adapter, shared)) is not None:
        self._distributed_dataset = in_turn
    else:
        dataset = (shared._uncut() or shared) if is_divided else shared
        is_read_eagerly = is_divided and self.steps_per_execution == 1
        dataset = self._distributed_dataset = dataset._with_gpu_prefetch(is_read_eagerly)
        if type(adapter) is ArrayDataAdapter:
            # After each epoch Keras makes an iterator that it seldom reads, which takes 40 ms.
            dataset._opens_on_first_use = True
            is_whole = is_read_eagerly and dataset._is_uncut and dataset.cardinality > 0
            dataset._has_equal_passes = is_whole and not dataset._pipeline.is_random
    if shared._feed.workers.size > 1:
        # Weakly, as a cycle would keep its pipeline running until the next collection.
        epochs, flags = weakref.ref(self), shared._feed.workers.flags
        self.catch_stop_iteration = lambda: _stopping_together(epochs(), flags)


@contextlib.contextmanager
def _stopping_together(epochs: Any, flags: Flags) -> Iterator[None]:
    """Surrounds an epoch's loop. If a callback ends it here, it ends on all after the same step.

    The others go on to ask for the next batch, so this worker does too, with its flag set.
    """
    with type(epochs).catch_stop_iteration(epochs):
        try:
            yield
            if (step := next(epochs, None)) is not None:
                flags.stop = True
                step[-1].get_next_as_optional()
        except StopIteration:
            if not flags.stopped:
                raise
        finally:
            flags.stop = flags.stopped = False
