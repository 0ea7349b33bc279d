"""Makes the functions with which Keras runs `train_step`, `test_step` and `predict_step`."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from strategies.inputs import dataset as inputs
from strategies.inputs import replica_rows
from strategies.inputs.feeds.global_batches import WholeBatches
from strategies.inputs.inspection import Pipeline
from strategies.inputs.iterator import DistributedIterator
from strategies.keras_support import adoption
from strategies.keras_support.fit import alone, metrics
from strategies.keras_support.scope import communicator_of, is_keras
from strategies.keras_support.sharded_weights import sharded_in
from strategies.partitioning import batches, function
from strategies.partitioning.step import Options, Step
from strategies.runtime import versions
from strategies.runtime.patching import Wrapper, setting
from tfdist_values import PerReplica

# Before 3.16 a step knows the dataset's static shapes, not the batch's, and some logs depend on it.
_TRACES_BY_SPEC = versions.release(keras.__version__) < (3, 16)


def _is_distributed(model: keras.Model) -> bool:
    communicator = communicator_of(model.distribute_strategy)
    return communicator is not None and communicator.num_replicas > 1


class _ModelStep:
    """One of a model's steps, for all workers together and for one that works alone."""

    def __init__(self, model: keras.Model, method: Any, results_on_host: bool) -> None:
        def summed() -> list[Any]:
            variables = [variable._value for variable in metrics.spread_variables(model)]
            return [v for v in variables if v.aggregation == tf.VariableAggregation.SUM]

        def step(is_alone: bool) -> Step:
            options = Options(
                f"{type(model).__name__}.{getattr(method, '__name__', 'step')}",
                jit_compile=bool(model.jit_compile),
                is_alone=is_alone,
                is_for_keras=True,
                results_on_host=results_on_host,
                may_defer=is_keras(method) and is_keras(model.compute_metrics),
                summed=summed,
            )
            return Step(model.distribute_strategy, method, options)

        self.step, self._lone_step = step(False), step(True)
        self._communicator = model.distribute_strategy.extended._communicator
        self._eagerly = model.run_eagerly

    def _on_whole(self, batch: Any) -> Any:
        batch = _without_optionals(batch)
        return self.step(batch, self._eagerly, batches.slices_on_gpus(self._communicator, batch))

    def _on_own_rows(self, batch: Any) -> Any:
        return self.step(tf.nest.map_structure(replica_rows.as_per_replica, batch), self._eagerly)

    def _on_alone(self, batch: Any) -> Any:
        return self._lone_step(_without_optionals(_as_tensors(batch)), self._eagerly)


class _IteratorFunction(_ModelStep):
    """Trains or tests on an iterator's next batches."""

    def __init__(self, model: keras.Model, method: Any, make_loop: Wrapper) -> None:
        super().__init__(model, method, results_on_host=True)
        self._model = model
        self._keras_loop = make_loop(_Caller(model), lambda batch: self.step(batch, self._eagerly))
        self._traces: dict[str, Any] = {}
        self._source = Pipeline(tf.data.Dataset.range(0))  # Nothing is known of a given batch's.

    def __call__(self, iterator: Any) -> Any:
        count, run = self._model.steps_per_execution, self._on_whole
        is_traced = not (self._eagerly or tf.config.functions_run_eagerly())
        if self._communicator.num_replicas == 1:
            if count > 1 or _TRACES_BY_SPEC or not isinstance(iterator, DistributedIterator):
                return self._keras_loop(iterator)
        elif alone.is_alone():
            run = self._on_alone
        elif not isinstance(iterator, DistributedIterator):
            run = self._on_given
        elif not isinstance(iterator._feed, WholeBatches):
            run = self._on_own_rows
        elif count > 1:
            return iterator._lend(self._keras_loop, count)
        elif _TRACES_BY_SPEC and is_traced:
            run = functools.partial(self._on_whole_as_specified, iterator.element_spec)
        logs = [run(batch) for batch in itertools.islice(iterator, count)]
        if not logs:
            raise StopIteration
        return logs[-1]

    def _on_whole_as_specified(self, spec: Any, batch: Any) -> Any:
        slices = batches.slices_on_gpus(self._communicator, batch)
        specs = spec, [each._type_spec for each in slices]
        if repr(specs) not in self._traces:
            outer = tf.function(lambda b, slices: self.step(b, slices=slices), autograph=False)
            self._traces[repr(specs)] = outer.get_concrete_function(*specs)
        return self._traces[repr(specs)](batch, slices)

    def _on_alone(self, batch: Any) -> Any:
        logs = super()._on_alone(batch)
        alone.keep_metrics_local(self._model, is_new=True)
        return logs

    def _on_given(self, batch: Any) -> Any:
        """Runs the batch of `train_on_batch` or `test_on_batch`."""
        batch = tf.nest.map_structure(
            replica_rows.as_per_replica, keras.tree.lists_to_tuples(batch)
        )
        if any(isinstance(leaf, PerReplica) for leaf in tf.nest.flatten(batch)):
            return self.step(function.prepared(self._communicator, batch), self._eagerly)
        return self._on_whole(
            inputs.agree_on_batch(_as_tensors(batch), self._communicator, self._source)
        )


class _Caller:
    """Stands for a model and its strategy while Keras makes its loop of `steps_per_execution`.

    A `Step` runs the replicas and compiles by itself, so that loop only has to call it.
    """

    jit_compile = False

    def __init__(self, model: keras.Model) -> None:
        self._model, self.distribute_strategy = model, self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def run(self, step: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        return step(*(tf.nest.map_structure(_only_part, args)))


class _PredictFunction(_ModelStep):
    """Predicts a list of batches, and joins the outputs.

    Outside `predict`, as in `predict_on_batch`, a worker may be calling it alone.
    """

    def __init__(self, model: keras.Model) -> None:
        super().__init__(model, model.predict_step, results_on_host=False)
        self._model, self.in_predict = model, False

    def __call__(self, batches: list[Any]) -> Any:
        sharded = None if self.in_predict else next(sharded_in(self._model), None)
        if sharded is not None:
            sharded.reader.require_all("predict_on_batch", sharded)
        is_collective = self.in_predict or sharded is not None
        with contextlib.nullcontext() if is_collective else alone.working_alone():
            leaves = map(replica_rows.as_per_replica, tf.nest.flatten(batches))
            is_own = any(isinstance(leaf, PerReplica) for leaf in leaves)
            run = self._on_own_rows if is_own else self._on_whole
            outputs = list(map(self._on_alone if alone.is_alone() else run, batches))
        return outputs[0] if len(outputs) == 1 else keras.tree.map_structure(_joined, *outputs)


def make_function(original: Wrapper, self: keras.Model, step_function: Any) -> Any:
    """Returns the function that trains or tests on an iterator's next batches."""
    if communicator_of(self.distribute_strategy) is None:
        return original(self, step_function)
    if _is_distributed(self) and self._distribute_strategy is not None and not alone.is_alone():
        adoption.adopt(self)
    return _IteratorFunction(self, step_function, original)


def make_predict_function(original: Wrapper, self: keras.Model, force: bool = False) -> Any:
    """Sets the function that predicts a list of batches."""
    if not _is_distributed(self):
        return original(self, force)
    if self.predict_function is None or force:
        self.predict_function = _PredictFunction(self)
    return self.predict_function


def predicting(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """Tells the model's predict function that `predict` runs."""
    predict = model.make_predict_function() if _is_distributed(model) else None
    if not isinstance(predict, _PredictFunction):
        return contextlib.nullcontext()
    return setting(predict, in_predict=True)


def random_states(model: keras.Model) -> dict[str, Any]:
    """Returns the `RandomState` of each step that `fit` runs, once its function has been made."""
    functions = {"train": model.train_function, "test": model.test_function}
    return {k: f.step.random_state for k, f in functions.items() if isinstance(f, _ModelStep)}


def _only_part(leaf: Any) -> Any:
    return leaf.values[0] if isinstance(leaf, PerReplica) else leaf


def _as_tensors(batch: Any) -> Any:
    def convert(leaf: Any) -> Any:
        keep = leaf is None or isinstance(
            leaf, (tf.RaggedTensor, tf.SparseTensor, tf.experimental.Optional)
        )
        return leaf if keep else tf.convert_to_tensor(leaf)

    return tf.nest.map_structure(convert, batch)


def _without_optionals(batch: Any) -> Any:
    """Keras stands an empty Optional in for None in what a generator yields."""
    if not any(isinstance(leaf, tf.experimental.Optional) for leaf in tf.nest.flatten(batch)):
        return batch
    return tf.nest.map_structure(
        lambda v: None if isinstance(v, tf.experimental.Optional) else v, batch
    )


def _joined(*parts: Any) -> Any:
    if isinstance(parts[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(parts))
    return tf.stack(parts) if parts[0].shape.rank == 0 else tf.concat(parts, 0)
