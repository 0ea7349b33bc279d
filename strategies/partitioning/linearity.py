"""Says which operations can take partial sums, so that the all-reduce can come after them."""

from collections.abc import Sequence

import tensorflow as tf

_LINEAR_IN_ALL = frozenset(("Add", "AddN", "AddV2", "Pack", "Sub"))
_LINEAR_IN_FIRST = frozenset(
    {"Cast", "Cumsum", "DivNoNan", "ExpandDims", "Identity", "Mean", "Mul", "Neg", "RealDiv"}
    | {"Reshape", "ReverseV2", "Squeeze", "StopGradient", "StridedSlice", "Sum", "Transpose"}
)
OPERATIONS = _LINEAR_IN_ALL | _LINEAR_IN_FIRST

# A replica's part may be far larger than the total, or negative where the total is not. In a
# narrow or unsigned dtype it would then overflow.
_WIDE_FLOATS = (tf.float32, tf.float64)
_WIDE = (*_WIDE_FLOATS, tf.int32, tf.int64, tf.complex64, tf.complex128)


def linear_inputs(op: tf.Operation, index: int) -> Sequence[int]:
    """Returns the inputs that are taken as partial sums if input `index` is one.

    The result is empty if that input must be summed first.
    """
    dtype = op.outputs[0].dtype
    rounds = op.type in ("Cast", "Mean") and dtype not in _WIDE_FLOATS
    if rounds or dtype not in _WIDE or op.inputs[index].dtype not in _WIDE:
        return []
    if op.type in _LINEAR_IN_ALL:
        return range(len(op.inputs))
    return [index] if op.type == "Mul" or (op.type in _LINEAR_IN_FIRST and index == 0) else []
