"""Tells the user, once, which pieces of a step run on the whole batch."""

import dataclasses
import math
import os
import sysconfig
import weakref
from typing import Any

import tensorflow as tf

from strategies.runtime.logs import logger
from tfdist_values import _tf

_PYTHON = (sysconfig.get_path("stdlib"), "<frozen")
_LIBRARIES = tuple(
    os.path.join(os.path.dirname(os.path.dirname(str(beside.__file__))), package, "")
    for beside, packages in ((tf, "tensorflow keras optree"), (_tf, "strategies tfdist_values"))
    for package in packages.split()
)
FORCED = "strategies.whole_batch"

_said: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class _Piece:
    cause: str
    line: str
    gathered: list[tf.Tensor] = dataclasses.field(default_factory=list)

    def amount(self) -> str:
        sizes = [t.dtype.size * math.prod(n or 1 for n in t.shape or ()) for t in self.gathered]
        if all(tensor.shape.is_fully_defined() for tensor in self.gathered):
            return f"{sum(sizes):,} bytes a step"
        return f"{sum(sizes):,} bytes a step for each row and position"


class Report:
    """Collects the pieces of one trace."""

    def __init__(self) -> None:
        self._pieces: dict[str, _Piece] = {}

    def add(self, piece: str | None, cause: str, gathered: tf.Tensor | None = None) -> None:
        """Notes that `cause` needs all rows, in `piece` or else in the user's running function."""
        function, line = users_line()
        entry = self._pieces.setdefault(
            piece or function or "A part of the step", _Piece(cause, line)
        )
        if gathered is not None:
            entry.gathered.append(gathered)

    def log(self, strategy: tf.distribute.Strategy, caller: str) -> None:
        """`caller` stands in for the line of a piece that has none of the user's code."""
        for name, piece in self._pieces.items():
            detail = f"That keeps the one-device result, and gathers {piece.amount()}."
            if piece.cause != FORCED:
                detail += (
                    " If its rows do not affect each other, wrap it in strategies.per_replica."
                )
            news = f"{name} runs on the whole batch, because of {piece.cause}"
            say_once(strategy, news + piece.line, f"{'' if piece.line else caller}. {detail}")


def say_once(strategy: tf.distribute.Strategy, news: str, detail: str) -> None:
    said = _said.setdefault(strategy, set())
    if news not in said:
        said.add(news)
        logger.warning("%s%s", news, detail)


def users_line() -> tuple[str, str]:
    """The innermost running function that is not a library's, and text such as " at f.py:3"."""
    for frame in reversed(list(_tf.tf_stack.extract_stack())):
        path = frame.filename
        standard = path.startswith(_PYTHON) and "-packages" not in path
        if not standard and not path.startswith(_LIBRARIES):
            return frame.name, f" at {path}:{frame.lineno}"
    return "", ""
