"""Follows the number of rows through `tf.shape` and what is computed from it.

A step sees the shape of the whole batch. Knowing which entries count rows lets a reshape to such
a shape stay on each replica's own rows.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from strategies.placement import Partition, Shard
from strategies.placement.partition import Length, length
from tfdist_values import _tf

# Returns the entries of an integer scalar or vector, or None if it is not followed.
Lookup: TypeAlias = Callable[[tf.Tensor], np.ndarray | None]

SHAPES = ("Shape", "ShapeN", "Size")
OPERATIONS = frozenset(
    {"Cast", "ConcatV2", "GatherV2", "Identity", "Mul", "Pack", "Prod", "Slice", "StridedSlice"}
    | {"Unpack"}
)
_SELECTIONS = ("GatherV2", "Slice", "StridedSlice")
# A longer vector is data and not a shape, and each entry would cost operations to follow.
_MAX_RANK = 16


class Size(NamedTuple):
    """One entry of a shape.

    Attributes:
        value: A Python int, or a scalar of the shape's dtype.
        partition: If given, the value is a multiple of its rows.
        factors: For a tensor that is a product of numbers and of open axes' lengths, those
            numbers, and a None for each such axis.
        extent: If it is the length of a sharded axis, that of the `GlobalTensor`.
    """

    value: Length
    partition: Partition | None = None
    factors: tuple[int | None, ...] | None = None
    extent: object = None

    def known_factors(self) -> tuple[int | None, ...] | None:
        """Returns `factors`, or the value itself where the trace knows it."""
        return self.factors if tf.is_tensor(self.value) else (self.value,)

    def cast(self, dtype: tf.DType) -> "Size":
        """Returns the entry in an integer dtype. One that does not fit wraps, as in a kernel."""
        if tf.is_tensor(self.value):
            return self._replace(value=tf.cast(self.value, dtype))
        span = 1 << 8 * dtype.size
        return self._replace(value=(self.value + span // 2) % span - span // 2)


def array(entries: Sequence[Size] | Size) -> np.ndarray:
    """Returns an object array of entries. NumPy alone would take each apart, as it is a tuple."""
    result = np.empty(() if isinstance(entries, Size) else len(entries), object)
    for index, entry in zip(np.ndindex(result.shape), _listed(entries), strict=True):
        result[index] = entry
    return result


def _listed(entries: Sequence[Size] | Size) -> Sequence[Size]:
    return [entries] if isinstance(entries, Size) else entries


def of_sharded(
    shape: tf.TensorShape, local: tf.Tensor, shard: Shard, extent: object = None
) -> list[Size]:
    """Returns the whole shape of a sharded tensor, of which the trace knows `shape`."""

    def size(axis: int) -> Size:
        partition = shard.partition if axis == shard.axis else None
        if shape[axis] is not None:
            return Size(shape[axis], partition)
        if partition is None:
            return Size(length(local, axis), None, (None,))
        return Size(partition.whole_length(length(local, axis)), partition, (None,), extent)

    return [size(axis) for axis in range(shape.rank)]


def constant(tensor: tf.Tensor) -> np.ndarray | None:
    """Returns a tensor's value, if the trace can compute it."""
    value = tf.get_static_value(tensor)
    return _tf.tensor_util.try_evaluate_constant(tensor) if value is None else value


def of_tensor(tensor: tf.Tensor) -> np.ndarray | None:
    """Returns the entries of an integer tensor that does not come from a sharded one's shape."""
    count = tensor.shape.num_elements()
    if tensor.shape.rank not in (0, 1) or count is None or count > _MAX_RANK:
        return None
    value = constant(tensor)
    known = np.ravel(tf.get_static_value(tensor, partial=True) if value is None else value)
    if len(known) != count:
        known = np.full(count, None)

    def entry(index: int) -> Size:
        if known[index] is not None:
            return Size(int(known[index]))
        return Size(tensor[index] if tensor.shape.rank else tensor)

    entries = [entry(index) for index in range(len(known))]
    return array(entries if tensor.shape.rank else entries[0])


def product(entries: Sequence[Size], dtype: tf.DType = tf.int32) -> Size:
    """Multiplies entries in an integer dtype."""

    def times(a: Size, b: Size) -> Size:
        first, second = a.known_factors(), b.known_factors()
        factors = None if first is None or second is None else first + second
        return Size(a.value * b.cast(dtype).value, a.partition or b.partition, factors).cast(dtype)

    return functools.reduce(times, entries, Size(1))


def to_tensor(entries: Any, dtype: tf.DType) -> tf.Tensor:
    """Packs an array of entries one by one, from which TensorFlow infers the most."""
    values = [entry.cast(dtype).value for entry in entries.flat]
    return tf.convert_to_tensor(values if entries.ndim else values[0], dtype)


def evaluate(op: tf.Operation, lookup: Lookup) -> list[np.ndarray] | None:
    """Returns the entries of each output of one of `OPERATIONS`, or None if they are unknown."""
    outputs, dtype = op.outputs, op.outputs[0].dtype
    if any(t.dtype not in (tf.int32, tf.int64) or t.shape.rank not in (0, 1) for t in outputs):
        return None
    count = 1 if op.type in ("Prod", *_SELECTIONS) else -1 if op.type == "ConcatV2" else None
    found = [lookup(tensor) for tensor in op.inputs[:count]]
    arguments = [entries for entries in found if entries is not None]
    if len(arguments) < len(found):
        return None
    flat = [entry.cast(dtype) for entries in arguments for entry in entries.flat]
    if op.type == "Unpack":
        return [array(entry) for entry in flat]
    if op.type in _SELECTIONS:
        return _selected(op, flat)
    if op.type in ("Mul", "Prod"):
        return [array(product(flat, dtype))] if outputs[0].shape.rank == 0 else None
    return [array(flat if outputs[0].shape.rank else flat[0])]


def _selected(op: tf.Operation, entries: list[Size]) -> list[np.ndarray] | None:
    bounds: list[Any] = [constant(tensor) for tensor in op.inputs[1:]]
    if any(bound is None for bound in bounds):
        return None
    if op.type == "GatherV2":
        return [np.asarray(array(entries)[bounds[0], ...], object)]
    if any(len(bound) != 1 for bound in bounds):
        return None
    if op.type == "Slice":
        begin, size = (int(bound[0]) for bound in bounds)
        return [array(entries[begin : None if size < 0 else begin + size])]
    if op.get_attr("ellipsis_mask") or op.get_attr("new_axis_mask"):
        return None
    begin, end, stride = (int(bound[0]) for bound in bounds)
    if op.get_attr("shrink_axis_mask"):
        return [array(entries[begin])]
    first = None if op.get_attr("begin_mask") else begin
    return [array(entries[first : None if op.get_attr("end_mask") else end : stride])]
