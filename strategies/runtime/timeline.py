"""Records when a worker reads input, computes and exchanges, for `tfdist run --profile`.

Each span is a line of JSON: [kind, start, end, name], in seconds since the epoch. Without
TFDIST_TIMELINE, the decorators return their functions as they are, and so cost nothing.
"""

import contextlib
import functools
import json
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

VARIABLE = "TFDIST_TIMELINE"
INPUT, COMPUTING, EXCHANGING = "input", "computing", "exchanging"

_F = TypeVar("_F", bound=Callable[..., Any])
_path = os.environ.get(VARIABLE)


@functools.cache
def _descriptor(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)


def _record(kind: str, start: float, name: str = "") -> None:
    assert _path is not None
    line = json.dumps([kind, float(start), time.time(), name[:100]])
    with contextlib.suppress(OSError):  # A full disk should not end the job.
        os.write(_descriptor(_path), f"{line}\n".encode())


@contextlib.contextmanager
def _span(kind: str, name: str = "") -> Iterator[None]:
    start = time.time()
    yield
    _record(kind, start, name)


def computing(function: _F) -> _F:
    """Records the calls of a function that runs a step, but not those that only trace one."""

    @functools.wraps(function)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        import tensorflow as tf

        with _span(COMPUTING) if tf.executing_eagerly() else contextlib.nullcontext():
            return function(*args, **kwargs)

    return cast(_F, recorded) if _path else function


def reading(function: _F) -> _F:
    """Records a function that returns a nest of input tensors, in a graph too."""

    @functools.wraps(function)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        import tensorflow as tf

        if tf.executing_eagerly():
            with _span(INPUT):
                return function(*args, **kwargs)
        with tf.device("CPU:0"):
            start = tf.numpy_function(time.time, [], tf.float64)
        with tf.control_dependencies([start]):
            result = function(*args, **kwargs)
        tensors = filter(tf.is_tensor, tf.nest.flatten(result, expand_composites=True))
        with tf.device("CPU:0"), tf.control_dependencies(list(tensors)):
            tf.numpy_function(lambda start: _record(INPUT, start), [start], [])
        return result

    return cast(_F, recorded) if _path else function


def exchanging(method: _F) -> _F:
    """Records a context manager that surrounds one exchange, and is given its name first."""

    @functools.wraps(method)
    @contextlib.contextmanager
    def recorded(self: Any, name: str, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with _span(EXCHANGING, name), method(self, name, *args, **kwargs) as value:
            yield value

    return cast(_F, recorded) if _path else method
