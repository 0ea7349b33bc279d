"""The partition of a sharded weight: its rows are dealt out to the replicas in turn.

Frequent ids tend to be neighbours in an embedding table, so runs of rows would load one replica.
"""

import dataclasses
import functools
import math
from typing import Any

import tensorflow as tf

from strategies.collectives import request
from strategies.placement.partition import Partition
from strategies.placement.redistribute import with_gradient
from strategies.replicas import scatter
from strategies.replicas.context import ReplicaContext
from strategies.runtime import xla
from tfdist_values import _tf

_MOST_PADDING = 1.125


@dataclasses.dataclass(frozen=True)
class Layout:
    """Which elements of a tensor each of `count` replicas holds. Replica i has row i, i + count...

    A row is an entry of the first axis. Where those are too few to deal out evenly, as in a
    convolution's kernel, the first axes count as one. Shards are padded to one number of rows.
    """

    shape: tuple[int, ...]
    count: int

    @functools.cached_property
    def row_shape(self) -> tuple[int, ...]:
        for axes in range(1, len(self.shape)):
            rows = math.prod(self.shape[:axes])
            if rows + -rows % self.count <= _MOST_PADDING * rows:
                return self.shape[axes:]
        return ()

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // math.prod(self.row_shape)

    @property
    def shard_shape(self) -> tuple[int, ...]:
        return (-(-self.rows // self.count), *self.row_shape)

    def rows_of(self, replica: int) -> int:
        """Returns the number of rows in a replica's shard, without its padding."""
        return len(range(replica, self.rows, self.count))

    def own(self, whole: tf.Tensor, replica: int) -> tf.Tensor:
        """Returns a replica's rows of a whole tensor, without padding."""
        return tf.reshape(whole, [self.rows, *self.row_shape])[replica :: self.count]

    def deal(self, whole: tf.Tensor) -> tf.Tensor:
        """Returns all shards of a whole tensor, stacked."""
        rows = _padded(tf.reshape(whole, [self.rows, -1]), self.shard_shape[0] * self.count)
        dealt = tf.transpose(tf.reshape(rows, [self.shard_shape[0], self.count, -1]), [1, 0, 2])
        return tf.reshape(dealt, [self.count, *self.shard_shape])

    def join(self, shards: tf.Tensor) -> tf.Tensor:
        """Reverses `deal`."""
        rows = tf.transpose(tf.reshape(shards, [self.count, self.shard_shape[0], -1]), [1, 0, 2])
        rows = tf.reshape(rows, [self.count * self.shard_shape[0], -1])
        return tf.reshape(rows[: self.rows] if self.rows % self.count else rows, self.shape)

    def row_ids(self, ids: tf.Tensor) -> tf.Tensor:
        """Returns, as a vector, the rows that make up some entries of the first axis."""
        ids, each = tf.cast(tf.reshape(ids, [-1]), tf.int64), self.rows // self.shape[0]
        if each == 1:
            return ids
        return tf.reshape(ids[:, None] * each + tf.range(each, dtype=tf.int64), [-1])


class Dealt(Partition):
    """One replica's side of a `Layout`. Its local tensors have no padding.

    Args:
        replica: The replica in progress.
        layout: That of the weight.
        name: What the exchanges call the weight. It must be the same on all workers.
    """

    def __init__(self, replica: ReplicaContext, layout: Layout, name: str) -> None:
        super().__init__(replica, None, None, None, True)
        self.layout, self._name = layout, name

    def padded(self, local: tf.Tensor) -> tf.Tensor:
        """Returns a local tensor in the shape of a shard."""
        return _padded(local, self.layout.shard_shape[0])

    def unpadded(self, shard: tf.Tensor) -> tf.Tensor:
        """Reverses `padded`."""
        rows = self.layout.rows_of(self.replica.global_index)
        return shard if rows == self.layout.shard_shape[0] else shard[:rows]

    def gather_any(self, local: Any, axis: int = 0) -> tf.Tensor:
        """All-gathers the whole tensor. The gradient of that is `sum_own`."""
        with _tf.record.stop_recording():
            asked = request.stacking([self.padded(local)[None]], f"the all-gather of {self._name}")
            whole = self.layout.join(self.replica.exchange(asked)[0])
            if not self.replica.communicator.has_device_collectives:
                whole = self.replica.communicator.workers.after_freeing_results(whole)
        return with_gradient(self.replica, local, whole, self.sum_own)

    def sum_own(self, part: tf.Tensor) -> tf.Tensor:
        """Reduce-scatters: returns this replica's rows of the sum of the replicas' `part`."""
        with _tf.record.stop_recording():
            wide = tf.cast(part, request.working_dtype("SUM", part.dtype))
            asked = request.scattering([self.layout.deal(wide)], f"the gradient of {self._name}")
            own = self.unpadded(tf.cast(self.replica.exchange(asked)[0][0], part.dtype))
            # TensorFlow neither reuses memory that Python has filled, as for clipping, nor frees
            # it before the next exchange. A copy of its own does not double the gradients.
            own = tf.raw_ops.DeepCopy(x=own)
        return with_gradient(self.replica, part, own, self.gather_any)

    @xla.left_alone()  # Its shapes depend on the ids, so XLA would compile it for every batch.
    def look_up(self, local: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        """Returns entries of the whole tensor's first axis. Each distinct id travels once."""
        distinct, places = tf.unique(self.layout.row_ids(ids))
        by_owner = self._by_owner(distinct)
        asked, lengths = scatter.send_parts(
            self.replica, by_owner(distinct), 0, f"the ids for {self._name}"
        )
        found = tf.gather(local, asked // self.layout.count)
        parts = tf.split(found, lengths, 0, self.layout.count)
        rows, _ = scatter.send_parts(self.replica, parts, 0, f"the rows of {self._name}")
        arrival = tf.math.invert_permutation(tf.concat(by_owner(tf.range(tf.size(distinct))), 0))
        shape = tf.concat([tf.shape(ids), tf.constant(self.layout.shape[1:], tf.int32)], 0)
        result = tf.reshape(tf.gather(rows, tf.gather(arrival, places)), shape)
        result.set_shape(ids.shape.concatenate(self.layout.shape[1:]))
        return result

    @xla.left_alone()
    def to_owners(self, part: tf.IndexedSlices) -> tf.IndexedSlices:
        """Is `sum_own` for a sparse gradient, and gives one of the shard. Repeats stay apart."""
        ids = self.layout.row_ids(part.indices)
        by_owner, name = self._by_owner(ids), f"the sparse gradient of {self._name}"
        rows = tf.reshape(part.values, [-1, *self.layout.row_shape])
        own, _ = scatter.send_parts(self.replica, by_owner(ids), 0, name)
        lengths = tf.stack([tf.size(part) for part in by_owner(ids)])
        values = scatter.all_to_all(self.replica, tf.concat(by_owner(rows), 0), 0, 0, lengths, name)
        shape = tf.constant(self.layout.shard_shape, tf.int64)
        return tf.IndexedSlices(values, own // self.layout.count, shape)

    def _by_owner(self, ids: tf.Tensor) -> Any:
        """Returns a function that divides a tensor, with an entry for each id, among the owners."""
        owners = tf.cast(ids % self.layout.count, tf.int32)
        places = tf.dynamic_partition(tf.range(tf.size(ids)), owners, self.layout.count)
        return lambda entries: [tf.gather(entries, own) for own in places]


def _padded(value: tf.Tensor, rows: int) -> tf.Tensor:
    if value.shape[0] == rows:
        return value
    return tf.pad(value, [[0, rows - value.shape[0]], *[[0, 0]] * (value.shape.rank - 1)])
