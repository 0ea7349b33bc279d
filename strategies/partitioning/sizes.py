"""Follows the number of rows through `tf.shape` and what is computed from it.

A step sees the shape of the whole batch. Knowing which entries count rows lets a reshape to such
a shape stay on each replica's own rows.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from strategies.partitioning.partition import length
from strategies.partitioning.placements import Rows, Size
from tfdist_values import _tf

# Returns the entries of an integer scalar or vector, or None if their number is not known.
Lookup: TypeAlias = Callable[[tf.Tensor], np.ndarray | None]

OPERATIONS = frozenset(
    {"Cast", "ConcatV2", "GatherV2", "Identity", "Mul", "Pack", "Prod", "Slice", "StridedSlice"}
    | {"Unpack"}
)
_SELECTIONS = ("GatherV2", "Slice", "StridedSlice")


def array(entries: Sequence[Size] | Size) -> np.ndarray:
    """NumPy alone would take each `Size` apart, as it is a tuple."""
    result = np.empty(() if isinstance(entries, Size) else len(entries), object)
    for index, entry in zip(np.ndindex(result.shape), _listed(entries), strict=True):
        result[index] = entry
    return result


def _listed(entries: Sequence[Size] | Size) -> Sequence[Size]:
    return [entries] if isinstance(entries, Size) else entries


def of_rows(shape: tf.TensorShape, rows: Rows) -> list[Size]:
    """The shape of the whole of a tensor that is divided by rows."""

    def size(axis: int) -> Size:
        partition = rows.partition if axis == rows.axis else None
        if shape[axis] is not None:
            return Size(shape[axis], partition)
        local = length(rows.local, axis)
        return Size(partition.whole_length(local) if partition else local, partition)

    return [size(axis) for axis in range(shape.rank)]


def constant(tensor: tf.Tensor) -> np.ndarray | None:
    """The tensor's value, if the trace can compute it."""
    value = tf.get_static_value(tensor)
    return _tf.tensor_util.try_evaluate_constant(tensor) if value is None else value


def of_tensor(tensor: tf.Tensor) -> np.ndarray | None:
    """The entries of an integer tensor that does not come from the shape of any rows."""
    if tensor.shape.rank not in (0, 1) or not tensor.shape.is_fully_defined():
        return None
    value = constant(tensor)
    known = np.ravel(tf.get_static_value(tensor, partial=True) if value is None else value)
    if len(known) != tensor.shape.num_elements():
        known = np.full(tensor.shape.num_elements(), None)

    def entry(index: int) -> Size:
        if known[index] is not None:
            return Size(int(known[index]))
        return Size(tf.cast(tensor[index] if tensor.shape.rank else tensor, tf.int32))

    entries = [entry(index) for index in range(len(known))]
    return array(entries if tensor.shape.rank else entries[0])


def product(entries: Sequence[Size]) -> Size:
    return functools.reduce(
        lambda a, b: Size(a.value * b.value, a.partition or b.partition), entries, Size(1)
    )


def to_tensor(entries: np.ndarray, dtype: tf.DType) -> tf.Tensor:
    """Packs a vector entry by entry, from which TensorFlow infers the most."""
    values = [entry.value for entry in entries.flat]
    values = [tf.cast(value, dtype) if tf.is_tensor(value) else value for value in values]
    return tf.convert_to_tensor(values if entries.ndim else values[0], dtype)


def evaluate(op: tf.Operation, lookup: Lookup) -> list[np.ndarray] | None:
    """Returns the entries of each output of one of `OPERATIONS`, or None if they are unknown."""
    outputs = op.outputs
    if any(t.dtype not in (tf.int32, tf.int64) or t.shape.rank not in (0, 1) for t in outputs):
        return None
    count = 1 if op.type in ("Prod", *_SELECTIONS) else -1 if op.type == "ConcatV2" else None
    found = [lookup(tensor) for tensor in op.inputs[:count]]
    arguments = [entries for entries in found if entries is not None]
    if len(arguments) < len(found):
        return None
    flat = [entry for entries in arguments for entry in entries.flat]
    if op.type == "Unpack":
        return [array(entry) for entry in flat]
    if op.type in _SELECTIONS:
        return _selected(op, flat)
    if op.type in ("Mul", "Prod"):
        return [array(product(flat))] if outputs[0].shape.rank == 0 else None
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
