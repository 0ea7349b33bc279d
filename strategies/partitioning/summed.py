"""Sync-on-read variables, such as a metric's totals, as the one-device step sees them.

Between steps, such a variable's value is the sum of the replicas' parts. A trace that only adds to
it leaves it so, with no exchange. Any other use first gives every replica the whole value, which
the end of the step leaves on the first replica alone.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from strategies.partitioning.partition import zero_unless
from strategies.partitioning.placements import Partial
from strategies.runtime import graphs

if TYPE_CHECKING:
    from strategies.partitioning.view import GlobalView


class SummedVariables:
    def __init__(self, view: "GlobalView") -> None:
        self._view, self._replica = view, view.replica
        self._parts: dict[int, tf.Variable] = {}
        self._whole: dict[int, tf.Variable] = {}
        self._latest: dict[int, Partial] = {}
        self._before_region: dict[int, tuple[tf.Variable, tf.Tensor]] = {}

    def use(self, variable: Any) -> None:
        """Called before the step reads or writes a summed variable."""
        view, part = self._view, variable._values[self._replica.index]
        if not view.joins_others:
            return
        if not view.is_top_level():
            graphs.on_each_call(
                lambda _: variable._prepare()
            )  # The function may not be traced again.
            if view.graph is None:
                return
        if view.lazy:
            self._parts[id(view.graph.capture(part.handle))] = part
        if view.region is not None:
            self._use_locally(part)
        elif not view.lazy or part.dtype.is_bool:
            self.make_whole([part])

    def find(self, handle: Any) -> tf.Variable | None:
        """This replica's part of the summed variable with that handle, unless that is whole."""
        part = self._parts.get(id(handle))
        return None if part is None or id(part.handle) in self._whole else part

    def read(self, part: tf.Variable, value: tf.Tensor) -> Partial:
        """Returns the placement of `value`, which has just been read from `part`."""
        if id(part.handle) not in self._latest:
            with self._view.at_top_level():  # TensorFlow reads a variable outside any device scope.
                self._latest[id(part.handle)] = Partial(tf.identity(value))
        return self._latest[id(part.handle)]

    def wrote(self, part: tf.Variable) -> None:
        """Reads it back, so that the step's next exchange takes all its metrics at once."""
        self._latest[id(part.handle)] = placement = Partial(part.read_value())
        self._view.sum_soon(placement)

    def make_whole(self, parts: Sequence[tf.Variable]) -> None:
        parts = [part for part in parts if id(part.handle) not in self._whole]
        if not parts:
            return
        with self._view.at_top_level():
            values = [part.read_value() for part in parts]
            counts = [tf.cast(v, tf.int32) if v.dtype.is_bool else v for v in values]
            totals = self._replica.reduce("SUM", counts, "the read of sync-on-read variables")
            for part, total in zip(parts, totals, strict=True):
                part.assign(tf.cast(total, part.dtype), read_value=False)
                self._whole[id(part.handle)] = part
                self._latest.pop(id(part.handle), None)

    def end_region(self, has_rows: Any) -> None:
        """Takes back what a replica with no rows has added for its copy of another's."""
        for part, before in self._before_region.values():
            part.assign(tf.where(has_rows, part.read_value(), before), read_value=False)
        self._before_region.clear()

    def end_step(self) -> None:
        for part in list(self._whole.values()):
            self._make_part(part)

    def _use_locally(self, part: tf.Variable) -> None:
        self._latest.pop(id(part.handle), None)
        if id(part.handle) not in self._before_region:
            with self._view.at_top_level():
                self._make_part(part)
                self._before_region[id(part.handle)] = (part, part.read_value())

    def _make_part(self, part: tf.Variable) -> None:
        if self._whole.pop(id(part.handle), None) is not None and self._replica.global_index > 0:
            part.assign(zero_unless(False, part.read_value()), read_value=False)
