"""Turns the values of a reduction or a gather into dense tensors with rules, and back."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from strategies.collectives.rules import CONCAT, FIRST, SCATTER, STACK, SUM, Rule

REDUCE_OPS = ("SUM", "MEAN", "MIN", "MAX", "PRODUCT")

_Rebuild = Callable[..., Any]


@dataclasses.dataclass
class Request:
    """What one replica brings to one collective.

    Attributes:
        is_gradient: Whether it holds gradients for an optimizer, which may be compressed.
        is_for_replicas: Whether every replica uses the results, and not just the caller of `run`.
    """

    name: str
    is_gradient: bool = False
    is_for_replicas: bool = False
    tensors: list[tf.Tensor] = dataclasses.field(default_factory=list)
    rules: list[Rule] = dataclasses.field(default_factory=list)
    _rebuilds: list[tuple[int, _Rebuild]] = dataclasses.field(default_factory=list)

    def add(self, rebuild: _Rebuild, *pieces: tuple[tf.Tensor, Rule]) -> None:
        """Adds one value, which `rebuild` makes from its combined pieces."""
        for tensor, rule in pieces:
            rule.result_shape(tensor.shape)
            self.tensors.append(tensor)
            self.rules.append(rule)
        self._rebuilds.append((len(pieces), rebuild))

    def open(self, combined: Sequence[tf.Tensor]) -> list[Any]:
        pieces: Iterator[tf.Tensor] = iter(combined)
        return [rebuild(*(next(pieces) for _ in range(n))) for n, rebuild in self._rebuilds]

    def signature(self) -> str:
        """What replicas can agree on while tracing. Shapes are compared when they are known."""
        kinds = dict.fromkeys(f"{rule.kind}:{rule.axis}" for rule in self.rules)
        dtypes = ", ".join(tensor.dtype.name for tensor in self.tensors)
        return f"{self.name} of {dtypes}" + (f" as {list(kinds)}" if len(kinds) > 1 else "")


def reduce_op_name(reduce_op: Any) -> str:
    name = getattr(reduce_op, "name", reduce_op)
    if not isinstance(name, str) or name.upper() not in REDUCE_OPS:
        raise ValueError(f"reduce_op must be one of {', '.join(REDUCE_OPS)}, not {reduce_op!r}.")
    return name.upper()


def reduction(op: str, values: Sequence[Any], replicas: int, name: str = "all_reduce") -> Request:
    """`op` is one of REDUCE_OPS, or FIRST for the first replica's values."""
    request = Request(f"{name} {op}")
    for value in values:
        if value is None:
            request.add(lambda: None)
        elif isinstance(value, tf.IndexedSlices):
            _add_slices(request, op, value, replicas)
        elif isinstance(value, (tf.RaggedTensor, tf.SparseTensor)):
            raise TypeError(
                f"Cannot take the {op} of a {type(value).__name__} element by element. Gather "
                "it, reduce it along an axis, or make it dense first."
            )
        else:
            add_dense(request, op, tf.convert_to_tensor(value), replicas)
    return request


def gathering(values: Sequence[Any], axis: int, name: str = "all_gather") -> Request:
    request = Request(f"{name} along axis {axis}")
    for value in values:
        if value is None:
            request.add(lambda: None)
        elif isinstance(value, tf.IndexedSlices):
            raise NotImplementedError("Cannot gather IndexedSlices. Reduce them with SUM instead.")
        elif isinstance(value, tf.RaggedTensor):
            _add_ragged(request, value, axis)
        elif isinstance(value, tf.SparseTensor):
            _add_sparse(request, value, axis)
        else:
            request.add(_unchanged, (tf.convert_to_tensor(value), Rule("CONCAT", axis)))
    return request


def scattering(values: Sequence[tf.Tensor], name: str) -> Request:
    """Sums dense tensors whose first axis counts the replicas, and gives each replica its row."""
    request = Request(name)
    for value in values:
        request.add(_unchanged, (value, SCATTER))
    return request


def stacking(values: Sequence[tf.Tensor], name: str) -> Request:
    """Joins dense tensors that have one row, of one shape, on all replicas."""
    request = Request(name)
    for value in values:
        request.add(_unchanged, (value, STACK))
    return request


def _unchanged(tensor: tf.Tensor) -> tf.Tensor:
    return tensor


def working_dtype(op: str, dtype: tf.DType) -> tf.DType:
    """A dtype in which the reduction has kernels, and neither overflows early nor loses digits."""
    ordered = op in ("MIN", "MAX")
    if dtype.is_integer:
        return tf.float64 if op == "MEAN" else dtype
    if dtype.is_floating:
        return tf.float32 if dtype.size < 4 else dtype
    if dtype.is_complex and not ordered:
        return dtype
    if dtype.is_bool and (ordered or op == "PRODUCT"):
        return tf.int32
    raise TypeError(
        f"The {op} of {dtype.name} values has no meaning. Gather them, or cast them first."
    )


def add_dense(request: Request, op: str, tensor: tf.Tensor, replicas: int) -> None:
    if op == "FIRST":
        request.add(_unchanged, (tensor, FIRST))
        return
    dtype, working = tensor.dtype, working_dtype(op, tensor.dtype)
    if op != "MEAN" and working == dtype:
        request.add(_unchanged, (tensor, Rule(op)))
    elif op != "MEAN":
        request.add(lambda total: tf.cast(total, dtype), (tf.cast(tensor, working), Rule(op)))
    else:
        final = working if dtype.is_integer else dtype
        request.add(lambda total: tf.cast(total / replicas, final), (tf.cast(tensor, working), SUM))


def _add_slices(request: Request, op: str, slices: tf.IndexedSlices, replicas: int) -> None:
    """Repeated rows stay apart: optimizers such as Adam give other numbers if they are merged."""
    if op not in ("SUM", "MEAN", "FIRST"):
        raise TypeError(f"Cannot take the {op} of IndexedSlices. Use tf.convert_to_tensor first.")

    def rebuild(values: tf.Tensor, indices: tf.Tensor, *lengths: tf.Tensor) -> tf.IndexedSlices:
        if op == "FIRST":
            values, indices = values[: lengths[0]], indices[: lengths[0]]
        values = values / replicas if op == "MEAN" else values
        return tf.IndexedSlices(values, indices, slices.dense_shape)

    values, indices = tf.convert_to_tensor(slices.values), tf.convert_to_tensor(slices.indices)
    length = [(tf.size(indices), FIRST)] if op == "FIRST" else []
    request.add(rebuild, (values, CONCAT), (indices, CONCAT), *length)


def _add_ragged(request: Request, ragged: tf.RaggedTensor, axis: int) -> None:
    if axis != 0:
        raise ValueError(f"A RaggedTensor can only be gathered along axis 0, not {axis}.")
    uniform = ragged.shape[1 : ragged.ragged_rank + 1]

    def rebuild(values: Any, *levels: tf.Tensor) -> tf.RaggedTensor:
        for lengths, width in reversed(list(zip(levels, uniform, strict=True))):
            if width is None:
                values = tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)
            else:
                rows = tf.size(lengths, lengths.dtype)
                width = tf.constant(width, lengths.dtype)
                values = tf.RaggedTensor.from_uniform_row_length(values, width, rows, False)
        return values

    pieces = (ragged.flat_values, *ragged.nested_row_lengths())
    request.add(rebuild, *((piece, CONCAT) for piece in pieces))


def _add_sparse(request: Request, sparse: tf.SparseTensor, axis: int) -> None:
    rank = tf.size(sparse.dense_shape)
    along = tf.one_hot(axis % rank, rank, dtype=tf.int64)

    def rebuild(
        indices: tf.Tensor, values: tf.Tensor, counts: tf.Tensor, shapes: tf.Tensor
    ) -> tf.SparseTensor:
        offsets = tf.repeat(tf.cumsum(shapes * along, exclusive=True), counts, axis=0)
        shape = tf.maximum(tf.reduce_sum(shapes * along, axis=0), tf.reduce_max(shapes, axis=0))
        result = tf.SparseTensor(indices + offsets, values, shape)
        result = result if axis == 0 else tf.sparse.reorder(result)
        result.set_shape(Rule("CONCAT", axis).result_shape(sparse.shape))
        return result

    pieces = (sparse.indices, sparse.values, tf.shape(sparse.values), sparse.dense_shape[None])
    request.add(rebuild, *((piece, CONCAT) for piece in pieces))
