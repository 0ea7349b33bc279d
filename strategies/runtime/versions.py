"""The releases of TensorFlow and Keras that are supported, and what is needed of them."""

import functools
import inspect
import operator
import re
import warnings
from typing import Any

import tensorflow as tf

from tfdist_values import _tf

TESTED = {"TensorFlow": ((2, 20), (2, 22)), "Keras": ((3, 12), (3, 16))}

# What is wrapped, or first called when a job is in trouble. The rest would fail at once, by name.
TENSORFLOW_NEEDS = {
    "function_context.make_function_context": "scope_type",
    "concrete_function.ConcreteFunction._call_flat": "self tensor_inputs captured_inputs",
    "gradients_util._GradientsHelper": "ys xs grad_ys name",
    "functional_saver.MultiDeviceSaver.save": "self file_prefix",
    "checkpoint.TrackableSaver.save": "self",
    "saved_model_save.save_and_return_nodes": "obj",
    "function_type.FunctionType.__hash__": "self",
    "polymorphic_function.Function.__call__": "self",
    "constant_op._constant_impl": "value",
    "random_seed.get_seed": "op_seed",
    "func_graph.FuncGraph._create_op_internal": "self op_type inputs dtypes input_types name attrs",
    "control_flow_util_v2.run_as_function_for_tape_gradients": "make_op inputs",
    "parallel_for._pfor_impl": "loop_fn",
    "saved_model_load._WrapperFunction._call_flat": "self args captured_inputs",
    "tf.GradientTape.gradient": "self target sources output_gradients",
    "tf.random.Generator._preprocess_key": "self key",
    "auto_control_deps._get_resource_inputs": "op",
    "context.Context.abort_collective_ops": "self code message",
    "context.Context.get_config_key_value": "self key",
    "context.Context.set_config_key_value": "self key value",
}


@functools.cache
def check() -> None:
    import keras

    for name, version in (("TensorFlow", tf.__version__), ("Keras", keras.__version__)):
        if message := untested(name, version):
            warnings.warn(message, stacklevel=1)
    for path, parameters in TENSORFLOW_NEEDS.items():
        try:
            function = operator.attrgetter(path)(_tf)
        except AttributeError:
            function = None
        require("TensorFlow", tf.__version__, path, function, parameters)


def require(library: str, version: str, name: str, function: Any, parameters: str) -> None:
    """Raises unless `function` exists, and its signature starts with `parameters`."""
    expected = parameters.split()
    found = list(inspect.signature(function).parameters) if callable(function) else []
    if found[: len(expected)] != expected:
        raise RuntimeError(
            f"{library} {version} has no {name}({', '.join(expected)}), which tfdist-values needs "
            f"to give the one-device result. Install a {library} that its README lists as tested."
        )


def release(version: str) -> tuple[int, ...]:
    """Returns the major and minor numbers."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def untested(name: str, version: str) -> str | None:
    oldest, newest = TESTED[name]
    if oldest <= release(version) <= newest:
        return None
    span = " to ".join(f"{major}.{minor}" for major, minor in (oldest, newest))
    return (
        f"tfdist-values relies on internals of {name}, and is tested with {span}, but this is "
        f"{version}. Compare a short run with one device before you trust it."
    )
