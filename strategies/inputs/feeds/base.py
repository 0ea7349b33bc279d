"""`Feed`, and the parts of a pipeline that all feeds share."""

import abc
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from strategies.cluster.devices import is_gpu
from strategies.collectives.communicator import Communicator
from strategies.inputs import batch_spec as batches
from strategies.inputs import gpu_prefetch, replica_rows
from strategies.inputs.batch_spec import Layout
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
        return options.experimental_per_replica_buffer_size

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
        if tf.executing_eagerly() and all(map(operator.is_, results, pieces)):
            return going_on, values  # Packing them again would slow a short step.
        if not tf.executing_eagerly():
            going_on.set_shape([])
            results = [tf.ensure_shape(r, p.shape) for r, p in zip(results, pieces, strict=True)]
        # An eager sparse value would insist on its own shape, where the result is another's batch.
        structure = specs if tf.executing_eagerly() else values
        return going_on, tf.nest.pack_sequence_as(structure, results, expand_composites=True)
