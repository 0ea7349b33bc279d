"""What XLA may compile. It has no collectives on CPUs, and no Python callbacks."""

import functools
from typing import Any

from strategies.runtime.logs import logger

_UNCOMPILED = "_tfdist_uncompiled"


def uncompiled(function: Any) -> Any:
    """Returns a concrete function, or its twin without `jit_compile`."""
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
