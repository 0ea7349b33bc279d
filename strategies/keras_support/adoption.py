"""Takes models, optimizers and metrics that were made outside the scope into the strategy."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.trainers.trainer import model_supports_jit

from strategies.keras_support.fit import metrics
from strategies.keras_support.optimizers.applying import attach
from strategies.keras_support.optimizers.update import creating_slot
from strategies.keras_support.optimizers.update_rule import is_elementwise, slot_names
from strategies.keras_support.scope import in_scope, is_keras, workers_of
from strategies.runtime import xla
from strategies.runtime.patching import Wrapper, override
from tfdist_values import _tf

_Optimizer = keras.optimizers.Optimizer


def compile_in_scope(original: Wrapper, self: keras.Model, *args: Any, **kwargs: Any) -> None:
    """A model may be made outside the scope and compiled in it, or the reverse."""
    if workers_of(self) is None:
        return original(self, *args, **kwargs)
    call = inspect.signature(original).bind(self, *args, **kwargs)
    wanted, call.arguments["jit_compile"] = call.arguments.get("jit_compile", "auto"), False
    with in_scope(self.distribute_strategy):
        original(*call.args, **call.kwargs)
    # Keras turns XLA off under a strategy, but ours compile a step between its exchanges.
    if wanted == "auto":
        wanted = any(device.device_type != "CPU" for device in tf.config.list_physical_devices())
        wanted = wanted and xla.is_available()
    self._jit_compile = bool(wanted) and not self.run_eagerly and model_supports_jit(self)
    self._compile_config.config["jit_compile"] = self._jit_compile
    adopt(self, with_metrics=False)  # A subclass's `compile` may not have made them yet.


def optimizers_of(model: keras.Model) -> list[Any]:
    """Those that the model or a model in it holds as an attribute, and those inside them."""
    found: dict[int, Any] = {}

    def add(value: Any) -> None:
        for leaf in _members(value):
            if isinstance(leaf, _Optimizer) and id(leaf) not in found:
                found[id(leaf)] = leaf
                add([getattr(leaf, "inner_optimizer", None), *getattr(leaf, "optimizers", ())])

    for owner in _models_in(model):
        for value in list(vars(owner).values()):
            add(value)
    return list(found.values())


def _members(value: Any) -> Any:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, (list, tuple)) else [value]


def _models_in(model: keras.Model) -> list[Any]:
    return [layer for layer in model._flatten_layers() if isinstance(layer, keras.Model)]


def adopt(model: keras.Model, with_metrics: bool = True) -> None:
    """Gives each of the model's plain variables a copy on every replica, with the chief's value."""
    strategy = model.distribute_strategy
    optimizers = [*optimizers_of(model), *_mapped_optimizers(model)]
    owners = [model, *(model.metrics if with_metrics else ()), *optimizers]
    variables = {id(v): v for v in _variables(model, owners) if _is_plain(v)}
    for optimizer in optimizers:
        if optimizer._distribution_strategy is _tf.distribute_lib._get_default_strategy():
            optimizer._distribution_strategy = strategy
            attach(optimizer)
    override(model, "_maybe_symbolic_build", _skip_early_build)
    if is_keras(type(model).get_metrics_result):
        override(model, "get_metrics_result", metrics.all_results)
    is_new = model._distribute_strategy is None
    if not variables and not is_new:
        return
    slots = {
        id(slot): (optimizer, slot)
        for optimizer in filter(is_elementwise, optimizers)
        for name in slot_names(optimizer)
        for slot in getattr(optimizer, name)
    }
    with in_scope(strategy):
        for variable in variables.values():
            identity = variable.value._unique_id
            with (
                creating_slot(*slots[id(variable)])
                if id(variable) in slots
                else contextlib.nullcontext()
            ):
                variable._initialize(tf.convert_to_tensor(variable.value))
            variable.value._unique_id = identity  # An optimizer finds its slots by this.
    for owner in _models_in(model):
        owner._distribute_strategy = owner._distribute_strategy or strategy
        owner.train_function = owner.test_function = owner.predict_function = None


def _skip_early_build(original: Wrapper, self: keras.Model, *args: Any, **kwargs: Any) -> None:
    """Keras would read a batch for its shapes, and drop it. One device builds in the first step."""


def _mapped_optimizers(model: keras.Model) -> Iterator[Any]:
    """A `MultiOptimizer` only learns of those that a function picks when it is built."""
    for optimizer in optimizers_of(model):
        if hasattr(optimizer, "_optimizer_map") and not optimizer.built:
            picked = map(optimizer._optimizer_map, model.trainable_variables)
            yield from (found for found in picked if isinstance(found, _Optimizer))


def _variables(model: keras.Model, owners: list[Any]) -> list[Any]:
    # A SavedModel's functions would go on using the variables that they were loaded with.
    saved = [
        layer for layer in model._flatten_layers() if isinstance(layer, keras.layers.TFSMLayer)
    ]
    loaded = {id(variable) for layer in saved for variable in layer.variables}
    return [v for owner in owners for v in owner.variables if id(v) not in loaded]


def _is_plain(variable: Any) -> bool:
    value = getattr(variable, "_value", None)
    return isinstance(value, tf.Variable) and not isinstance(value, tf.distribute.DistributedValues)
