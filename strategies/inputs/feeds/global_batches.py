"""The feeds for pipelines in which every worker reads the whole global batch."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.collectives.communicator import Communicator
from strategies.inputs import batch_spec as batches
from strategies.inputs import gpu_prefetch
from strategies.inputs.batch_spec import Layout
from strategies.inputs.feeds.base import IDLE, OWN_DATA, Feed
from strategies.inputs.inspection import Pipeline
from strategies.runtime.logs import logger


class GlobalBatches(Feed):
    """Every worker reads each global batch, and keeps its replicas' rows.

    Where their batches differ, as after an unseeded shuffle, all use the chief's.
    """

    def __init__(self, communicator: Communicator, layout: Layout) -> None:
        layout.require_rows()
        super().__init__(communicator, layout, layout.specs)

    def uncut(self) -> "WholeBatches":
        """Returns a feed that reads the same pipeline, and yields whole batches."""
        return WholeBatches(self._communicator, self.layout)

    def gpu_iterators(self, datasets: Sequence[tf.data.Dataset]) -> list[Any]:
        return [gpu_prefetch.of_global_batches(datasets[0], self._communicator)]

    def _replicas(self) -> range:
        first = self._communicator.first_replica
        return range(first, first + len(self._communicator.devices))

    def _slice_specs(self) -> Sequence[Sequence[Any]]:
        def spec_of(spec: Any, replica: int) -> Any:
            rows = spec.shape[0] if spec.shape.rank else None
            if rows is not None:
                count = self._communicator.num_replicas
                rows = rows // count + (replica < rows % count)
            return batches.with_rows(spec, rows)

        return [[spec_of(spec, replica) for spec in self._specs] for replica in self._replicas()]

    def read(self, iterators: Sequence[Any], serial: tf.Tensor) -> tuple[tf.Tensor, Any]:
        is_data, mark, leaves = iterators[0].get_next()
        return self.divide(is_data, mark, serial, leaves)

    def divide(
        self, is_data: tf.Tensor, mark: tf.Tensor, serial: tf.Tensor, leaves: Any
    ) -> tuple[tf.Tensor, Any]:
        if self.workers.size > 1:
            is_data, leaves = self._on_host(
                self._agree, [is_data, mark, serial], leaves, self._specs
            )
        with tf.device(self.workers.host):  # Or all rows would pass through the first GPU.
            return is_data, self._cut(leaves)

    def _cut(self, leaves: Any) -> list[list[Any]]:
        count = self._communicator.num_replicas
        by_leaf = [
            gpu_prefetch.copies(leaf)
            or [batches.slice_rows(leaf, r, count) for r in self._replicas()]
            for leaf in leaves
        ]
        return list(map(list, zip(*by_leaf, strict=True)))

    def _states(self, is_data: np.ndarray, mark: np.ndarray | int) -> np.ndarray:
        """Returns (is data, mark) for each worker, and passes their flags round."""
        with self.workers.exchange(self._name) as transport:
            mine = np.array([is_data, mark, self.workers.flags.encode()], np.int64)
            states = transport.gather(mine.view(np.uint8)).view(np.int64)
        self.workers.flags.receive(states[:, 2].tolist())
        return states[:, :2]

    def _agree(
        self, is_data: np.ndarray, mark: np.ndarray, serial: np.ndarray, arrays: list[np.ndarray]
    ) -> tuple[bool, list[np.ndarray]]:
        pipeline = Pipeline.find(int(serial))
        # Batches from one cache are alike even if the workers' own data is not.
        unchecked = self.workers.index > 0 and pipeline.has_file_cache
        states = self._states(
            is_data, IDLE if unchecked and not pipeline.sources_compared else mark
        )
        if (states == states[0]).all():
            return bool(is_data), arrays
        self._check_same_data(pipeline, states[:, 0], IDLE in states[:, 1])
        return bool(states[0, 0]), self.workers.broadcast_arrays("the chief's batch", arrays)

    def _check_same_data(self, pipeline: Pipeline, have_data: np.ndarray, idle: bool) -> None:
        if not pipeline.sources_compared:
            digests = self.workers.gather_bytes("the comparison of datasets", pipeline.digests())
            for worker, theirs in enumerate(digests):
                if theirs[:8] != digests[0][:8]:
                    raise ValueError(
                        f"worker 0 and worker {worker} hold different data, so rows would be lost "
                        f"when each global batch is divided. {OWN_DATA}"
                    )
            pipeline.sources_compared = True
            if idle and pipeline.has_python_source:
                logger.warning("Only the chief fills the cache, so all use its rows. %s", OWN_DATA)
            elif len(set(digests)) > 1:
                logger.warning("The workers' files differ, so all use the chief's. %s", OWN_DATA)
            elif not idle and (pipeline.has_python_source or not pipeline.is_random):
                logger.warning("The workers' batches differ, so all use the chief's. %s", OWN_DATA)
        if not have_data.all() and not pipeline.is_random and not idle:
            raise ValueError(
                f"The data of worker {have_data.argmin()} ended before that of worker "
                f"{have_data.argmax()}, so they hold different data. {OWN_DATA}"
            )


class WholeBatches(GlobalBatches):
    """Yields each global batch uncut and on the host, for a consumer that splits it itself."""

    @functools.cached_property
    def element_spec(self) -> Any:
        return self.layout.nest(self._specs)

    def element(self, slices: Sequence[Sequence[Any]]) -> Any:
        return self.layout.nest(slices[0])

    def remembered(self, element: Any) -> Any:
        return element

    def _cut(self, leaves: Any) -> list[list[Any]]:
        return [list(leaves)]
