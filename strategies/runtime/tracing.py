"""What a `tf.function` must know about replicas, and TensorFlow has no hook for.

A trace belongs to one replica of one strategy, and a function that holds collectives has to be
called with care. Functions that never meet our strategies behave as ever.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Protocol

import tensorflow as tf

from strategies.runtime import versions
from strategies.runtime.logs import logger
from tfdist_values import _tf

_GUARDS = "_tfdist_guards"
_HASH = "_tfdist_hash"
_REMINDERS = "_tfdist_reminders"
_UNCOMPILED = "_tfdist_uncompiled"


class Guard(Protocol):
    def guarding(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds each execution of a function that this object has put operations in."""


# Called before any function executes, with or without collectives.
before_execution: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _enclosing_graphs() -> Iterator[Any]:
    graph = tf.compat.v1.get_default_graph()
    while graph is not None and graph.building_function:
        yield graph
        graph = getattr(graph, "outer_graph", None)


def _mark(attribute: str, members: Iterable[Any]) -> None:
    for graph in _enclosing_graphs():
        setattr(graph, attribute, getattr(graph, attribute, {}) | dict.fromkeys(members))


def require(guards: Collection[Guard] = ()) -> None:
    """Marks the functions being traced: they run under `guards`, and never under XLA.

    The rest of each is traced as an ordinary function, whose control flow may span devices.
    """
    _mark(_GUARDS, guards)
    graph = tf.compat.v1.get_default_graph()
    while graph is not None:
        if _tf.control_flow_util.GetContainingXLAContext(graph._get_control_flow_context()):
            graph._set_control_flow_context(None)
        if hasattr(graph, "_forward_graph") and not isinstance(graph.capture, functools.partial):
            graph.capture = functools.partial(_capture_by_way_of, graph.outer_graph, graph.capture)
        graph = getattr(graph, "outer_graph", None)


def _capture_by_way_of(outer: Any, capture: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """The gradient of a loop or branch can only take resources from the graph just outside it."""
    if isinstance(tensor, _tf.ops.EagerTensor) and tensor.dtype == tf.resource:
        tensor = outer.capture(tensor)
    return capture(tensor, *args, **kwargs)


def remind(callback: Callable[[Any], None]) -> None:
    """Calls `callback` with any function that is now being traced, whenever that is called."""
    _mark(_REMINDERS, [callback])


def function_graph() -> Any:
    """The graph of the function being traced, outside its branches and loops."""
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph


def in_control_flow() -> bool:
    return not tf.executing_eagerly() and function_graph() is not tf.compat.v1.get_default_graph()


def writes_since(graph: Any, count: int) -> list[tf.Operation]:
    """The operations after the first `count` that may write a variable."""
    since = graph.get_operations()[count:]
    return [op for op in since if op._is_stateful and op.type != "ReadVariableOp"]


def has_guard(guard: Guard) -> bool:
    return guard in getattr(tf.compat.v1.get_default_graph(), _GUARDS, ())


def plain_variable(value: Any, device: str, name: str) -> tf.Variable:
    """Returns a variable for the library's own use, unseen by any scope or function."""
    with tf.init_scope(), tf.device(device):
        return _tf.resource_variable_ops.ResourceVariable(value, trainable=False, name=name)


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
        guards = getattr(function.graph, _GUARDS, None)
        eager = tf.executing_eagerly()
        if eager:
            for pending in list(before_execution):
                pending.settle()
        for callback in getattr(function.graph, _REMINDERS, ()):
            callback(function)
            if not eager:
                remind(callback)
        if guards is None:
            return call(function, *args, **kwargs)
        function = _without_xla(function)
        if not eager:
            require(guards)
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
        if not unordered or not hasattr(kwargs.get("src_graph"), _GUARDS):
            return differentiate(*args, **kwargs)
        with _tf.auto_control_deps.AutomaticControlDependencies() as order:
            gradients = differentiate(*args, **kwargs)
        graph.control_outputs.extend(order.ops_which_must_run)
        return gradients

    return in_order


def _without_xla(function: Any) -> Any:
    compile_flag = function._attrs.get("_XlaMustCompile")
    if compile_flag is None or not compile_flag.b:
        return function
    if not hasattr(function, _UNCOMPILED):
        _warn_uncompiled(function.graph.name)
        attributes = {
            name: value
            for name, value in function._attrs.items()
            if name not in ("_XlaMustCompile", "_noinline")
        }
        twin = type(function).from_func_graph(function.graph, function.function_type, attributes)
        setattr(function, _UNCOMPILED, twin)
    return getattr(function, _UNCOMPILED)


@functools.cache
def _warn_uncompiled(name: str) -> None:
    logger.warning(
        "%s has jit_compile=True, but XLA cannot compile the exchange between replicas in it, so "
        "it runs uncompiled. To use XLA, compile a function that only computes the gradients.",
        name,
    )
