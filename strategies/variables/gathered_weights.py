"""Keeps track of the sharded weights that a replica's graph needs whole until `run` ends."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Protocol

import tensorflow as tf

from strategies.replicas.context import CallState, ReplicaContext
from strategies.runtime import graphs
from strategies.runtime.patching import setting
from tfdist_values import _tf


class Weight(Protocol):
    """A sharded weight, which has a buffer for its whole value on each local replica."""

    def gather_into_buffer(self, replica: ReplicaContext) -> None: ...

    def write_back(self, index: int) -> None: ...


class GatheredWeights(CallState):
    """The sharded weights that are whole in one replica's graph, during one `strategy.run`.

    Attributes:
        updating: The ids of the weights whose shards an optimizer is writing. A buffer of one would
            be stale, so it is filled `only_inside` a block.
    """

    def __init__(self, replica: ReplicaContext) -> None:
        super().__init__(replica)
        self._filled: dict[int, Weight] = {}
        self.updating: Collection[int] = ()
        self._graph, self._start = replica.graph, replica.graph.num_operations()

    def __contains__(self, weight: Weight) -> bool:
        return id(weight) in self._filled

    def fill(self, weight: Weight) -> None:
        """Gathers a weight into this replica's buffer, unless it is there already."""
        if weight not in self and id(weight) not in self.updating:
            self._filled[id(weight)] = weight
            with self._at_top_level():
                weight.gather_into_buffer(self.replica)

    def empty(self, weights: Sequence[Weight]) -> None:
        """Moves those of the weights that are whole back to their shards."""
        if filled := [weight for weight in weights if weight in self]:
            with self._at_top_level():
                # A function may have been given a copy of a handle, which TensorFlow cannot follow.
                done = tf.group(graphs.writes_since(self._graph, self._start))
                with tf.control_dependencies([done]):
                    for weight in filled:
                        weight.write_back(self.replica.index)
            for weight in filled:
                del self._filled[id(weight)]

    def finish(self) -> None:
        self.empty(list(self._filled.values()))

    @contextlib.contextmanager
    def only_inside(self) -> Iterator[None]:
        """Fills buffers in the current graph, and empties them at the end of the block."""
        graph = tf.compat.v1.get_default_graph()
        with setting(self, updating=(), _filled={}, _graph=graph, _start=graph.num_operations()):
            yield
            self.finish()

    @contextlib.contextmanager
    def _at_top_level(self) -> Iterator[None]:
        view = self.replica.view
        with (
            contextlib.nullcontext() if view is None else view.internal(),
            graphs.at_top_level(self._graph, self.replica.device),
            _tf.record.stop_recording(),
        ):
            yield
