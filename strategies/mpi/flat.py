"""Parameters as one vector, and back."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf


@tf.autograph.experimental.do_not_convert
def flat_concat(xs: Iterable[Any]) -> tf.Tensor:
    """Joins tensors, variables or sparse gradients into one vector, in a dtype that holds all.

    Args:
        xs: A list of those, of any shapes.

    Examples:
        >>> flat_concat([tf.ones([1, 2]), tf.Variable(5.0)]).numpy().tolist()
        [1.0, 1.0, 5.0]
    """
    parts = []
    for position, x in enumerate(xs):
        if x is None:
            raise ValueError(
                f"flat_concat got None at position {position}. For gradients, pass "
                'unconnected_gradients="zero" to tape.gradient.'
            )
        parts.append(tf.reshape(tf.convert_to_tensor(x), [-1]))
    if not parts:
        return tf.zeros([0])
    dtype = functools.reduce(_wider, (part.dtype for part in parts))
    return tf.concat([tf.cast(part, dtype) for part in parts], 0)


@tf.autograph.experimental.do_not_convert
def assign_params_from_flat(x: Any, params: Iterable[Any]) -> None:
    """Reverses `flat_concat`. A vector of the wrong length is an error, and assigns nothing.

    Args:
        x: A vector with the elements of all `params`, in their order.
        params: The variables to set.

    Examples:
        >>> weights = [tf.Variable([0.0, 0.0]), tf.Variable(0.0)]
        >>> assign_params_from_flat(tf.constant([1.0, 2.0, 3.0]), weights)
        >>> float(weights[1])
        3.0
    """
    params = list(params)
    for position, param in enumerate(params):
        if not hasattr(param, "assign") or not tf.TensorShape(param.shape).is_fully_defined():
            raise TypeError(
                f"assign_params_from_flat needs variables of fixed shape, but params[{position}] "
                f"is {param!r}."
            )
    sizes = [math.prod(param.shape) for param in params]
    # TensorFlow alone would round a list of Python floats to float32.
    exact = isinstance(x, (list, tuple)) and not any(map(tf.is_tensor, x))
    vector = tf.convert_to_tensor(np.asarray(x) if exact else x)
    if not vector.shape.is_compatible_with([sum(sizes)]):
        raise ValueError(
            f"assign_params_from_flat needs a vector of length {sum(sizes)} for these "
            f"{len(params)} variables, but x has shape {vector.shape}. Nothing was assigned."
        )
    if not params:
        return
    # Every assignment depends on this, so a length known only at run time assigns nothing either.
    pieces = tf.split(tf.ensure_shape(vector, [sum(sizes)]), sizes)
    values = [
        tf.cast(tf.reshape(piece, param.shape), param.dtype)
        for piece, param in zip(pieces, params, strict=True)
    ]
    for param, value in zip(params, values, strict=True):
        param.assign(value)


def _wider(a: tf.DType, b: tf.DType) -> tf.DType:
    if a == b:
        return a
    known_to_numpy = [tf.float32 if dtype == tf.bfloat16 else dtype for dtype in (a, b)]
    return tf.as_dtype(np.result_type(*(dtype.as_numpy_dtype for dtype in known_to_numpy)))
