"""Sync-on-read variables, such as a metric's totals, as the one-device step sees them.

Between steps, such a variable is `Partial`: its value is the sum of the replicas' parts. A trace
that only adds to it leaves it so, with no exchange. Any other use first makes it `Replicate`, and
the end of the step makes it `Partial` again.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from strategies.partitioning.global_tensor import GlobalTensor
from strategies.placement import Partial, Replicate, redistribute
from strategies.runtime import graphs


class SummedVariables:
    """Follows the placement of each summed variable through one trace of one replica's `view`."""

    def __init__(self, view: Any) -> None:
        self._view, self._replica = view, view.replica
        self._parts: dict[int, tf.Variable] = {}
        self._whole: dict[int, tf.Variable] = {}
        self._latest: dict[int, GlobalTensor] = {}
        self._before_region: dict[int, tuple[tf.Variable, tf.Tensor]] = {}

    def use(self, variable: Any) -> None:
        """Prepares for the step to read or write a summed variable."""
        view, part = self._view, variable._values[self._replica.index]
        if not view.joins_others:
            return
        if not view.is_top_level():
            # The function may be called again without being traced again.
            graphs.on_each_call(lambda _: variable._prepare())
            if view.graph is None:
                return
        if view.lazy:
            self._parts[id(view.graph.capture(part.handle))] = part
        if view.region is not None:
            self._use_locally(part)
        elif not view.lazy or part.dtype.is_bool:
            self.make_whole([part])

    def find(self, handle: Any) -> tf.Variable | None:
        """Returns this replica's part of the variable with that handle, if that is `Partial`."""
        part = self._parts.get(id(handle))
        return None if part is None or id(part.handle) in self._whole else part

    def read(self, part: tf.Variable, value: tf.Tensor) -> GlobalTensor:
        """Returns the global tensor of `value`, which has just been read from `part`."""
        if id(part.handle) not in self._latest:
            with self._view.at_top_level():  # TensorFlow reads a variable outside any device scope.
                self._latest[id(part.handle)] = GlobalTensor(tf.identity(value), Partial())
        return self._latest[id(part.handle)]

    def wrote(self, part: tf.Variable) -> None:
        """Reads a variable back, so that the step's next exchange takes all metrics at once."""
        self._latest[id(part.handle)] = value = GlobalTensor(part.read_value(), Partial())
        self._view.sums.add(value)

    def make_whole(self, parts: Sequence[tf.Variable]) -> None:
        """Gives this replica's parts of some variables their whole values, in one exchange."""
        parts = [part for part in parts if id(part.handle) not in self._whole]
        if not parts:
            return
        with self._view.at_top_level():
            values = [part.read_value() for part in parts]
            counts = [tf.cast(v, tf.int32) if v.dtype.is_bool else v for v in values]
            name = "the read of sync-on-read variables"
            totals = redistribute(self._replica, counts, Partial(), Replicate(), name)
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
        """Makes every variable `Partial` again, and stores the totals that the step has learnt.

        With those, a worker can save the variables alone, and can back them up after a death.
        """
        workers = self._replica.communicator.workers
        keeps_totals = workers.size > 1 and self._replica.index == 0 and self._view.joins_others
        if keeps_totals:
            workers.rollback.note_trace()
        for key, part in ({id(p.handle): p for p in self._parts.values()} | self._whole).items():
            total = self._latest[key].whole if key in self._latest else None
            total = part.read_value() if key in self._whole else total
            self._make_part(part)
            if keeps_totals:
                workers.rollback.keep_total(part, total)

    def _use_locally(self, part: tf.Variable) -> None:
        self._latest.pop(id(part.handle), None)
        if id(part.handle) not in self._before_region:
            with self._view.at_top_level():
                self._make_part(part)
                self._before_region[id(part.handle)] = (part, part.read_value())

    def _make_part(self, part: tf.Variable) -> None:
        if self._whole.pop(id(part.handle), None) is not None and self._replica.global_index > 0:
            (own,) = redistribute(self._replica, [part.read_value()], Replicate(), Partial())
            part.assign(own, read_value=False)
