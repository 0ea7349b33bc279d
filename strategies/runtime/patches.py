"""The patches of TensorFlow that replicas need. Functions of other programs behave as ever."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from strategies.runtime import graphs, versions, xla
from tfdist_values import _tf

_HASH = "_tfdist_hash"


@functools.cache
def install() -> None:
    """Takes effect when the first strategy is made."""
    versions.check()
    # Autograph would otherwise rewrite this library as if it were the user's step.
    config = _tf.autograph_config
    rules = [config.DoNotConvert(package) for package in ("strategies", "tfdist_values")]
    config.CONVERSION_RULES = (*rules, *config.CONVERSION_RULES)
    contexts, concrete = _tf.function_context, _tf.concrete_function.ConcreteFunction
    contexts.make_function_context = _keyed_by_replica(contexts.make_function_context)
    concrete._call_flat = _guarded(concrete._call_flat)
    _tf.gradients_util._GradientsHelper = _in_program_order(_tf.gradients_util._GradientsHelper)
    signature = _tf.function_type.FunctionType
    signature.__hash__ = _hashed_once(signature.__hash__)


def _hashed_once(compute: Callable[[Any], int]) -> Callable[[Any], int]:
    """Each call of a function would hash all that it captures: a tenth of a deep model's step."""

    @functools.wraps(compute)
    def __hash__(signature: Any) -> int:
        if _HASH not in vars(signature):
            vars(signature)[_HASH] = compute(signature)
        return vars(signature)[_HASH]

    return __hash__


def _keyed_by_replica(make_context: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make_context)
    def make_function_context(*args: Any, **kwargs: Any) -> Any:
        key = make_context(*args, **kwargs)
        replica = getattr(tf.distribute.get_replica_context(), "trace_key", None)
        return key if replica is None else key._replace(context=(key.context, replica()))

    return make_function_context


def _guarded(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def _call_flat(function: Any, *args: Any, **kwargs: Any) -> Any:
        guards = getattr(function.graph, graphs.GUARDS, None)
        eager = tf.executing_eagerly()
        if eager:
            for pending in list(graphs.before_execution):
                pending.flush()
        for callback in getattr(function.graph, graphs.ON_CALL, ()):
            callback(function)
            if not eager:
                graphs.on_each_call(callback)
        if guards is None:
            return call(function, *args, **kwargs)
        function = xla.uncompiled(function)
        if not eager:
            graphs.require(guards)
            return call(function, *args, **kwargs)
        with contextlib.ExitStack() as stack:
            for guard in guards:
                stack.enter_context(guard.guarding())
            stack.enter_context(_without_mlir_pass())
            replica = tf.distribute.get_replica_context()
            if hasattr(replica, "out_of_turn"):
                stack.enter_context(replica.out_of_turn())
            return call(function, *args, **kwargs)

    return _call_flat


@contextlib.contextmanager
def _without_mlir_pass() -> Iterator[None]:
    """Grappler's round trip through MLIR only infers shapes, in most of a first step's time."""
    context = _tf.context.context()
    usual = context.function_call_options
    context.function_call_options = _options_without_mlir(
        usual.executor_type, usual.config_proto_serialized
    )
    try:
        yield
    finally:
        context.function_call_options = usual


@functools.cache
def _options_without_mlir(executor_type: str | None, serialized: bytes) -> Any:
    config = tf.compat.v1.ConfigProto.FromString(serialized)
    config.graph_options.rewrite_options.disable_tfg_optimizer = True
    return _tf.context.FunctionCallOptions(executor_type, config)


def _in_program_order(differentiate: Callable[..., Any]) -> Callable[..., Any]:
    """The gradient that an eager tape builds for a function has none, so collectives would race."""

    @functools.wraps(differentiate)
    def in_order(*args: Any, **kwargs: Any) -> Any:
        graph = tf.compat.v1.get_default_graph()
        unordered = graph.building_function and not graph._add_control_dependencies
        if not unordered or not hasattr(kwargs.get("src_graph"), graphs.GUARDS):
            return differentiate(*args, **kwargs)
        with _tf.auto_control_deps.AutomaticControlDependencies() as order:
            gradients = differentiate(*args, **kwargs)
        graph.control_outputs.extend(order.ops_which_must_run)
        return gradients

    return in_order
