"""Knows which large variables are worth comparing between the workers again.

A step with collectives runs on all workers together, and keeps their copies equal. So a pass over
a large table is only needed once other code has used it, and now and then for the rounding of
different processors.
"""

import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from strategies.runtime import graphs
from tfdist_values import MirroredVariable

_LEAST_BYTES = 4 << 20
TIME_FOR_EACH_CHECK = 200  # Comparisons that nothing has called for take 0.5% of the time.

_by_handle: "weakref.WeakValueDictionary[int, _Watch]" = weakref.WeakValueDictionary()


class _Watch:
    """Is called when Python uses its variable. It holds the time when a comparison is due."""

    def __init__(self) -> None:
        self.due = 0.0

    def __call__(self) -> None:
        self.due = 0.0


def is_unchanged(variable: Any) -> bool:
    """Returns whether only steps of all workers have used a variable since `watched` read it."""
    watch = variable._before_eager_use
    return isinstance(watch, _Watch) and time.monotonic() < watch.due


def watched(variable: Any, digest: Callable[[Any], int]) -> int:
    """Returns a variable's digest. If that took a long pass, it watches the variable from now."""
    start, result = time.monotonic(), digest(variable)
    if type(variable) is MirroredVariable and graphs.nbytes(variable) >= _LEAST_BYTES:
        watch = variable._before_eager_use = _Watch()
        _by_handle.update({id(component.handle): watch for component in variable._values})
        graphs.before_local_call.add(_note_call)
        watch.due = start + TIME_FOR_EACH_CHECK * (time.monotonic() - start)
    return result


def _note_call(inputs: Sequence[tf.Tensor]) -> None:
    for tensor in inputs:
        if (watch := _by_handle.get(id(tensor))) is not None:
            watch()
