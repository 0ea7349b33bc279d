"""The feed for pipelines in which each worker has batches of its own."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.collectives.communicator import Communicator
from strategies.inputs import batch_spec as batches
from strategies.inputs import gpu_prefetch
from strategies.inputs.batch_spec import Layout
from strategies.inputs.feeds.base import Feed, different_lists


class ReplicaBatches(Feed):
    """Each worker has data of its own, in batches for one replica.

    A replica that has run out gets empty batches until all have.
    """

    def __init__(self, communicator: Communicator, layout: Layout, endless: bool) -> None:
        may_be_empty = not endless and communicator.num_replicas > 1
        specs = [batches.with_rows(s, None) if may_be_empty else s for s in layout.specs]
        super().__init__(communicator, layout, specs)

    def buffer(self, options: tf.distribute.InputOptions) -> int:
        return len(self._communicator.devices) * super().buffer(options)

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
