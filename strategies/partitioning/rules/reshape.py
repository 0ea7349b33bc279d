"""The rule for reshapes."""

import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from strategies.partitioning import sizes
from strategies.partitioning.rules.query import Query, Split, is_exactly, rule, with_entry
from strategies.partitioning.sizes import Size
from strategies.placement.partition import length, select


@rule("Reshape")
def _reshape(query: Query) -> Split | None:
    """Rows stay rows if the axes before them keep their size, and no row is cut in two."""
    if query.position > 0:
        return None
    op, partition, shape = query.op, query.partition, query.sizes(1)
    before, after = op.inputs[0].shape[: query.axis], op.inputs[0].shape[query.axis + 1 :]
    result = op.outputs[0].shape
    for axis, size in enumerate(shape):
        if not before.is_fully_defined() or result[:axis].num_elements() != before.num_elements():
            continue
        if isinstance(partition.rows, int) and result[axis] is not None:
            divides = partition.rows > 0 and result[axis] % partition.rows == 0
            size = Size(result[axis])
        else:
            is_rest = is_exactly(size, -1) and _fit_in(shape[axis + 1 :], after)
            divides = size.partition is partition or is_rest
        if divides:
            shape[axis] = size
            if size.extent is not None and size.extent is query.extent:
                _fill_in_rest(op, shape, axis, after)
            return Split({0: query.axis}, axis, _local_reshape(query, shape, axis), length=size)
    return None


def _fill_in_rest(op: tf.Operation, shape: list[Size], axis: int, row: tf.TensorShape) -> None:
    """Works out a -1 behind the rows, which TensorFlow leaves open along with their number."""
    rest, elements = [size.value for size in shape[axis + 1 :]], row.num_elements()
    if elements and not any(map(tf.is_tensor, rest)) and -1 in rest and 0 not in rest:
        place = axis + 1 + rest.index(-1)
        shape[place] = Size(elements // -math.prod(rest))
        op.outputs[0].set_shape([s.value if i == place else None for i, s in enumerate(shape)])


def _fit_in(rest: Sequence[Size], row: tf.TensorShape) -> bool:
    """Returns whether a row holds a whole number of `rest`, if their open lengths are the same."""
    size = sizes.product(rest)
    factors = size.known_factors()
    if size.partition or factors is None or 0 in factors:
        return False
    known, in_row = (math.prod(n or 1 for n in lengths) for lengths in (factors, row))
    return in_row % known == 0 and factors.count(None) <= row.as_list().count(None)


def _local_reshape(
    query: Query, shape: Sequence[Size], axis: int
) -> Callable[[tf.Tensor], tf.Tensor]:
    partition = query.partition

    def reshape(local: tf.Tensor) -> tf.Tensor:
        if not is_exactly(shape[axis], -1):
            own = partition.local_length(shape[axis].value)
            return tf.reshape(local, with_entry(shape, axis, own))
        result = tf.reshape(local, with_entry(shape, axis, -1))
        if any(tf.is_tensor(size.value) for size in shape[axis + 1 :]):
            # The open lengths may have come from other axes than this tensor's.
            cut = length(result, axis) % select(partition.size > 0, partition.size, 1)
            problem = "A reshape joins parts of different rows. Wrap it in strategies.whole_batch."
            tf.raw_ops.Assert(condition=tf.equal(cut, 0), data=[tf.constant(problem)])
        return result

    return reshape
