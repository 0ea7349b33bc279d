"""Tells the user, once for the job, which pieces of a step run on the whole batch."""

import collections
import dataclasses
import weakref
from typing import Any

import tensorflow as tf

from strategies.runtime import graphs, user_code
from strategies.runtime.logs import logger

FORCED = "strategies.whole_batch"

_said: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class _Piece:
    """A layer or function that needs all rows: why, where, and the tensors that it gathers."""

    cause: str
    line: str
    gathered: list[tf.Tensor] = dataclasses.field(default_factory=list)

    def cost(self) -> str:
        if not self.gathered:
            return "every replica computes it for all rows"
        if all(tensor.shape.is_fully_defined() for tensor in self.gathered):
            return f"it gathers {sum(map(graphs.nbytes, self.gathered)):,} bytes a step"
        kinds = collections.Counter(f"{t.dtype.name} {t.shape}" for t in self.gathered)
        listed = ", ".join(kind if n == 1 else f"{n} x {kind}" for kind, n in kinds.items())
        return f"each step gathers {listed}"


class Report:
    """Collects the pieces of one trace that need all rows.

    Attributes:
        is_consequence: Whether what is gathered now only has to match the result of the last
            piece, which then gets the blame.
    """

    def __init__(self) -> None:
        self._pieces: dict[str, _Piece] = {}
        self._last: _Piece | None = None
        self.is_consequence = False

    def add(self, piece: str | None, cause: str, gathered: tf.Tensor | None = None) -> None:
        """Notes that `cause` needs all rows, in `piece` or else in the user's running function."""
        if self._last is None or not self.is_consequence:
            frame, _ = user_code.innermost()
            name = piece or getattr(frame, "name", "A part of the step")
            self._last = self._pieces.setdefault(name, _Piece(cause, user_code.place(frame)))
        if gathered is not None:
            self._last.gathered.append(gathered)

    def log(self, strategy: tf.distribute.Strategy, caller: str) -> None:
        """Warns of each piece. `caller` replaces the line of one that has no code of the user's."""
        for name, piece in self._pieces.items():
            detail = f"That keeps the one-device result, but {piece.cost()}."
            if piece.cause != FORCED:
                detail += (
                    " If its rows do not affect each other, wrap it in strategies.per_replica."
                )
            news = f"{name} runs on the whole batch, because of {piece.cause}"
            say_once(strategy, news + piece.line, f"{'' if piece.line else caller}. {detail}")


def say_once(strategy: tf.distribute.Strategy, news: str, detail: str) -> None:
    """Logs a warning that holds for all workers: on the chief, and the first time only."""
    said = _said.setdefault(strategy, set())
    if news not in said and strategy.is_chief:
        said.add(news)
        logger.warning("%s%s", news, detail)
