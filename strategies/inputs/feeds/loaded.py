"""The feeds for pipelines in which each row is loaded on one worker only.

An element carries a mark of its batch's tickets, by which the workers check that they agree.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.collectives.communicator import Communicator
from strategies.inputs.batch_spec import Layout, filler, with_rows
from strategies.inputs.feeds.base import OWN_DATA
from strategies.inputs.feeds.global_batches import GlobalBatches, WholeBatches
from strategies.inputs.feeds.replica_batches import ReplicaBatches
from strategies.inputs.inspection import Pipeline
from strategies.inputs.rewriting.functions import called_with
from tfdist_values import PerReplicaSpec


def _check_same_records(marks: np.ndarray, serial: np.ndarray, has_data: bool) -> None:
    if (marks != marks[0]).any():
        raise ValueError(
            f"worker 0 and worker {(marks != marks[0]).argmax()} read different records for one "
            f"batch, so they list different files or hold different data. {OWN_DATA} If they do "
            "hold the same files, delete the dataset's cache files."
        )
    if has_data:
        Pipeline.find(int(serial)).on_step(int(marks[0]))


class LoadedBatches(GlobalBatches):
    """The only worker has loaded the whole batch."""

    def uncut(self) -> "WholeLoadedBatches":
        return WholeLoadedBatches(self._communicator, self.layout)

    def read(self, iterators: Sequence[Any], serial: tf.Tensor) -> tuple[tf.Tensor, Any]:
        is_data, mark, leaves = iterators[0].get_next()
        noted, _ = self._on_host(self._note, [is_data, mark, serial], [], [])
        return self.divide(noted, mark, serial, leaves)

    def _note(
        self, is_data: np.ndarray, mark: np.ndarray, serial: np.ndarray, arrays: list[np.ndarray]
    ) -> tuple[bool, list[np.ndarray]]:
        _check_same_records(mark[None], serial, bool(is_data))
        return bool(is_data), arrays


class WholeLoadedBatches(LoadedBatches, WholeBatches):
    """Yields each loaded batch uncut and on the host."""


class OwnSlices(ReplicaBatches):
    """Each worker has loaded its own replicas' slices of the global batch."""

    def __init__(self, communicator: Communicator, layout: Layout) -> None:
        self._by_replica = GlobalBatches(communicator, layout)._slice_specs()
        count = communicator.num_replicas
        sizes = {spec.shape[0] if spec.shape.rank else None for spec in layout.specs}
        each = None if (rows := sizes.pop()) is None or sizes or rows % count else rows // count
        slices = Layout(layout.nest([with_rows(spec, each) for spec in layout.specs]))
        super().__init__(communicator, slices, endless=each is not None)

    def _identity(self) -> tuple[Any, ...]:
        return (*super()._identity(), tuple(map(tuple, self._by_replica)))

    @functools.cached_property
    def element_spec(self) -> Any:
        return self.layout.nest_replicas(self._by_replica, lambda specs: PerReplicaSpec(*specs))

    def read(self, iterators: Sequence[Any], serial: tf.Tensor) -> tuple[tf.Tensor, Any]:
        has_data, slices = super().read(iterators, serial)
        for leaves, specs in zip(slices, self._by_replica, strict=True):
            for leaf, spec in zip(leaves, specs, strict=True):
                if tf.is_symbolic_tensor(leaf):  # The pipeline has one type for all sizes.
                    leaf.set_shape(spec.shape)
        return has_data, slices

    def _check(self, marks: np.ndarray, serial: np.ndarray, has_data: bool) -> None:
        # A mark names the worker that made it, which shows up another's iterator checkpoint.
        firsts = np.cumsum([0, *self._communicator.replicas_by_worker[:-1]])
        _check_same_records(marks ^ firsts, serial, has_data)


class JoinedBatches(GlobalBatches):
    """The workers that have loaded a batch, or some rows of it, send it to the others.

    Args:
        communicator: The replicas.
        layout: That of a finished batch.
        parsed: That of a batch before the `final` maps.
        final: The map stages to run on the joined batch.
    """

    def __init__(
        self, communicator: Communicator, layout: Layout, parsed: Layout, final: Sequence[Any]
    ) -> None:
        super().__init__(communicator, layout)
        self._parsed, self._final = parsed, tuple(final)

    def _identity(self) -> tuple[Any, ...]:
        return (*super()._identity(), self._final)

    def uncut(self) -> "WholeJoinedBatches":
        return WholeJoinedBatches(self._communicator, self.layout, self._parsed, self._final)

    def gpu_iterators(self, datasets: Sequence[tf.data.Dataset]) -> list[Any]:
        return list(map(iter, datasets))  # A batch exists only after the exchange.

    def read(self, iterators: Sequence[Any], serial: tf.Tensor) -> tuple[tf.Tensor, Any]:
        is_data, mark, (owners, leaves) = iterators[0].get_next()
        is_data, leaves = self._on_host(
            self._join, [is_data, mark, serial, owners], leaves, self._parsed.specs
        )
        if owners.shape.rank:  # The parts of a batch have left its size open.
            with tf.device(self.workers.host):
                leaves = tf.cond(is_data, lambda: self._finished(leaves), self._fillers)
        return is_data, self._cut(leaves)

    def _finished(self, leaves: Sequence[tf.Tensor]) -> tuple[Any, ...]:
        specs = self._parsed.specs
        sized = [tf.ensure_shape(v, spec.shape) for v, spec in zip(leaves, specs, strict=True)]
        return self.layout.leaves(called_with(self._parsed.nest(sized), self._final))

    def _fillers(self) -> tuple[Any, ...]:
        return tuple(map(filler, self._specs))

    def _join(
        self,
        is_data: np.ndarray,
        mark: np.ndarray,
        serial: np.ndarray,
        owners: np.ndarray,
        arrays: list[np.ndarray],
    ) -> tuple[bool, list[np.ndarray]]:
        marks = self._states(is_data, mark)[:, 1] ^ np.arange(self.workers.size)
        _check_same_records(marks, serial, bool(is_data))
        if not is_data:
            return False, arrays
        if owners.ndim == 0:
            return True, self.workers.broadcast_arrays("a parsed batch", arrays, int(owners))
        by_worker = self.workers.gather_arrays("the rows of a batch", arrays)
        parts = [by_worker[worker] for worker in np.unique(owners)]
        places = np.argsort(np.argsort(owners, kind="stable"))
        return True, [np.concatenate(pieces)[places] for pieces in zip(*parts, strict=True)]


class WholeJoinedBatches(JoinedBatches, WholeBatches):
    """Yields each joined batch uncut and on the host."""
