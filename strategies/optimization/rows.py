"""Applies a sparse gradient with no temporary of the variable's size.

A rule such as Adagrad's costs only the rows that are named. One such as Adam's also moves the
others, in one pass. On a CPU the rule runs in XLA, which adds short rows five times as fast as
TensorFlow's kernel, and in the same order.
"""

import math

import tensorflow as tf

from strategies.collectives.bucketing import LARGE
from strategies.optimization.fused import Rule, Update

# XLA compiles anew for each shape, so lengths are rounded up to one of these. The number of
# distinct rows changes with each batch, and that of all rows often does not.
_DISTINCT_ROWS = [first << doublings for doublings in range(6, 29) for first in (4, 5, 6, 7)]
_ALL_ROWS = _DISTINCT_ROWS[::4]


def update(rule: Rule, update: Update, on_gpu: bool) -> None:
    """Reads the rows that a gradient names, applies the rule to them, and writes them back."""
    variables = [update.variable, *update.slots]
    if not isinstance(update.gradient, tf.IndexedSlices):  # Clipping makes a gradient dense.
        rule.in_place(update.gradient, [v.handle for v in variables], update.decays)
        return
    # Repeated rows stay apart, as a rule may square each by itself.
    values, (ids, places) = update.gradient.values, tf.unique(update.gradient.indices)
    count, read = tf.size(ids), ids
    compiled = not on_gpu and (values.shape.num_elements() or math.inf) >= LARGE
    if compiled:  # The gradient's padding goes to one more row, which is never written back.
        read = _padded(tf.pad(ids, [[0, 1]]), _DISTINCT_ROWS)
        values, places = _padded(values, _ALL_ROWS), _padded(places, _ALL_ROWS, count)
    old = [
        tf.raw_ops.ResourceGather(resource=v.handle, indices=read, dtype=v.dtype) for v in variables
    ]
    gradient = tf.IndexedSlices(values, places, tf.shape(old[0]))
    new = rule.on_values(gradient, old, update.decays, compiled)
    rule.on_other_rows(variables, update.decays)
    for variable, rows in zip(variables, new, strict=True):
        tf.raw_ops.ResourceScatterUpdate(
            resource=variable.handle, indices=ids, updates=rows[:count]
        )


def _padded(tensor: tf.Tensor, lengths: list[int], value: tf.Tensor | int = 0) -> tf.Tensor:
    """Pads the first axis to the least of `lengths` that holds it."""
    length, choices = tf.shape(tensor)[0], tf.constant(lengths)
    missing = tf.reduce_min(tf.where(choices >= length, choices, tf.int32.max)) - length
    paddings = [[0, missing], *[[0, 0]] * (tensor.shape.rank - 1)]
    return tf.pad(tensor, paddings, constant_values=value)
