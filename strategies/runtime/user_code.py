"""Finds the user's own code on the call stack, so that a message can name its line."""

import os
import sysconfig
from typing import Any

import tensorflow as tf

from tfdist_values import _tf

_PYTHON = (sysconfig.get_path("stdlib"), "<frozen")
_LIBRARIES = tuple(
    os.path.join(os.path.dirname(os.path.dirname(str(beside.__file__))), package, "")
    for beside, packages in (
        (tf, "tensorflow keras tf_keras optree numpy"),
        (_tf, "strategies tfdist_values"),
    )
    for package in packages.split()
)


def innermost() -> tuple[Any, list[str]]:
    """Returns the innermost frame that is not a library's, and the functions that it is inside.

    The frame is None if there is none. It shows the line that the user wrote, and not Autograph's.
    """
    called: list[str] = []
    for frame in reversed(list(_tf.tf_stack.extract_stack())):
        path = frame.filename
        is_python = path.startswith(_PYTHON) and "-packages" not in path
        if not is_python and not path.startswith(_LIBRARIES):
            return frame, called
        if not is_python:
            called.append(frame.name)
    return None, called


def place(frame: Any = None) -> str:
    """Returns text such as " at train.py:3" for a frame, by default the user's innermost."""
    frame = frame or innermost()[0]
    return "" if frame is None else f" at {frame.filename}:{frame.lineno}"
