"""Copies each replica's rows of the next batch to its GPU, while the step before it runs.

The feeds go on reading and comparing batches on the host. A leaf that they pass on unchanged still
names its copies, and one that they replace, as with the chief's, is copied when the step starts.
"""

import collections
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from strategies.cluster.devices import copy_to, is_gpu
from strategies.collectives.communicator import Communicator
from strategies.inputs import batch_spec
from tfdist_values import _tf

_COPIES = "_tfdist_on_gpus"


def can_prefetch(communicator: Communicator, specs: Sequence[Any]) -> bool:
    """Whether all workers' replicas are GPUs, and the leaves dense rows that a GPU can hold."""
    are_alike = communicator.workers.size == 1 or communicator.has_device_collectives
    return (
        are_alike
        and all(map(is_gpu, communicator.devices))
        and all(
            isinstance(spec, tf.TensorSpec)
            and spec.shape.rank
            and (spec.dtype.is_numeric or spec.dtype.is_bool)
            for spec in specs
        )
    )


class GpuIterator:
    """Yields a prepared pipeline's elements on the host. It is eager, and has no checkpoint.

    Args:
        dataset: Endless elements of (is data, mark, leaves).
        host: Where it runs.
        rounds: For each element in turn, the GPUs that get a part of it.
    """

    def __init__(
        self, dataset: tf.data.Dataset, host: str, rounds: Sequence[Sequence[str]]
    ) -> None:
        devices = [device for gpus in rounds for device in (host, *gpus)]
        self._iterator = _tf.multi_device_iterator_ops.OwnedMultiDeviceIterator(
            dataset, devices, source_device=host
        )
        self._width = 1 + len(rounds[0])
        self._taken: collections.deque[Any] = collections.deque()

    def get_next(self) -> Any:
        if not tf.executing_eagerly():
            refuse([self], "read in a tf.function")
        if not self._taken:
            self._taken.extend(self._iterator.get_next())
        element, *parts = (self._taken.popleft() for _ in range(self._width))
        for position, leaf in enumerate(element[2]):
            setattr(leaf, _COPIES, [part[2][position] for part in parts])
        return element


def of_global_batches(dataset: tf.data.Dataset, communicator: Communicator) -> GpuIterator:
    """Each GPU gets its replica's slice of every element."""
    first, count = communicator.first_replica, communicator.num_replicas

    def with_slices(is_data: tf.Tensor, mark: tf.Tensor, leaves: Any) -> tf.data.Dataset:
        def cut(replica: tf.Tensor) -> Any:
            return is_data, mark, tuple(batch_spec.slice_rows(v, replica, count) for v in leaves)

        slices = tf.data.Dataset.range(first, first + len(communicator.devices)).map(cut)
        return tf.data.Dataset.from_tensors((is_data, mark, tuple(leaves))).concatenate(slices)

    host = communicator.workers.host
    return GpuIterator(dataset.flat_map(with_slices), host, [communicator.devices])


def of_replica_batches(dataset: tf.data.Dataset, host: str, gpus: Sequence[str]) -> GpuIterator:
    """The GPUs get one element each, in turn."""
    twice = dataset.flat_map(lambda *element: tf.data.Dataset.from_tensors(element).repeat(2))
    return GpuIterator(twice, host, [[gpu] for gpu in gpus])


def is_among(iterators: Sequence[Any]) -> bool:
    return any(isinstance(iterator, GpuIterator) for iterator in iterators)


def refuse(iterators: Sequence[Any], use: str) -> None:
    """Raises if any of `iterators` prefetches to the GPUs."""
    if is_among(iterators):
        raise ValueError(
            f"An iterator of prefetch_to_devices() cannot be {use}. Leave that call out, or only "
            "loop over it in Python and pass each batch to the step."
        )


def copies(leaf: Any) -> list[tf.Tensor] | None:
    """Returns the parts of a leaf that are on the GPUs already, if any."""
    return getattr(leaf, _COPIES, None)


def on_gpu(leaf: Any, gpu: str) -> Any:
    """Returns a leaf of one replica's batch on its GPU."""
    return (copies(leaf) or [copy_to(gpu, leaf)])[0]


def slices_on_gpus(leaf: tf.Tensor, communicator: Communicator) -> list[tf.Tensor]:
    """Returns each local replica's slice of a leaf of the global batch, on its GPU."""
    if ready := copies(leaf):
        return ready
    with tf.device(communicator.workers.host):
        return [
            copy_to(gpu, batch_spec.slice_rows(leaf, replica, communicator.num_replicas))
            for replica, gpu in enumerate(communicator.devices, communicator.first_replica)
        ]
