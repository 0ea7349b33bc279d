"""The patches of TensorFlow that replicas need. Functions of other programs behave as ever."""

import contextlib
import functools
from typing import Any

import tensorflow as tf

from strategies.runtime import graphs, timeline, versions, xla
from strategies.runtime.patching import IN_REPLICAS, Patch, Wrapper, setting
from tfdist_values import _tf

_HASH = "_tfdist_hash"


@functools.cache
def install() -> None:
    """Takes effect when the first strategy is made."""
    versions.check()
    Patch(_tf.concrete_function.ConcreteFunction, "_call_flat", _call_guarded).apply()
    Patch(_tf.function_type.FunctionType, "__hash__", _hash_once).apply()
    IN_REPLICAS.add(
        [
            Patch(_tf.function_context, "make_function_context", _key_by_replica),
            Patch(_tf.gradients_util, "_GradientsHelper", _differentiate_in_order),
        ]
    )


def _hash_once(original: Wrapper, signature: object) -> int:
    """Keeps the hash of a function's captures, which takes a tenth of a deep model's step."""
    if _HASH not in vars(signature):
        vars(signature)[_HASH] = original(signature)
    return vars(signature)[_HASH]


def _key_by_replica(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
    """Gives each replica its own trace of a function, which holds its queues and components."""
    key = original(*args, **kwargs)
    replica = getattr(tf.distribute.get_replica_context(), "trace_key", None)
    return key if replica is None else key._replace(context=(key.context, replica()))


@timeline.computing
def _call_guarded(original: Wrapper, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls a concrete function as the marks on its graph ask."""
    guards = getattr(function.graph, graphs.GUARDS, None)
    eager = tf.executing_eagerly()
    if eager:
        for pending in list(graphs.before_execution):
            pending.flush()
    for callback in getattr(function.graph, graphs.ON_CALL, ()):
        callback(function)
        if not eager:
            graphs.on_each_call(callback)
    for observe in graphs.before_local_call if eager and not guards else ():
        observe(function.captured_inputs)
    if guards is None:
        return original(function, *args, **kwargs)
    function = xla.in_parts(function)
    if not eager:
        graphs.require(guards)
        return original(function, *args, **kwargs)
    with contextlib.ExitStack() as stack:
        for guard in guards:
            stack.enter_context(guard.guarding())
        stack.enter_context(_without_mlir_pass())
        replica = tf.distribute.get_replica_context()
        if hasattr(replica, "blocking"):
            stack.enter_context(replica.blocking())
        return original(function, *args, **kwargs)


def _without_mlir_pass() -> contextlib.AbstractContextManager[None]:
    """Grappler's round trip through MLIR only infers shapes, in most of a first step's time."""
    context = _tf.context.context()
    usual = context.function_call_options
    options = _options_without_mlir(usual.executor_type, usual.config_proto_serialized)
    return setting(context, function_call_options=options)


@functools.cache
def _options_without_mlir(executor_type: str | None, serialized: bytes) -> Any:
    config = tf.compat.v1.ConfigProto.FromString(serialized)
    rewrites = config.graph_options.rewrite_options
    rewrites.disable_tfg_optimizer = True
    if rewrites.disable_meta_optimizer:  # A step's placeholders must still be pruned.
        rewrites.disable_meta_optimizer = False
        rewrites.optimizers[:] = ["pruning"]
    return _tf.context.FunctionCallOptions(executor_type, config)


def _differentiate_in_order(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
    """Orders the gradient that an eager tape builds for a function, so no collectives race."""
    graph = tf.compat.v1.get_default_graph()
    unordered = graph.building_function and not graph._add_control_dependencies
    if not unordered or not hasattr(kwargs.get("src_graph"), graphs.GUARDS):
        return original(*args, **kwargs)
    with _tf.auto_control_deps.AutomaticControlDependencies() as order:
        gradients = original(*args, **kwargs)
    graph.control_outputs.extend(order.ops_which_must_run)
    return gradients
