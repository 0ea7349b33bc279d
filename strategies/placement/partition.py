"""`Partition`, which says which rows of a sharded tensor each replica holds."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from strategies.replicas.context import ReplicaContext
from strategies.replicas.gradients import is_recorded

# A Python int where the trace knows it, and else an int32 scalar.
Length: TypeAlias = Any


def length(value: Any, axis: int = 0) -> Length:
    """Returns the length of one axis of a dense, ragged or sparse tensor."""
    known = value.shape[axis] if value.shape.rank is not None else None
    if known is not None:
        return known
    return value.nrows(tf.int32) if isinstance(value, tf.RaggedTensor) else tf.shape(value)[axis]


def select(condition: Any, then: Any, otherwise: Any) -> Any:
    """Does `tf.where` for a scalar condition, and adds no operation if the trace knows it."""
    if tf.is_tensor(condition):
        return tf.where(condition, then, otherwise)
    return then if condition else otherwise


def zero_unless(condition: Any, value: tf.Tensor) -> tf.Tensor:
    """Returns `value` or zeros. Both have a gradient, so all replicas trace one backward pass."""
    return value if condition is True else tf.where(condition, value, tf.zeros((), value.dtype))


@dataclasses.dataclass(eq=False)
class Partition:
    """A division of `rows` rows into consecutive runs, one for each replica.

    An axis that it divides may hold several entries for each row, as after a reshape. A replica
    with no rows computes a copy of another's, which is left out of every result: many kernels
    crash on an empty batch.

    Attributes:
        replica: The replica whose run `start` and `size` describe.
        rows: The number of rows on all replicas, or None if only an all-gather can tell.
        start: The first row that this replica computes.
        size: The number of rows that it computes.
        has_rows: Whether those rows are its own, and not a copy.
        uneven_widths: Whether the replicas' tensors may differ along their other axes too.
        is_one_row_each: Whether every replica holds one row, and all rows have one shape.
        is_of_batch: Whether the rows are the batch's, and not those of a sum over it.
    """

    replica: ReplicaContext
    rows: Length
    start: Length
    size: Length
    has_rows: Any
    uneven_widths: bool = False
    is_one_row_each: bool = False
    is_of_batch: bool = True

    @classmethod
    def even(cls, replica: ReplicaContext, rows: Length) -> "Partition":
        """Divides the rows evenly. The first replicas take one more, if need be."""
        each, rest = rows // replica.count, rows % replica.count
        takes_more, has_rows = replica.global_index < rest, replica.global_index < rows
        start = replica.global_index * each + select(takes_more, replica.global_index, rest)
        size = select(has_rows, each + select(takes_more, 1, 0), select(rows > 0, 1, 0))
        return cls(replica, rows, select(has_rows, start, 0), size, has_rows)

    @classmethod
    def of_counts(cls, replica: ReplicaContext, counts: Any, uneven_widths: bool) -> "Partition":
        """Gives each replica its count. One with 0 copies the first replica that has rows."""
        index = replica.global_index
        if not tf.is_tensor(counts):
            source = index if counts[index] else next((r for r, n in enumerate(counts) if n), 0)
            start, rows = sum(counts[:source]), sum(counts)
        else:
            first = tf.argmax(tf.sign(counts), output_type=tf.int32)
            source = tf.where(counts[index] > 0, index, first)
            start, rows = tf.reduce_sum(counts[:source]), tf.reduce_sum(counts)
        return cls(replica, rows, start, counts[source], counts[index] > 0, uneven_widths)

    @classmethod
    def one_row_each(cls, replica: ReplicaContext) -> "Partition":
        """Gives row i to replica i, as for the shards of a variable."""
        return cls(replica, replica.count, replica.global_index, 1, True, is_one_row_each=True)

    @classmethod
    def unknown(cls, replica: ReplicaContext) -> "Partition":
        """Describes a tensor of which each replica holds any number of rows."""
        return cls(replica, None, None, None, True)

    def local_length(self, whole: Length) -> Length:
        """Returns this replica's length of a divided axis, given the axis's whole length."""
        whole = tf.cast(whole, tf.int32) if tf.is_tensor(whole) else whole
        return whole // select(self.rows > 0, self.rows, 1) * self.size

    def whole_length(self, local: Length) -> Length:
        """Returns the whole length of a divided axis, given this replica's length of it."""
        return local // select(self.size > 0, self.size, 1) * self.rows

    def fraction(self, dtype: tf.DType) -> tf.Tensor:
        """Returns this replica's fraction of the rows."""
        own = tf.cast(select(self.has_rows, self.size, 0), tf.float64)
        return tf.cast(own / tf.cast(self.rows, tf.float64), dtype)

    def bounds(self, entries: Length) -> tuple[Length, Length]:
        """Returns the start and the length of this replica's part of an axis of `entries`.

        An axis of length 1 stays whole, so that it still broadcasts.
        """
        each = entries // select(self.rows > 0, self.rows, 1)
        return self.start * each, select(entries == 1, 1, self.size * each)

    def own(self, whole: Any, axis: int = 0) -> Any:
        """Returns the rows of a whole tensor that this replica computes."""
        return _slice(whole, axis, *self.bounds(length(whole, axis)))

    def without_copy(self, local: Any, axis: int = 0) -> Any:
        """Returns `local`, or none of it on a replica that only computes a copy."""
        if self.has_rows is True:
            return local
        return _slice(local, axis, 0, select(self.has_rows, length(local, axis), 0))

    def gather_any(self, local: Any, axis: int = 0) -> Any:
        """All-gathers a dense, ragged or sparse value of any length. Uneven widths are padded."""
        own = self.without_copy(local, axis)
        if isinstance(own, tf.Tensor) and self.uneven_widths:
            own = self._padded(own, axis)
        (whole,) = self.replica.gather([own], axis)
        if isinstance(own, tf.RaggedTensor) and is_recorded(own.flat_values):
            return whole.with_flat_values(*self.replica.gather([own.flat_values], 0))
        if isinstance(own, tf.SparseTensor) and is_recorded(own.values):
            return whole.with_values(*self.replica.gather([own.values], 0))
        return whole

    def _padded(self, own: tf.Tensor, axis: int) -> tf.Tensor:
        (longest,) = self.replica.reduce("MAX", [tf.shape(own)], "the longest row")
        missing = (longest - tf.shape(own)) * tf.one_hot(axis, own.shape.rank, 0, 1)
        paddings = tf.stack([tf.zeros_like(missing), missing], 1)
        return tf.pad(own, paddings, constant_values=tf.zeros((), own.dtype))


def _slice(value: Any, axis: int, start: Length, size: Length) -> Any:
    if isinstance(value, tf.SparseTensor):
        return _sparse_slice(value, start, size)
    return value[(*[slice(None)] * axis, slice(start, start + size))]


def _sparse_slice(value: tf.SparseTensor, start: Length, size: Length) -> tf.SparseTensor:
    others = value.dense_shape[1:]

    def with_first(first: Length, rest: Sequence[Any]) -> tf.Tensor:
        return tf.concat([[tf.cast(first, tf.int64)], rest], 0)

    part = tf.sparse.slice(value, with_first(start, 0 * others), with_first(size, others))
    if value.shape.rank:
        part.set_shape([size if isinstance(size, int) else None, *value.shape[1:]])
    return part
