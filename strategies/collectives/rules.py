"""How the replicas' versions of one dense tensor become one."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from strategies.runtime import allocator, graphs
from strategies.transport import buffers
from tfdist_values import _tf

_DIFFERENT = "The replicas reduce different shapes:"
_ELEMENTWISE = {
    "SUM": (np.add, tf.add),
    "MIN": (np.minimum, tf.minimum),
    "MAX": (np.maximum, tf.maximum),
    "PRODUCT": (np.multiply, tf.multiply),
}


class Rule(NamedTuple):
    """`kind` is SUM, MIN, MAX, PRODUCT, FIRST, CONCAT along `axis`, or one of these.

    - SCATTER sums tensors that have a row for each replica, and gives each its own.
    - STACK is CONCAT of one row from each replica, which needs no exchange of lengths.
    - SAME_SHAPES only checks that text which describes shapes is alike.

    A CONCAT with a `target` is only sent to that worker. The others' results hold their own parts.
    """

    kind: str
    axis: int = 0
    target: int | None = None

    def on_tensors(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        if len(parts) == 1 or self.kind == "FIRST":
            return parts[0]
        if self.kind in ("CONCAT", "STACK"):
            return tf.concat(parts, self.axis)
        if self == SAME_SHAPES:
            alike = tf.reduce_all(tf.equal(tf.stack(parts), parts[0]))
            check = tf.raw_ops.Assert(condition=alike, data=[tf.constant(_DIFFERENT), *parts])
            with tf.control_dependencies([] if check is None else [check]):
                return tf.identity(parts[0])
        if self.kind in ("SUM", "SCATTER"):
            return _add(parts)
        # Stacking refuses different shapes, which the binary operation would broadcast.
        result, *rest = tf.unstack(tf.stack(parts), len(parts))
        for part in rest:
            result = _ELEMENTWISE[self.kind][1](result, part)
        return result

    def on_arrays(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        if self == SAME_SHAPES and len({part.item() for part in parts}) > 1:
            raise ValueError(f"{_DIFFERENT} {[part.item().decode() for part in parts]}")
        if self in (FIRST, SAME_SHAPES):
            return parts[0]
        if self.kind == "CONCAT":
            return _concatenate(parts, self.axis)
        with np.errstate(all="ignore"):
            operation = _ELEMENTWISE[self.kind][0]
            return np.asarray(operation.reduce(np.stack(parts), dtype=parts[0].dtype))

    def shared_shape(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        """The dimensions that all parts and the result have in common, and None for the rest."""
        if self.kind != "CONCAT":
            return tuple(shape)
        if not -len(shape) <= self.axis < len(shape):
            raise ValueError(
                f"Cannot gather a value of shape {tuple(shape)} along axis {self.axis}. Give an "
                "axis that it has, or add one first, as in value[None]."
            )
        return tuple(None if i == self.axis % len(shape) else n for i, n in enumerate(shape))

    def result_shape(self, shape: tf.TensorShape) -> tf.TensorShape:
        if self in (SCATTER, STACK):
            return tf.TensorShape([None]).concatenate(shape[1:])
        if self.kind != "CONCAT" or shape.rank is None:
            return shape
        return tf.TensorShape(self.shared_shape(shape))


def _concatenate(parts: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """Joins arrays in pooled memory, which TensorFlow adopts without a copy."""
    dtype, shape = parts[0].dtype, list(parts[0].shape)
    if dtype.hasobject:
        return np.concatenate(parts, axis)
    shape[axis] = sum(part.shape[axis] for part in parts)
    size = math.prod(shape)
    result = buffers.take(buffers.rounded_up(size), dtype)[:size].reshape(shape)
    return np.concatenate(parts, axis, out=result)


def _add(parts: Sequence[tf.Tensor]) -> tf.Tensor:
    """Sums tensors. A large eager sum goes into pooled memory, as fresh pages cost more than it."""
    is_large = tf.executing_eagerly() and graphs.nbytes(parts[0]) >= allocator.MAPPED_FROM_BYTES
    is_plain = is_large and all(
        _is_on_host(part) and part.shape == parts[0].shape for part in parts
    )
    if not is_plain or _tf.record.could_possibly_record():
        return tf.raw_ops.AddN(inputs=parts)
    first, *rest = (part._numpy() for part in parts)
    total = buffers.take(first.size, first.dtype).reshape(first.shape)
    for part in rest:
        first = buffers.add(first, part, out=total)
    return buffers.as_tensor(total)


def _is_on_host(tensor: tf.Tensor) -> bool:
    return tensor.dtype in (tf.float32, tf.float64) and "CPU" in tensor.backing_device


SUM, FIRST, CONCAT, SAME_SHAPES = map(Rule, ("SUM", "FIRST", "CONCAT", "SAME_SHAPES"))
SCATTER, STACK = Rule("SCATTER"), Rule("STACK")
