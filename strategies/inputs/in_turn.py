"""Input from Python code that the workers run in turn, each for whole batches.

In a round, each worker loads at most one batch. One all-to-all then gives every worker its own
rows of all those batches, so a row travels once.
"""

import abc
import collections
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.inputs import batch_spec
from strategies.inputs.feeds.base import Route
from strategies.inputs.feeds.global_batches import GlobalBatches
from strategies.inputs.inspection import Pipeline

_INT64 = np.dtype(np.int64)


class _Whole(list[Any]):
    """Holds the leaves of a batch that has not been cut."""


class Pass(abc.ABC):
    """One pass over the batches. It serves a `DistributedIterator` as iterator and as cursor.

    Attributes:
        received: For each batch that is left of the last round, the arrays that its loader sent.
        mark: The fingerprint of the last batch that was read.
        skipped_mark: That of the last batch that was skipped, if it was loaded.
    """

    mark_name = "fingerprint"

    def __init__(self, feed: "HandedOutRows", pipeline: Pipeline) -> None:
        self.feed, self.pipeline = feed, pipeline
        self.received: collections.deque[list[np.ndarray]] = collections.deque()
        self.mark: int | None = None
        self.skipped_mark: int | None = None

    @abc.abstractmethod
    def take(self) -> list[np.ndarray] | None:
        """Returns the next entry of `received`, or None at the end. This is a collective."""

    @abc.abstractmethod
    def skip(self, count: int) -> None:
        """Drops the next batches. This is a collective."""

    def skipping(self, count: int) -> Route:
        self.skip(count)
        return self.route()

    def route(self) -> Route:
        return Route(self.feed, [self], self)

    def run_tickets(self, count: int) -> None:
        self.skip(count)

    def count_passes(self) -> None:  # noqa: B027  It has no shuffles to move on.
        pass

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> list[np.ndarray]:
        if (taken := self.take()) is None:
            raise StopIteration
        return taken


class HandedOutRows(GlobalBatches):
    """Reads a `Pass`, which is only possible eagerly."""

    def hand_out(self, loaders: Sequence[int], leaves: Sequence[Any] | None) -> list[Any]:
        """Ends a round, in which `loaders` have each loaded a batch. `leaves` are this worker's.

        Returns:
            For each of those batches, [fingerprint, rows] and then this worker's parts of it. With
            rows of -1, the leaves cannot be cut alike, and every worker gets them whole.
        """
        parts: list[Any] = [[]] * self.workers.size
        if leaves is not None:
            arrays = [_as_array(piece) for piece in tf.nest.flatten(leaves, expand_composites=True)]
            counts = {len(v) if isinstance(v, tf.Tensor) and v.shape.rank else -1 for v in leaves}
            rows = counts.pop() if len(counts) == 1 else -1
            head = np.array([batch_spec.fingerprint(leaves), rows], _INT64)
            firsts = np.cumsum([0, *self._communicator.replicas_by_worker]).tolist()
            count = self._communicator.num_replicas
            starts = [batch_spec.slice_start(rows, first, count) for first in firsts]
            parts = [
                [head, *(array if rows < 0 else array[start:end] for array in arrays)]
                for start, end in itertools.pairwise(starts)
            ]
        pieces = tf.nest.flatten(self._specs, expand_composites=True)
        dtypes = [_INT64, *(np.dtype(piece.dtype.as_numpy_dtype) for piece in pieces)]
        received = self.workers.all_to_all_arrays("the rows of the next batches", parts, dtypes)
        return [received[worker] for worker in loaders]

    def read(self, iterators: Sequence[Any], serial: tf.Tensor) -> tuple[tf.Tensor, Any]:
        (source,) = iterators
        self._states(np.asarray(True), 0)
        with tf.device(self.workers.host):
            if self.workers.flags.stopped or (taken := source.take()) is None:
                return tf.constant(False), _Whole([list(map(batch_spec.filler, self._specs))])
            (source.mark, rows), arrays = taken[0].tolist(), taken[1:]
            pieces = tf.nest.flatten(self._specs, expand_composites=True)

            def leaves(arrays: Sequence[np.ndarray]) -> Any:
                tensors = [tf.constant(a, p.dtype) for a, p in zip(arrays, pieces, strict=True)]
                return tf.nest.pack_sequence_as(self._specs, tensors, expand_composites=True)

            if rows < 0:
                return tf.constant(True), _Whole([leaves(arrays)])
            count, own = self._communicator.num_replicas, self._replicas()
            starts = [batch_spec.slice_start(rows, replica, count) for replica in own]
            by_leaf = [np.split(array, [n - starts[0] for n in starts[1:]]) for array in arrays]
            return tf.constant(True), list(map(leaves, zip(*by_leaf, strict=True)))

    def element(self, slices: Sequence[Sequence[Any]]) -> Any:
        """A step takes plain tensors that the feed has not remembered for the global batch."""
        is_whole = isinstance(slices, _Whole)
        return self.layout.nest(slices[0]) if is_whole else super().element(slices)


def _as_array(tensor: tf.Tensor) -> np.ndarray:
    return np.asarray(tensor._numpy(), object if tensor.dtype == tf.string else None)
