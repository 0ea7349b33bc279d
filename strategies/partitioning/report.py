"""Tells the user, once, which pieces of a step run on the whole batch."""

import dataclasses
import os
import sysconfig
import weakref
from typing import Any

import tensorflow as tf

from strategies.cluster.report import logger
from tfdist_values import _tf

_TENSORFLOW = os.path.dirname(tf.__file__)
_OURS = os.path.dirname(os.path.dirname(__file__))
_PYTHON = sysconfig.get_path("stdlib")
_LIBRARIES = tuple(
    os.path.join(os.path.dirname(folder), name, "")
    for folder, names in ((_TENSORFLOW, "tensorflow keras optree"), (_OURS, "strategies"))
    for name in names.split()
) + (os.path.join(os.path.dirname(_OURS), "tfdist_values", ""),)

_said: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class _Piece:
    cause: str
    bytes_a_step: int = 0
    bytes_a_row: int = 0


class Report:
    """Collects the pieces of one trace."""

    def __init__(self) -> None:
        self._pieces: dict[str, _Piece] = {}

    def add(self, piece: str | None, cause: str, gathered: tf.Tensor | None = None) -> None:
        """Notes that `cause` needs all rows, in `piece` or else in the user's running function."""
        function, line = users_line()
        name = piece or function or "A part of the step"
        entry = self._pieces.setdefault(name, _Piece(cause + line))
        if gathered is not None:
            size = gathered.dtype.size
            for dimension in gathered.shape if gathered.shape.rank else ():
                size *= 1 if dimension is None else dimension
            if gathered.shape.is_fully_defined():
                entry.bytes_a_step += size
            else:
                entry.bytes_a_row += size

    def log(self, strategy: tf.distribute.Strategy) -> None:
        for name, piece in self._pieces.items():
            amount = f"{piece.bytes_a_step:,} bytes"
            if piece.bytes_a_row:
                amount += f", and at least {piece.bytes_a_row:,} for each row,"
            say_once(
                strategy,
                f"{name} runs on the whole batch, because of {piece.cause}.",
                f"That keeps the one-device result, and gathers {amount} a step. If its rows do "
                "not affect each other, wrap it in strategies.per_replica.",
            )


def say_once(strategy: tf.distribute.Strategy, news: str, detail: str) -> None:
    said = _said.setdefault(strategy, set())
    if news not in said:
        said.add(news)
        logger.warning("%s %s", news, detail)


def users_line() -> tuple[str, str]:
    """The innermost running function that is not a library's, and text such as " at f.py:3"."""
    for frame in reversed(list(_tf.ops.tf_stack.extract_stack())):
        path = frame.filename
        standard = path.startswith((_PYTHON, "<frozen")) and "-packages" not in path
        if not standard and not path.startswith(_LIBRARIES):
            return frame.name, f" at {path}:{frame.lineno}"
    return "", ""
