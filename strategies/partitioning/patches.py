"""The functions of TensorFlow that must know about the global view, while replicas run."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.partitioning import moments, sparse_gradients, tape, tracer
from strategies.partitioning.plan import Plan
from strategies.partitioning.random import stateful
from strategies.partitioning.view import GlobalView, Scope, current_view
from strategies.replicas import average_loss, count
from strategies.replicas.context import current_replica
from strategies.runtime.patching import IN_GLOBAL_VIEW, IN_REPLICAS, Patch, Wrapper, setting
from tfdist_values import _tf


@functools.cache
def install() -> None:
    """Registers the patches, which are only set while a replica runs."""
    IN_REPLICAS.add(
        [
            Patch(tf.GradientTape, "gradient", tape.gradient),
            Patch(tf.GradientTape, "watch", tape.watch),
            Patch(_tf.polymorphic_function.Function, "__call__", _inline),
            Patch(_tf.concrete_function.ConcreteFunction, "_call_flat", _call_concrete),
            Patch(_tf.control_flow_util_v2, "run_as_function_for_tape_gradients", _control_flow),
            Patch(_tf.parallel_for, "_pfor_impl", _vectorize),
            Patch(_tf.gradients_util, "_GradientsHelper", _graph_gradients),
            Patch(_tf.gen_nn_ops, "fused_batch_norm_v3", moments.fused_batch_norm),
            Patch(_tf.constant_op, "_constant_impl", _convert_numbers),
            *stateful.patches(),
            *average_loss.patches(),
        ]
    )
    IN_GLOBAL_VIEW.add(
        [
            Patch(_tf.func_graph.FuncGraph, "_create_op_internal", tracer.create_op),
            Patch(_tf.pywrap_tfe, "TFE_Py_FastPathExecute", _convert_numbers),
            *(Patch(_tf.gen_math_ops, n, count.scale) for n in ("mul", "real_div", "div_no_nan")),
        ]
    )


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function as `tf.function` would trace it, with its `if` and `for` converted."""
    status = _tf.ag_ctx.ControlStatusCtx(_tf.ag_ctx.Status.ENABLED)
    return tf.__internal__.autograph.tf_convert(function, status)


def _tracing_view() -> GlobalView | None:
    """Returns the view, if its step is adding operations to its own graph."""
    view = None if tf.executing_eagerly() else current_view()
    return view if view is not None and view.scope is Scope.GLOBAL and view.is_tracing() else None


def _inline(original: Wrapper, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Inlines a nested function. As one operation it would need all rows, and hide its tapes."""
    # Keras compiles closures around convolutions for which only XLA has a kernel.
    is_compiled_closure = function._jit_compile and not args and not kwargs
    if (view := _tracing_view()) is None or is_compiled_closure:
        return original(function, *args, **kwargs)

    def as_argument(leaf: Any, spec: Any = None) -> Any:
        """A function's arguments and results are new tensors, with no Keras mask."""
        if isinstance(leaf, (tf.Tensor, np.ndarray, np.generic)) or isinstance(spec, tf.TensorSpec):
            return tf.identity(tf.convert_to_tensor(leaf, getattr(spec, "dtype", None)))
        return leaf

    def converted(value: Any, spec: Any = None) -> Any:
        if isinstance(spec, tf.TensorSpec):
            return as_argument(value, spec)
        has_tensor = any(isinstance(v, (tf.Tensor, np.ndarray)) for v in tf.nest.flatten(value))
        return tf.nest.map_structure(as_argument, value) if has_tensor else value

    def as_result(leaf: Any) -> Any:
        is_number = isinstance(leaf, (bool, int, float))
        return tf.constant(leaf) if is_number else as_argument(leaf)

    specs = [*(function.input_signature or ()), *[None] * len(args)]
    arguments = list(map(converted, args, specs))
    keywords = {key: converted(value) for key, value in kwargs.items()}
    body = function.python_function
    body = with_autograph(body) if function._autograph else body
    with (
        view.setting(compiled=view.compiled or bool(function._jit_compile)),
        view.replica.state(stateful.Draws).in_function(),
    ):
        return tf.nest.map_structure(as_result, body(*arguments, **keywords))


def _call_concrete(
    original: Wrapper, function: Any, tensor_inputs: Any, captured_inputs: Any
) -> Any:
    """A tape records such a call with the inputs given here, so they must be the real ones."""
    if (view := _tracing_view()) is None:
        return original(function, tensor_inputs, captured_inputs)
    for variable in function.graph.variables:
        _tf.resource_variable_ops.variable_accessed(variable)

    def recorded(tensor: Any) -> Any:
        if not isinstance(tensor, tf.Tensor):
            return tensor
        whole = view.whole(tensor, "a function that is traced already")
        with view.internal():
            alias = sparse_gradients.reported_once(view, view.graph.capture(whole))
        return alias if alias.op.type == "Identity" else whole

    return original(function, *(list(map(recorded, t)) for t in (tensor_inputs, captured_inputs)))


def _control_flow(original: Wrapper, make_op: Callable[..., Any], inputs: Any) -> Any:
    """A branch or a loop asks the tapes about its inputs, to prepare for a second derivative."""
    if (view := _tracing_view()) is not None:
        view.sum_together(inputs)
        inputs = [view.whole(tensor, "a branch or a loop") for tensor in inputs]
    return original(make_op, inputs)


def _vectorize(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
    """Vectorising follows a graph's edges, which would lead it to placeholders."""
    if (view := _tracing_view()) is not None:
        view.retrace(Plan.WHOLE, "a Jacobian or a vectorized_map")
    replica = current_replica()
    draws = None if replica is None else replica.state(stateful.Draws)
    with setting(draws, is_vectorized=True) if draws else contextlib.nullcontext():
        return original(*args, **kwargs)


def _graph_gradients(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
    """`tf.gradients` follows a graph's edges, which would lead it to placeholders."""
    view = current_view()
    is_users = kwargs.get("src_graph") is None
    if view is not None and view.lazy and view.scope is Scope.GLOBAL and is_users:
        view.retrace(Plan.WHOLE, "tf.gradients")
    return original(*args, **kwargs)


def _convert_numbers(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
    """Python's numbers become tensors in a constant, or as the arguments of an eager operation."""
    return original(*map(count.current, args), **kwargs)
