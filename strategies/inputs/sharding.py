"""The ways in which a worker's pipeline feeds its replicas.

A feed's pipeline never ends. After the data come fillers: empty batches that are marked as such. So
a worker can always take a step's input, and learn from the others whether there is a step at all.
"""

import abc
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from strategies.cluster.devices import is_gpu
from strategies.collectives.communicator import Communicator
from strategies.inputs import batch_spec as batches
from strategies.inputs import gpu_prefetch, replica_rows
from strategies.inputs.batch_spec import Layout
from strategies.inputs.inspection import Pipeline
from strategies.runtime.logs import logger
from tfdist_values import PerReplica, PerReplicaSpec, _tf

OWN_DATA = (
    "Give every worker the same data. If each is meant to have its own, set the dataset's "
    "auto_shard_policy to OFF, or use strategy.distribute_datasets_from_function."
)
# The mark of a worker that leaves the reading of a batch to the chief.
IDLE = -1


def padded(elements: tf.data.Dataset | None, mark: int, specs: Any, buffer: int) -> tf.data.Dataset:
    """Returns `elements`, which are (is data, mark, values of `specs`), then endless fillers."""

    def filler(_: Any) -> tuple[Any, ...]:
        return False, tf.constant(mark, tf.int64), tf.nest.map_structure(batches.filler, specs)

    fillers = tf.data.Dataset.range(1).map(filler).repeat()
    return (fillers if elements is None else elements.concatenate(fillers)).prefetch(buffer)


def retyped(dataset: tf.data.Dataset, spec: Any) -> tf.data.Dataset:
    """Returns a dataset that states other shapes for the same elements."""
    return _tf.dataset_ops._RestructuredDataset(dataset, spec)


def different_lists(worker: int) -> ValueError:
    return ValueError(
        f"worker 0 and worker {worker} list different files, or in another order, so they cannot "
        f"divide them. Sort the names. {OWN_DATA}"
    )


class Route(NamedTuple):
    """What one iterator reads.

    Attributes:
        feed: What turns the elements into steps.
        datasets: One for the worker, or one for each of its replicas.
        cursor: If the pipeline has been rewritten, the `division.Cursor` of this pass over it.
    """

    feed: "Feed"
    datasets: Sequence[tf.data.Dataset]
    cursor: Any = None


class Feed(abc.ABC):
    """Holds no data, so all datasets of one kind share their traces."""

    def __init__(self, communicator: Communicator, layout: Layout, specs: Sequence[Any]) -> None:
        self._communicator, self.workers = communicator, communicator.workers
        self.layout, self._specs = layout, tuple(specs)
        self._name = f"the next batch of {', '.join(spec.dtype.name for spec in specs)}"
        self.to_device = True

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._identity() == self._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[Any, ...]:
        return (self._communicator, self._specs, repr(self.layout.structure), self.to_device)

    def place(self, options: tf.distribute.InputOptions) -> None:
        placed = options.experimental_place_dataset_on_device
        self.to_device = options.experimental_fetch_to_device or placed

    def buffer(self, options: tf.distribute.InputOptions) -> int:
        """Returns how many elements to prefetch."""
        each = len(self._communicator.devices) if isinstance(self, ReplicaBatches) else 1
        return each * options.experimental_per_replica_buffer_size

    def prepare(self, leaves: tf.data.Dataset, mark: int | None, buffer: int) -> tf.data.Dataset:
        """Returns (is data, mark, leaves) for ever. With no `mark`, it is their fingerprint."""

        def marked(*values: Any) -> tuple[Any, ...]:
            stamp = batches.fingerprint(values) if mark is None else tf.constant(mark, tf.int64)
            return True, stamp, values

        return padded(leaves.map(marked), mark or 0, self._specs, buffer)

    @functools.cached_property
    def element_spec(self) -> Any:
        return self.layout.nest_replicas(self._slice_specs(), lambda s: PerReplicaSpec(*s))

    def element(self, slices: Sequence[Sequence[Any]]) -> Any:
        devices = self._communicator.devices
        if self.to_device and (len(devices) > 1 or is_gpu(devices[0])):
            pairs = zip(devices, slices, strict=True)
            slices = [[gpu_prefetch.on_gpu(v, device) for v in own] for device, own in pairs]
        return self.remembered(self.layout.nest_replicas(slices, PerReplica))

    def remembered(self, element: Any) -> Any:
        """Lets a step know an element's plain tensors for this worker's rows, if they are."""
        communicator = self._communicator
        are_rows = len(communicator.devices) == 1 < communicator.num_replicas
        return replica_rows.remember(element) if are_rows else element

    @abc.abstractmethod
    def gpu_iterators(self, datasets: Sequence[tf.data.Dataset]) -> list[Any]:
        """Returns iterators for `read` that prefetch to the GPUs, if this feed can use such."""

    @abc.abstractmethod
    def _slice_specs(self) -> Sequence[Sequence[Any]]:
        """The specs of each local replica's leaves."""

    @abc.abstractmethod
    def read(self, iterators: Sequence[Any], serial: tf.Tensor) -> tuple[tf.Tensor, Any]:
        """Returns whether there is a step, and each local replica's leaves for it."""

    def _on_host(
        self, function: Any, header: list[tf.Tensor], values: Any, specs: Any
    ) -> tuple[tf.Tensor, Any]:
        """Calls `function(*header, arrays)`, which returns whether to go on, and new arrays."""
        pieces = tf.nest.flatten(values, expand_composites=True)

        def call(arrays: list[np.ndarray]) -> list[np.ndarray]:
            going_on, results = function(*arrays[: len(header)], arrays[len(header) :])
            return [np.asarray(going_on and not self.workers.flags.stopped), *results]

        dtypes = [tf.bool, *(piece.dtype for piece in pieces)]
        going_on, *results = self.workers.on_host("next batch", call, header + pieces, dtypes)
        if not tf.executing_eagerly():
            going_on.set_shape([])
            results = [tf.ensure_shape(r, p.shape) for r, p in zip(results, pieces, strict=True)]
        # An eager sparse value would insist on its own shape, where the result is another's batch.
        structure = specs if tf.executing_eagerly() else values
        return going_on, tf.nest.pack_sequence_as(structure, results, expand_composites=True)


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


class ReplicaBatches(Feed):
    """Each worker has data of its own, in batches for one replica.

    A replica that has run out gets empty batches until all have.
    """

    def __init__(self, communicator: Communicator, layout: Layout, endless: bool) -> None:
        may_be_empty = not endless and communicator.num_replicas > 1
        specs = [batches.with_rows(s, None) if may_be_empty else s for s in layout.specs]
        super().__init__(communicator, layout, specs)

    def _slice_specs(self) -> Sequence[Sequence[Any]]:
        return [self._specs] * len(self._communicator.devices)

    def gpu_iterators(self, datasets: Sequence[tf.data.Dataset]) -> list[Any]:
        gpus, step = self._communicator.devices, len(datasets)
        return [
            gpu_prefetch.of_replica_batches(dataset, self.workers.host, gpus[index::step])
            for index, dataset in enumerate(datasets)
        ]

    def read(self, iterators: Sequence[Any], serial: tf.Tensor) -> tuple[tf.Tensor, Any]:
        count = len(self._communicator.devices)
        taken = [iterators[replica % len(iterators)].get_next() for replica in range(count)]
        have_data, marks, slices = zip(*taken, strict=True)
        if self._communicator.num_replicas == 1:
            return have_data[0], slices
        if self.workers.size == 1 and not tf.executing_eagerly():
            with tf.device(self.workers.host):
                return self._any_has_data(have_data), self._with_widths(have_data, slices)
        return self._on_host(
            self._agree, [tf.stack(have_data), marks[0], serial], slices, self._slice_specs()
        )

    def _any_has_data(self, have_data: Sequence[tf.Tensor]) -> tf.Tensor:
        some, checks = tf.reduce_any(have_data), []
        try:
            self.layout.require_rows()
        except ValueError as error:  # Only a replica that runs out before the others needs rows.
            checks.append(tf.Assert(tf.equal(some, tf.reduce_all(have_data)), [str(error)]))
        with tf.control_dependencies(checks):
            return tf.identity(some)

    def _with_widths(self, have_data: Sequence[tf.Tensor], slices: Sequence[Any]) -> list[Any]:
        """Gives each filler the widths of the first replica's batch that is data."""
        filled = [list(leaves) for leaves in slices]
        for position, spec in enumerate(self._specs):
            if not isinstance(spec, tf.TensorSpec) or spec.shape[1:].is_fully_defined():
                continue
            widths = tf.shape(slices[-1][position])[1:]
            for is_data, leaves in reversed(list(zip(have_data, slices, strict=True))):
                widths = tf.cond(
                    is_data, lambda v=leaves[position]: tf.shape(v)[1:], lambda w=widths: w
                )
            for is_data, leaves in zip(have_data, filled, strict=True):
                leaf = leaves[position]
                empty = functools.partial(tf.zeros, tf.concat([[0], widths], 0), leaf.dtype)
                leaves[position] = tf.cond(is_data, lambda leaf=leaf: leaf, empty)
                leaves[position].set_shape(spec.shape)
        return filled

    def _agree(
        self, have_data: np.ndarray, mark: np.ndarray, serial: np.ndarray, arrays: list[np.ndarray]
    ) -> tuple[bool, list[np.ndarray]]:
        width = len(arrays) // len(have_data)
        first = int(have_data.argmax()) * width
        shapes = [np.array(array.shape, np.int64) for array in arrays[first : first + width]]
        head = [have_data.any(), have_data.all(), mark, self.workers.flags.encode()]
        states = self.workers.gather_arrays(self._name, [np.array(head, np.int64), *shapes])
        some, every, marks, flags = np.transpose([state[0] for state in states])
        self.workers.flags.receive(flags.tolist())
        self._check(marks, serial, bool(some.any()))
        if every.all() or not some.any():
            return bool(some.any()), arrays
        self.layout.require_rows()
        # A filler has 0 for every size that the spec leaves open, which few models accept.
        model = states[some.argmax()][1:]
        for replica in np.flatnonzero(~have_data):
            for piece in self._dense_pieces:
                position = replica * width + piece
                arrays[position] = np.zeros((0, *model[piece][1:]), arrays[position].dtype)
        return True, arrays

    def _check(self, marks: np.ndarray, serial: np.ndarray, has_data: bool) -> None:
        """Raises unless the workers' marks show that they have divided the same data."""
        if (marks != marks[0]).any():
            raise different_lists(int((marks != marks[0]).argmax()))

    @functools.cached_property
    def _dense_pieces(self) -> list[int]:
        """Where the dense leaves with rows stand among one replica's flattened tensors."""
        positions, position = [], 0
        for spec in self._specs:
            if isinstance(spec, tf.TensorSpec) and batches.has_rows(spec):
                positions.append(position)
            position += len(tf.nest.flatten(spec, expand_composites=True))
        return positions
