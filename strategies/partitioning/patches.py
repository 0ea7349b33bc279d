"""The functions of TensorFlow that must know about the global view, while replicas run."""

import functools
import zlib
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.partitioning import tape
from strategies.partitioning.view import GlobalView, Plan, Scope, current_view
from strategies.replicas import count
from strategies.replicas.context import current_replica
from strategies.runtime.patching import IN_GLOBAL_VIEW, IN_REPLICAS, Patch, Wrapper
from tfdist_values import _tf

_MAX_SEED = 2**31 - 1


@functools.cache
def install() -> None:
    IN_REPLICAS.add(
        [
            Patch(tf.GradientTape, "gradient", tape.gradient),
            Patch(tf.GradientTape, "watch", tape.watch),
            Patch(_tf.polymorphic_function.Function, "__call__", _inline),
            Patch(_tf.concrete_function.ConcreteFunction, "_call_flat", _call_concrete),
            Patch(_tf.gradients_util, "_GradientsHelper", _graph_gradients),
            Patch(_tf.constant_op, "_constant_impl", _convert_numbers),
            Patch(_tf.random_seed, "get_seed", _seeds),
            Patch(tf.random.Generator, "_preprocess_key", _generator_key),
        ]
    )
    IN_GLOBAL_VIEW.add([Patch(_tf.pywrap_tfe, "TFE_Py_FastPathExecute", _convert_numbers)])


def _tracing_view() -> GlobalView | None:
    """The view, if its step is adding operations to its own graph."""
    view = None if tf.executing_eagerly() else current_view()
    return view if view is not None and view.scope is Scope.GLOBAL and view.is_tracing() else None


def _inline(original: Wrapper, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As one operation, a nested function would need all rows, and hide the tapes inside it."""
    if _tracing_view() is None:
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
    if function._autograph:
        status = _tf.ag_ctx.ControlStatusCtx(_tf.ag_ctx.Status.ENABLED)
        body = tf.__internal__.autograph.tf_convert(body, status)
    return tf.nest.map_structure(as_result, body(*arguments, **keywords))


def _call_concrete(
    original: Wrapper, function: Any, tensor_inputs: Any, captured_inputs: Any
) -> Any:
    """A tape records such a call with the inputs given here, so they must be the real ones."""
    if (view := _tracing_view()) is not None:
        tensor_inputs, captured_inputs = (
            [view.whole(tensor, "a function that is traced already") for tensor in tensors]
            for tensors in (tensor_inputs, captured_inputs)
        )
    return original(function, tensor_inputs, captured_inputs)


def _graph_gradients(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
    """`tf.gradients` follows a graph's edges, of which stand-ins have none."""
    view = current_view()
    is_users = kwargs.get("src_graph") is None
    if view is not None and view.lazy and view.scope is Scope.GLOBAL and is_users:
        view.retrace(Plan.WHOLE, "tf.gradients")
    return original(*args, **kwargs)


def _convert_numbers(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
    """Python's numbers become tensors in a constant, or as the arguments of an eager operation."""
    return original(*map(count.current, args), **kwargs)


def _generator_key(original: Wrapper, generator: Any, key: tf.Tensor) -> tf.Tensor:
    """A generator mixes the replica's number into its key, which is right only for own rows."""
    view = current_view()
    if view is None:
        return original(generator, key)
    if view.scope is not Scope.LOCAL:
        return key
    with view.replica.seeing(None):
        return original(generator, key)


def _seeds(original: Wrapper, op_seed: Any) -> Any:
    """Replicas draw unlike numbers for their own rows, and like ones for the whole batch."""
    replica = current_replica()
    if replica is None or replica.count == 1 or replica.is_setting_up() or tf.is_tensor(op_seed):
        return original(op_seed)
    view = replica.view
    if view is not None and view.scope is not Scope.LOCAL and view.seed is not None:
        place = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        drawn = view.draws[place] = view.draws.get(place, -1) + (op_seed is None or place is None)
        seeds = abs(view.seed[0]) % _MAX_SEED, (view.seed[1] + drawn) % _MAX_SEED
        if op_seed is not None and place is not None:
            first = seeds[0] if view.seed[0] >= 0 else _tf.random_seed.DEFAULT_GRAPH_SEED
            seeds = first, op_seed % _MAX_SEED
        return seeds if any(seeds) else (0, _MAX_SEED)  # Two zeros would ask for a random seed.
    seed, seed2 = original(op_seed)
    if seed is None or replica.global_index == 0:
        return seed, seed2
    return seed, zlib.crc32(b"%d %d" % (seed2, replica.global_index)) % _MAX_SEED or 1
