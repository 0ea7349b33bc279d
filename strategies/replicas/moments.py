"""The mean and standard deviation of rows that are spread over a strategy's replicas."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.cluster.discovery import discover
from strategies.transport import join

_Moments = tuple[tf.Tensor, tf.Tensor, tf.Tensor]
_NO_ROWS = "moments got no rows on any replica. At least one replica must have a row."


@tf.autograph.experimental.do_not_convert
def moments(x: Any, axis: int = 0, keepdims: bool = False) -> _Moments:
    """Returns `(mean, std, count)` of all replicas' values, joined along `axis`.

    Inside `strategy.run` it is one differentiable exchange. Outside, pass a `PerReplica` or
    whatever else `run` returned; with several workers, do so in `strategy.scope()`.

    Args:
        x: Real numbers. Replicas may hold unequal numbers of rows, or none.
        axis: The axis whose length may differ between the replicas.
        keepdims: Whether the results keep `axis`, with length 1.

    Returns:
        Tensors: mean and std in the dtype of `x`, or float64 for integers, and an int64 count.

    Examples:
        >>> strategy = strategies.MirroredStrategy(["CPU:0", "CPU:1"])
        >>> rows = tfdist_values.PerReplica([tf.constant([1.0, 3.0]), tf.constant([2.0])])
        >>> mean, std, count = strategies.moments(rows)
        >>> float(mean), int(count)
        (2.0, 3)
    """
    strategy = tf.distribute.get_strategy()
    if not tf.distribute.has_strategy():
        _refuse_several_workers()
        return _of_local_parts(getattr(x, "values", ()) if _is_spread(x) else [x], axis, keepdims)
    if not tf.distribute.in_cross_replica_context():
        return _in_replica(x, axis, keepdims)
    if not _is_spread(x) and len(strategy.extended.worker_devices) > 1:
        raise ValueError(
            f"Outside strategy.run, moments needs a value for each replica, not one "
            f"{type(x).__name__}. Pass what strategy.run returned, or a distributed batch."
        )
    if getattr(strategy, "num_workers", None) == 1:
        return _of_local_parts(x.values if _is_spread(x) else [x], axis, keepdims)
    results = strategy.run(_in_replica, (x, axis, keepdims))
    mean, std, count = (strategy.experimental_local_results(result)[0] for result in results)
    return mean, std, count


def _is_spread(x: Any) -> bool:
    return isinstance(x, tf.distribute.DistributedValues)


def _refuse_several_workers() -> None:
    # Nothing in a value says whether other workers hold more of it.
    if join.has_peers() or discover().size > 1:
        raise RuntimeError(
            "This job has several workers, so moments must know which strategy to ask. Call it "
            "in `with strategy.scope():` or in strategy.run. With no strategy, use "
            "strategies.mpi.mpi_moments."
        )


def _in_replica(x: Any, axis: int, keepdims: bool) -> _Moments:
    context = tf.distribute.get_replica_context()
    if _is_spread(x) and not isinstance(x, tf.Variable) and hasattr(context, "index"):
        x = x.values[context.index]
    tensor = _checked(x, axis)
    counts, sums = context.all_gather(_summary(tensor, axis), 0)
    return _pooled(counts, sums, tensor.dtype, axis, keepdims)


def _of_local_parts(parts: Sequence[Any], axis: int, keepdims: bool) -> _Moments:
    tensors = [_checked(part, axis) for part in parts]
    counts, sums = zip(*(_summary(tensor, axis) for tensor in tensors), strict=True)
    for tensor, summary in zip(tensors, sums, strict=True):
        if tensor.dtype != tensors[0].dtype or not summary.shape.is_compatible_with(sums[0].shape):
            found = ", ".join(f"{tensor.dtype.name} {tensor.shape}" for tensor in tensors)
            raise ValueError(
                f"moments needs one dtype, and shapes that differ only along axis {axis}, but "
                f"the replicas have {found}."
            )
    return _pooled(tf.concat(counts, 0), tf.concat(sums, 0), tensors[0].dtype, axis, keepdims)


def _checked(x: Any, axis: int) -> tf.Tensor:
    # TensorFlow alone would round a list of Python floats to float32.
    is_list = isinstance(x, (list, tuple)) and not any(map(tf.is_tensor, tf.nest.flatten(x)))
    tensor = tf.convert_to_tensor(np.asarray(x) if is_list else x)
    dtype, rank = tensor.dtype, tensor.shape.rank
    if not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
        raise ValueError(f"moments needs real numbers, but the dtype of x is {dtype.name}.")
    if rank == 0:
        raise ValueError("moments got a scalar, which has no rows. Pass x[None] to make it one.")
    if not hasattr(axis, "__index__"):
        raise ValueError(f"axis must be one integer, not {axis!r}. Reshape x to merge axes.")
    if rank is not None and not -rank <= operator.index(axis) < rank:
        raise ValueError(f"moments got shape {tensor.shape}, which has no axis {axis}.")
    return tensor


def _summary(tensor: tf.Tensor, axis: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Distances are taken from the replica's own mean, so data far from zero loses no digits."""
    values = tf.cast(tensor, tf.float64)
    count = tf.shape(values, tf.int64)[axis]
    total = tf.reduce_sum(values, axis)
    centre = tf.stop_gradient(total / tf.cast(tf.maximum(count, 1), tf.float64))
    distances = values - tf.expand_dims(centre, axis)
    sums = [total, centre, tf.reduce_sum(distances, axis), tf.reduce_sum(distances**2, axis)]
    return count[None], tf.stack(sums)[None]


def squares_about(mean: Any, rows: Any, centre: Any, distances: Any, squares: Any) -> Any:
    """Returns a part's sum of squared distances from `mean`, given its sums about `centre`.

    It takes tensors or arrays. `distances` would be zero, had the centre not been rounded.
    """
    shift = centre - mean
    return squares + shift * (2 * distances + rows * shift)


def _pooled(
    counts: tf.Tensor, sums: tf.Tensor, dtype: tf.DType, axis: int, keepdims: bool
) -> _Moments:
    count = tf.reduce_sum(counts)
    if not tf.executing_eagerly():
        with tf.control_dependencies([tf.debugging.Assert(count > 0, [_NO_ROWS])]):
            count = tf.identity(count)
    elif count == 0:
        raise ValueError(_NO_ROWS)
    rows = tf.cast(count, tf.float64)
    totals, centres, distances, squares = tf.unstack(sums, 4, axis=1)
    weights = tf.transpose(tf.ones_like(tf.transpose(totals)) * tf.cast(counts, tf.float64))
    mean = tf.reduce_sum(totals, 0) / rows
    variance = tf.reduce_sum(squares_about(mean, weights, centres, distances, squares), 0) / rows
    # The root has no finite slope at zero, which would make a constant column's gradient NaN.
    flat = variance <= 0
    std = tf.where(flat, tf.zeros_like(variance), tf.sqrt(tf.where(flat, rows, variance)))
    if keepdims:
        mean, std = tf.expand_dims(mean, axis), tf.expand_dims(std, axis)
    dtype = dtype if dtype.is_floating else tf.float64
    return tf.cast(mean, dtype), tf.cast(std, dtype), count
