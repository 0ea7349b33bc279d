"""Reads and sets what a resumed `fit` needs, and Keras's file of weights leaves out."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.random.seed_generator import global_seed_generator

from strategies.keras_support.adoption import optimizers_of
from strategies.keras_support.optimizers.applying import build_in_scope
from strategies.keras_support.scope import in_scope
from strategies.runtime.logs import logger

_COUNTERS = ("_batches_seen_since_last_saving", "_last_batch_seen")
_ATTRIBUTES = {
    keras.callbacks.BackupAndRestore: _COUNTERS,
    keras.callbacks.EarlyStopping: ("wait", "stopped_epoch", "best", "best_weights", "best_epoch"),
    keras.callbacks.ModelCheckpoint: ("best", *_COUNTERS),
    keras.callbacks.ReduceLROnPlateau: ("wait", "best", "cooldown_counter"),
    keras.callbacks.SwapEMAWeights: ("_ema_weights_in_model",),
}


def stateful(callbacks: Sequence[Any]) -> Iterator[tuple[str, Any, Sequence[str]]]:
    """Yields a key for each of Keras's callbacks that keeps state, it, and those attributes."""
    counts: collections.Counter[str] = collections.Counter()
    for callback in callbacks:
        for kind, names in _ATTRIBUTES.items():
            if isinstance(callback, kind):
                counts[key := f"{kind.__name__} {getattr(callback, 'monitor', '')}"] += 1
                yield f"{key} {counts[key]}", callback, names


def callback_states(callbacks: Sequence[Any]) -> dict[str, dict[str, Any]]:
    return {
        key: {name: vars(callback)[name] for name in names if name in vars(callback)}
        for key, callback, names in stateful(callbacks)
    }


def set_callback_states(callbacks: Sequence[Any], states: dict[str, dict[str, Any]]) -> None:
    for key, callback, _ in stateful(callbacks):
        vars(callback).update(states.get(key, {}))


def _layer_seeds(model: keras.Model) -> list[Any]:
    return [v for v in model.variables if v.name == "seed_generator_state"]


def seed_states(model: keras.Model) -> list[list[int]]:
    """Without these, dropout would start again from its first mask."""
    return [state.numpy().tolist() for state in _layer_seeds(model)]


def set_seed_states(model: keras.Model, saved: Sequence[Any]) -> None:
    for state, value in zip(_layer_seeds(model), saved, strict=False):
        state.assign(value)


def global_seed() -> Any:
    """The variable from which `keras.random` draws if it is given no seed, if there is one."""
    return getattr(global_state.get_global_attribute("global_seed_generator"), "state", None)


def set_global_seed(model: keras.Model, value: Any) -> None:
    with in_scope(model.distribute_strategy):
        global_seed_generator().state.assign(value)


def trained_weights(model: keras.Model) -> list[list[int]]:
    """The places among the model's weights of those for which each optimizer has been built."""
    places = {id(weight): place for place, weight in enumerate(model.weights)}
    return [
        [places.get(id(v), -1) for v in getattr(optimizer, "_trainable_variables", ())]
        for optimizer in optimizers_of(model)
    ]


def build_optimizers(model: keras.Model, trained: Sequence[Sequence[int]]) -> None:
    """Keras only loads the state of an optimizer that is built, and a GAN has several."""
    weights = model.weights
    for optimizer, places in zip(optimizers_of(model), trained, strict=False):
        if places and all(0 <= place < len(weights) for place in places):
            build_in_scope(optimizer, [weights[place] for place in places])
    build_in_scope(model.optimizer, model.trainable_variables)


def metric_variables(model: keras.Model) -> list[Any]:
    return list({id(v): v for metric in model.metrics for v in metric.variables}.values())


def set_metrics(model: keras.Model, totals: Sequence[Any], batch: Any) -> None:
    """Sets the metrics' variables. Keras only makes those of `compile` once it has seen a batch."""
    if len(metric_variables(model)) < len(totals) and batch is not None:
        # A model with a step of its own may not be callable on the batch.
        with contextlib.suppress(ValueError, RuntimeError), in_scope(model.distribute_strategy):
            model._symbolic_build(data_batch=batch)
    variables = metric_variables(model)
    if [tuple(v.shape) for v in variables] != [total.shape for total in totals]:
        logger.warning(
            "The backup's metrics do not fit those that the model has before its first step, so "
            "this epoch's logs only count the steps from here on."
        )
        return
    for variable, total in zip(variables, totals, strict=True):
        variable.assign(total)
