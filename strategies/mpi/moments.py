"""The mean and standard deviation of rows that are spread over the ranks."""

import json
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from strategies.collectives.host import Workers
from strategies.mpi.ranks import raise_problems, ranks_of
from strategies.replicas.moments import squares_about

_BLOCK_ELEMENTS = 1 << 18  # Bounds the float64 copies of, say, a large batch of uint8 images.


class _Header(NamedTuple):
    """What a rank says about its array. A bare `[]` has no shape to tell."""

    problem: str | None = None
    shape: Sequence[int] = ()
    axis: int = 0
    dtype: str = ""

    @property
    def rows(self) -> int:
        return self.shape[self.axis] if self.shape else 0

    @property
    def row_shape(self) -> tuple[int, ...]:
        return (*self.shape[: self.axis], *self.shape[self.axis + 1 :])


@tf.autograph.experimental.do_not_convert
def mpi_mean(x: Any, axis: int = 0, comm: Any = None, keepdims: bool = False) -> tuple[Any, ...]:
    """Returns `(mean, count)` of all ranks' arrays, joined along `axis`. See `mpi_moments`.

    Examples:
        >>> mean, count = mpi_mean([1.0, 2.0, 6.0])
        >>> float(mean), count
        (3.0, 3)
    """
    return _statistics("mpi_mean", x, axis, comm, keepdims, with_std=False)


@tf.autograph.experimental.do_not_convert
def mpi_moments(x: Any, axis: int = 0, comm: Any = None, keepdims: bool = False) -> tuple[Any, ...]:
    """Returns `(mean, std, count)` of all ranks' arrays, joined along `axis`, in one exchange.

    The results are NumPy values and an int, or tensors with no gradient in a `tf.function`.

    Args:
        x: An array, tensor or list of real numbers. A rank with no rows may pass `[]`.
        axis: The axis whose length may differ between the ranks.
        comm: An mpi4py communicator. By default the whole job.
        keepdims: Whether the results keep `axis`, with length 1.

    Raises:
        ValueError: On every rank, if any gave a scalar or something other than real numbers, if
            the other axes differ, or if there are no rows at all.

    Examples:
        >>> mean, std, count = mpi_moments([1.0, 3.0])
        >>> float(mean), float(std), count
        (2.0, 1.0, 2)
    """
    return _statistics("mpi_moments", x, axis, comm, keepdims, with_std=True)


def _statistics(
    caller: str, x: Any, axis: int, comm: Any, keepdims: bool, with_std: bool
) -> tuple[Any, ...]:
    ranks = ranks_of(comm, caller)

    def compute(values: Any) -> list[np.ndarray]:
        headers, sums = _exchange(ranks, caller, values, axis, with_std)
        _check(caller, headers)
        return _pool(headers, sums, keepdims, with_std)

    if tf.executing_eagerly():
        *results, count = compute(x)
        return (*(result[()] for result in results), int(count))

    holds_tensors = any(map(tf.is_tensor, tf.nest.flatten(x)))
    tensor = tf.convert_to_tensor(x if holds_tensors else np.asarray(x))
    dtype = tensor.dtype if tensor.dtype.is_floating else tf.float64

    def on_host(arrays: list[np.ndarray]) -> list[np.ndarray]:
        *results, count = compute(arrays[0])
        return [*(result.astype(dtype.as_numpy_dtype) for result in results), count]

    dtypes = [*[dtype] * (1 + with_std), tf.int64]
    *tensors, total = ranks.on_host(caller, on_host, [tf.stop_gradient(tensor)], dtypes)
    total.set_shape([])
    for result in tensors:
        result.set_shape(_static_shape(tensor.shape, axis, keepdims))
    return (*tensors, total)


def _static_shape(shape: tf.TensorShape, axis: int, keepdims: bool) -> list[int | None] | None:
    if not shape.rank or shape == [0] or axis not in range(-shape.rank, shape.rank):
        return None
    sizes, axis = shape.as_list(), axis % shape.rank
    return sizes[:axis] + [1] * keepdims + sizes[axis + 1 :]


def _exchange(
    ranks: Workers, caller: str, x: Any, axis: int, with_std: bool
) -> tuple[Sequence[_Header], Sequence[np.ndarray]]:
    """Bad input travels as a complaint, because a rank that raised alone would strand the rest."""
    try:
        header, sums = _summarise(np.asarray(x), axis, with_std)
    except (TypeError, ValueError) as error:
        header, sums = _Header(str(error)), np.zeros(0)
    text = np.frombuffer(json.dumps(header).encode(), np.uint8)
    texts, all_sums = zip(*ranks.gather_arrays(caller, [text, sums]), strict=True)
    return [_Header(*json.loads(text.tobytes())) for text in texts], all_sums


def _summarise(array: np.ndarray, axis: int, with_std: bool) -> tuple[_Header, np.ndarray]:
    """Sums the rows and, for a std, their distances from this rank's mean and those squared."""
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise ValueError(f"x must hold real numbers, but its dtype is {array.dtype}.")
    if array.ndim == 0:
        raise ValueError("x is a scalar, which has no rows. Pass [x] to count it as one row.")
    if not hasattr(axis, "__index__"):
        raise ValueError(f"axis must be one integer, not {axis!r}. Reshape x to merge axes.")
    if array.shape == (0,):
        return _Header(), np.zeros(0)
    if not -array.ndim <= axis < array.ndim:
        raise ValueError(f"x has shape {array.shape}, and so no axis {axis}.")
    header = _Header(None, array.shape, operator.index(axis) % array.ndim, array.dtype.name)
    rows = np.moveaxis(array, axis, 0)
    sums = np.zeros((3 if with_std else 1, *header.row_shape))
    with np.errstate(all="ignore"):
        sums[0] = rows.sum(0, np.float64)
        if with_std:
            centre = sums[0] / len(rows)
            step = max(1, _BLOCK_ELEMENTS // max(1, centre.size))
            for start in range(0, len(rows), step):
                distances = rows[start : start + step].astype(np.float64) - centre
                sums[1] += distances.sum(0)
                sums[2] += np.square(distances).sum(0)
    return header, sums


def _check(caller: str, headers: Sequence[_Header]) -> None:
    raise_problems(caller, [header.problem for header in headers])
    shaped = {rank: header for rank, header in enumerate(headers) if header.shape}
    if len({(header.axis, header.row_shape) for header in shaped.values()}) > 1:
        sides = "; ".join(
            f"rank {rank} has {tuple(header.shape)} with axis {header.axis}"
            for rank, header in shaped.items()
        )
        raise ValueError(f"{caller} needs shapes that differ only along one axis, but {sides}.")
    if not any(header.rows for header in headers):
        raise ValueError(f"{caller} got no rows on any rank. At least one rank must have a row.")


def _pool(
    headers: Sequence[_Header], all_sums: Sequence[np.ndarray], keepdims: bool, with_std: bool
) -> list[np.ndarray]:
    """Every rank adds the same numbers in the same order, so all get the same bits."""
    filled = [(header, sums) for header, sums in zip(headers, all_sums, strict=True) if header.rows]
    count = sum(header.rows for header, _ in filled)
    dtype = _result_dtype({header.dtype for header, _ in filled})
    with np.errstate(all="ignore"):
        mean = sum(sums[0] for _, sums in filled) / count
        results = [mean]
        if with_std:
            spread = sum(squares_about(mean, h.rows, s[0] / h.rows, *s[1:]) for h, s in filled)
            results.append(np.sqrt(np.maximum(spread, 0) / count))
    axes = (filled[0][0].axis,) if keepdims else ()
    return [*(np.expand_dims(r, axes).astype(dtype) for r in results), np.array(count, np.int64)]


def _result_dtype(names: set[str]) -> Any:
    if names == {"bfloat16"}:
        return tf.bfloat16.as_numpy_dtype
    joined = np.result_type(*(name.replace("bfloat16", "float32") for name in names))
    return joined if joined.kind == "f" else np.float64
