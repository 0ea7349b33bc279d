"""What all workers do at the start and the end of `fit`, `evaluate` and `predict`."""

import contextlib
import functools
import inspect
import os
import weakref
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from strategies.collectives.host import Workers
from strategies.health import long_work
from strategies.inputs.dataset import DistributedDataset
from strategies.keras_support import adoption
from strategies.keras_support.fit import agreement, alone, callbacks, epochs, steps
from strategies.keras_support.saving import read_accumulators
from strategies.keras_support.scope import workers_of
from strategies.runtime import user_code
from strategies.runtime.logs import logger
from strategies.runtime.patching import Wrapper

# The strategies that have several workers.
jobs: "weakref.WeakSet[Any]" = weakref.WeakSet()
# The calls in progress. One that starts while there are any comes from a callback.
_running: list[Any] = []


def fit(original: Wrapper, self: keras.Model, *args: Any, **kwargs: Any) -> Any:
    workers = workers_of(self)
    if workers is None:
        is_plain = self._distribute_strategy is None and not tf.distribute.has_strategy()
        if jobs and is_plain and not _averages(self):
            _warn_of_training_alone()
        return original(self, *args, **kwargs)
    adoption.adopt(self)
    call = inspect.signature(original).bind(self, *args, **kwargs)
    if workers.size == 1:
        with _in_progress(self), callbacks.shared(workers, call, [], is_fit=True):
            return original(*call.args, **call.kwargs)
    last = agreement.Agreement(workers, self, callbacks.given(call))
    shared = callbacks.shared(workers, call, [last], is_fit=True)
    with _in_progress(self), contextlib.closing(last), shared:
        history = original(*call.args, **call.kwargs)
        agreement.synchronize(workers, self, training=True)
        read_accumulators(self)
    return history


def _averages(model: keras.Model) -> bool:
    """An `MpiAdamOptimizer` keeps the workers together with no strategy."""
    return any(hasattr(o, "_finite_everywhere") for o in adoption.optimizers_of(model))


@functools.cache
def _warn_of_training_alone() -> None:
    logger.warning(
        "fit was called on a model that belongs to no strategy, so each worker trains its own copy "
        "alone. To train one model together, create or compile it in `with strategy.scope():`."
    )


def evaluate(original: Wrapper, self: keras.Model, *args: Any, **kwargs: Any) -> Any:
    workers = workers_of(self)
    if workers is None or kwargs.get("_use_cached_eval_dataset"):  # The validation in a `fit`.
        return original(self, *args, **kwargs)
    call = inspect.signature(original).bind(self, *args, **kwargs)
    with _started(workers, self, call, "evaluate"):
        if alone.is_alone():
            alone.keep_metrics_local(self)
        if alone.is_alone() or workers.size == 1:
            return original(self, *args, **kwargs)
        with callbacks.shared(workers, call, []):
            logs = original(*call.args, **call.kwargs)
            read_accumulators(self)
        return logs


def predict(original: Wrapper, self: keras.Model, x: Any, *args: Any, **kwargs: Any) -> Any:
    workers = workers_of(self)
    if workers is None:
        return original(self, x, *args, **kwargs)
    policies = tf.data.experimental.AutoShardPolicy
    is_dataset = isinstance(x, tf.data.Dataset)
    if is_dataset and x.options().experimental_distribute.auto_shard_policy != policies.AUTO:
        options = tf.data.Options()  # The other policies would return the rows in another order.
        options.experimental_distribute.auto_shard_policy = policies.DATA
        x = x.with_options(options)
    call = inspect.signature(original).bind(self, x, *args, **kwargs)
    with _started(workers, self, call, "predict"), steps.predicting(self):
        return original(self, x, *args, **kwargs)


@contextlib.contextmanager
def _started(
    workers: Workers, model: keras.Model, call: inspect.BoundArguments, name: str
) -> Iterator[None]:
    """Starts `evaluate` or `predict`: together, unless only some workers' callbacks call it."""
    if workers.process_group is not None and (
        alone.is_alone() or (_running and not _all_call(workers, name))
    ):
        if isinstance(call.arguments.get("x"), DistributedDataset):
            raise ValueError(
                f"Only some workers call {name} here, but a distributed dataset needs them all. "
                "Pass the plain dataset, or call it on every worker."
            )
        with alone.working_alone(), long_work.in_progress(), epochs.FEEDING.applied():
            yield
        return
    if model._distribute_strategy is not None:
        adoption.adopt(model)
    if workers.process_group is not None:
        agreement.synchronize(workers, model, training=False)
    with _in_progress(model):
        yield


def _all_call(workers: Workers, name: str) -> bool:
    assert workers.process_group is not None
    # The line tells a call that all make from one that the chief makes just before it.
    place = os.path.basename(user_code.place())
    return workers.process_group.election.all_request(f"{name} at {place}", workers.timeout)


@contextlib.contextmanager
def _in_progress(model: keras.Model) -> Iterator[None]:
    _running.append(model)
    try:
        with epochs.FEEDING.applied():
            yield
    finally:
        _running.pop()
