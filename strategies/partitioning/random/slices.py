"""Draws one replica's rows of a random tensor, with no exchange and without the other rows.

TensorFlow's generator, Philox, turns each value of a counter into 128 bits. Any run of a tensor's
elements can therefore be drawn by starting the counter further on.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from strategies.partitioning import sizes
from strategies.partitioning.rules.query import with_entry
from strategies.partitioning.sizes import Size
from strategies.placement.partition import Length

# Each of their elements takes a fixed number of bits. Others, such as a truncated normal, retry.
_FIXED_BITS = frozenset(
    f"StatelessRandom{kind}V2" for kind in ("Normal", "Uniform", "UniformFullInt", "UniformInt")
)
_PHILOX = (tf.random.Algorithm.PHILOX.value, tf.random.Algorithm.AUTO_SELECT.value)
_SHAPE, _COUNTER, _ALGORITHM = 0, 2, 3

# It only scrambles a seed, but XLA does that in another way than the kernel.
KEY_FROM_SEED = "StatelessRandomGetKeyCounter"


@functools.cache
def is_draw(op_type: str) -> bool:
    """Returns whether operations of a type yield random numbers, going by their definition."""
    definition = tf.compat.v1.get_default_graph().op_def_for_type(op_type)
    names = {each.name for each in (*definition.input_arg, *definition.attr)}
    is_data = any(
        output.type in (tf.variant, tf.resource) for output in definition.output_arg if output.type
    )
    return ("seed" in names or {"key", "counter"} <= names) and not is_data


def can_slice(op: tf.Operation, compiled: bool) -> bool:
    """Returns whether `rows_of` works for a draw. XLA's normals depend on the tensor's shape."""
    if op.type not in _FIXED_BITS or sizes.constant(op.inputs[_ALGORITHM]) not in _PHILOX:
        return False
    if op.type == "StatelessRandomNormalV2" and op.outputs[0].dtype == tf.bfloat16:
        return False
    return not compiled or op.type == "StatelessRandomUniformV2"


def rows_of(
    op: tf.Operation, shape: Sequence[Size], start: Length, size: Length, compiled: bool
) -> tf.Tensor:
    """Draws `size` rows of the output of `op`, from row `start`. `shape` is that of its rows."""
    in_block = 2 if op.outputs[0].dtype.size == 8 else 4
    row = sizes.product(shape[1:], tf.int64)
    offset = _wide(start) * row.value
    own_shape = with_entry(shape, 0, size)

    def draw(shape: Any) -> tf.Tensor:
        inputs = list(op.inputs)
        inputs[_SHAPE] = tf.cast(shape, inputs[_SHAPE].dtype)
        inputs[_COUNTER] = _advanced(inputs[_COUNTER], offset // in_block)
        return (with_xla(op, inputs) if compiled else _repeated(op, inputs))[0]

    if math.prod(factor or 1 for factor in row.known_factors() or ()) % in_block == 0:
        result = draw(own_shape)
    else:
        skipped = offset % in_block
        result = tf.reshape(draw([_wide(size) * row.value + skipped])[skipped:], own_shape)
    result.set_shape([size if isinstance(size, int) else None, *op.outputs[0].shape[1:]])
    return result


def with_xla(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Repeats a stateless draw in a compiled function. XLA draws other numbers than the kernels."""
    function = tf.function(functools.partial(_repeated, op), jit_compile=True, autograph=False)
    return function(list(inputs))


def _repeated(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    attrs = {name: value for name, value in op.node_def.attr.items() if name[0] != "_"}
    graph = tf.compat.v1.get_default_graph()
    return list(graph._create_op_internal(op.type, list(inputs), attrs=attrs).outputs)


def _wide(number: Length) -> Length:
    return tf.cast(number, tf.int64) if tf.is_tensor(number) else number


def _advanced(counter: tf.Tensor, blocks: Length) -> tf.Tensor:
    """Adds to a counter of 128 bits. It computes in int64, for which all devices have kernels."""
    if not tf.is_tensor(blocks) and blocks == 0:
        return counter
    low, high = tf.unstack(tf.bitcast(counter, tf.int64), 2)
    new_low = low + blocks
    carry = tf.cast((low < 0) & (new_low >= 0), tf.int64)
    return tf.bitcast(tf.stack([new_low, high + carry]), tf.uint64)
