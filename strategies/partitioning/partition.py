"""How rows are divided among the replicas, and the differentiable moves between part and whole.

The gradient of a tensor that all replicas hold alike is the sum of their gradients of it. What
`gather` and `total` return gets the same gradient on every replica, as long as it only reaches
a replica's own rows through `varying`. So those two need no exchange on the way back.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from strategies.collectives import request
from strategies.inputs import batch_spec
from strategies.replicas.context import ReplicaContext
from strategies.replicas.gradients import is_recorded
from tfdist_values import _tf

# A Python int where the trace knows it, and else an int32 scalar.
Length: TypeAlias = Any


def length(value: Any, axis: int = 0) -> Length:
    known = value.shape[axis] if value.shape.rank is not None else None
    if known is not None:
        return known
    if isinstance(value, tf.Tensor):
        return tf.shape(value)[axis]
    return tf.cast(batch_spec.count_rows(value), tf.int32)


def select(condition: Any, then: Any, otherwise: Any) -> Any:
    """`tf.where` for a scalar condition, which adds no operation if that is known."""
    if tf.is_tensor(condition):
        return tf.where(condition, then, otherwise)
    return then if condition else otherwise


def zero_unless(condition: Any, value: tf.Tensor) -> tf.Tensor:
    """Keeps the path for gradients either way, so that all replicas trace the same ones."""
    return value if condition is True else tf.where(condition, value, tf.zeros((), value.dtype))


def _with_gradient(
    replica: ReplicaContext, source: tf.Tensor, value: tf.Tensor, backward: Callable[[Any], Any]
) -> tf.Tensor:
    """Returns `value`, whose gradient the active tapes send to `source` through `backward`."""
    if not is_recorded(source):
        return value
    order = replica.backward_order
    return order.record([source], [value], lambda grad: [backward(tf.convert_to_tensor(grad))])[0]


def replaced(replica: ReplicaContext, tensor: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """Returns `value`, with the gradient of `tensor`."""
    return _with_gradient(replica, tensor, value, lambda grad: grad)


def total(replica: ReplicaContext, summand: tf.Tensor, known: tf.Tensor) -> tf.Tensor:
    """Returns `known`, the sum of the replicas' `summand`, with the gradient of that sum."""
    return _with_gradient(
        replica, summand, known, lambda grad: varying(replica, grad) * replica.count
    )


def varying(replica: ReplicaContext, whole: tf.Tensor) -> tf.Tensor:
    """Returns a tensor that all replicas hold alike, for each to use with its own rows."""
    if not is_recorded(whole):
        return whole
    name = replica.gradient_name("a value of the whole batch")

    def mean(grad: tf.Tensor) -> tf.Tensor:
        return total(replica, grad, *replica.reduce("SUM", [grad], name)) / replica.count

    return _with_gradient(replica, whole, whole, mean)


@dataclasses.dataclass(eq=False)
class Partition:
    """A division of `rows` rows into consecutive runs, one for each replica.

    An axis that it divides may hold several entries for each row, as after a reshape. A replica
    with no rows computes a copy of another's, which is left out of every result: many kernels
    crash on an empty batch.

    Attributes:
        start, size: The rows that this replica computes.
        has_rows: Whether those are its own.
        uneven_widths: Whether the replicas' tensors may differ along their other axes too.
    """

    replica: ReplicaContext
    rows: Length
    start: Length
    size: Length
    has_rows: Any
    uneven_widths: bool = False

    @classmethod
    def even(cls, replica: ReplicaContext, rows: Length) -> "Partition":
        """The first replicas take one row more, if need be."""
        each, rest = rows // replica.count, rows % replica.count
        takes_more, has_rows = replica.global_index < rest, replica.global_index < rows
        start = replica.global_index * each + select(takes_more, replica.global_index, rest)
        size = select(has_rows, each + select(takes_more, 1, 0), select(rows > 0, 1, 0))
        return cls(replica, rows, select(has_rows, start, 0), size, has_rows)

    @classmethod
    def of_counts(cls, replica: ReplicaContext, counts: Any, uneven_widths: bool) -> "Partition":
        """A replica with a count of 0 computes the rows of the first that has any."""
        index = replica.global_index
        if not tf.is_tensor(counts):
            source = index if counts[index] else next((r for r, n in enumerate(counts) if n), 0)
            start, rows = sum(counts[:source]), sum(counts)
        else:
            first = tf.argmax(tf.sign(counts), output_type=tf.int32)
            source = tf.where(counts[index] > 0, index, first)
            start, rows = tf.reduce_sum(counts[:source]), tf.reduce_sum(counts)
        return cls(replica, rows, start, counts[source], counts[index] > 0, uneven_widths)

    def local_length(self, whole: Length) -> Length:
        return whole // select(self.rows > 0, self.rows, 1) * self.size

    def whole_length(self, local: Length) -> Length:
        return local // select(self.size > 0, self.size, 1) * self.rows

    def fraction(self, dtype: tf.DType) -> tf.Tensor:
        """This replica's part of the rows."""
        own = tf.cast(select(self.has_rows, self.size, 0), tf.float64)
        return tf.cast(own / tf.cast(self.rows, tf.float64), dtype)

    def own(self, whole: Any, axis: int = 0) -> Any:
        """Returns the rows that this replica computes. An axis of length 1 stays, to broadcast."""
        entries = length(whole, axis)
        each = entries // select(self.rows > 0, self.rows, 1)
        size = select(entries == 1, 1, self.size * each)
        return _slice(whole, axis, self.start * each, size)

    def without_copy(self, local: Any, axis: int = 0) -> Any:
        """Returns `local`, or none of it on a replica that only computes a copy."""
        if self.has_rows is True:
            return local
        return _slice(local, axis, 0, select(self.has_rows, length(local, axis), 0))

    def exchange(self, local: tf.Tensor, axis: int) -> tf.Tensor:
        """Returns all replicas' rows, with no gradient."""
        with _tf.record.stop_recording():
            own = self.without_copy(local, axis)
        return self.replica.exchange(request.gathering([own], axis, "the whole batch"))[0]

    def gather(self, local: tf.Tensor, axis: int, known: tf.Tensor) -> tf.Tensor:
        """Returns `known`, the result of `exchange`, with its gradient."""

        def own_rows(grad: tf.Tensor) -> tf.Tensor:
            own = self.own(varying(self.replica, grad), axis)
            return zero_unless(self.has_rows, own * self.replica.count)

        return _with_gradient(self.replica, local, known, own_rows)

    def gather_any(self, local: Any, axis: int = 0) -> Any:
        """Gathers a dense, ragged or sparse value of any length. Uneven widths are padded."""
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
