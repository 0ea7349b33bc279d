"""Keeps AutoGraph from rewriting this package when user code calls into it."""

import inspect
from typing import TypeVar

from tfdist_values import _tf

_T = TypeVar("_T")


def unconverted(target: _T) -> _T:
    """Marks a function, or every method that a class defines, to be called as it is written.

    Unlike `do_not_convert` this adds no wrapper, so it costs nothing on each call.
    """
    members = vars(target).values() if inspect.isclass(target) else [target]
    for member in members:
        if inspect.isfunction(member):
            _tf.autograph_api.autograph_artifact(member)
    return target
