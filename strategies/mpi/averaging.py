"""Averages gradients over the ranks, each of which may hold them dense, sparse or not at all."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from strategies.collectives import request
from strategies.collectives.host import Workers
from strategies.collectives.rules import CONCAT, SUM

_NAME = "MpiAdamOptimizer"
_NONE, _SPARSE, _DENSE = range(3)  # The ranks exchange a gradient in the greatest of their forms.
_DIGEST_BYTES = 8


class Average(NamedTuple):
    """The mean gradients, and what else the ranks learnt from each other.

    Attributes:
        gradients: One for each variable. A missing gradient counts as zero.
        exists: For each variable, whether any rank had a gradient.
        in_step: Whether the ranks' states are the same, bit for bit.
    """

    gradients: list[Any]
    exists: tf.Tensor
    in_step: tf.Tensor


def average(
    ranks: Workers,
    gradients: Sequence[Any],
    variables: Sequence[tf.Variable],
    state: Sequence[tf.Variable],
) -> Average:
    forms = bytes(map(_form, gradients))
    layout = _digest(repr([(v.dtype.name, v.shape) for v in state]).encode())
    pieces = [_pieces(*pair) for pair in zip(gradients, variables, strict=True)]
    shapes = [tuple(variable.shape) for variable in variables]
    widths = list(map(len, pieces))

    def on_host(arrays: list[np.ndarray]) -> list[np.ndarray]:
        agreed, in_step = _agree(ranks, layout, _digest(arrays[0].tobytes()), forms)
        totals = _add_up(ranks, _grouped(arrays[1:], widths), agreed, shapes)
        return [np.array(in_step), agreed != _NONE, *totals]

    flat = [piece for group in pieces for piece in group]
    dtypes = [tf.bool, tf.bool, *(piece.dtype for piece in flat)]
    in_step, exists, *totals = ranks.on_host(_NAME, on_host, [_fingerprints(state), *flat], dtypes)
    in_step.set_shape([])
    exists.set_shape([len(variables)])
    means = [
        _mean(group, variable, ranks.size)
        for group, variable in zip(_grouped(totals, widths), variables, strict=True)
    ]
    return Average(means, exists, in_step)


def _form(gradient: Any) -> int:
    if gradient is None:
        return _NONE
    return _SPARSE if isinstance(gradient, tf.IndexedSlices) else _DENSE


def _pieces(gradient: Any, variable: tf.Variable) -> list[tf.Tensor]:
    """One dense tensor, or rows and their indices. None becomes no rows, which costs nothing."""
    dtype = request.working_dtype("MEAN", variable.dtype)
    if gradient is None and variable.shape.rank == 0:
        return [tf.zeros([], dtype)]
    if gradient is None:
        return [tf.zeros([0, *variable.shape[1:]], dtype), tf.zeros([0], tf.int64)]
    if isinstance(gradient, tf.IndexedSlices):
        return [tf.cast(gradient.values, dtype), tf.cast(gradient.indices, tf.int64)]
    return [tf.cast(tf.convert_to_tensor(gradient, dtype_hint=dtype), dtype)]


def _mean(totals: Sequence[tf.Tensor], variable: tf.Variable, count: int) -> Any:
    values = tf.cast(totals[0] / count, variable.dtype)
    if len(totals) == 1:
        values.set_shape(variable.shape)
        return values
    values.set_shape([None, *variable.shape[1:]])
    totals[1].set_shape([None])
    return tf.IndexedSlices(values, totals[1], tf.constant(variable.shape.as_list(), tf.int64))


def _grouped(flat: Sequence[Any], widths: Sequence[int]) -> list[list[Any]]:
    remaining = iter(flat)
    return [[next(remaining) for _ in range(width)] for width in widths]


def _fingerprints(state: Sequence[tf.Variable]) -> tf.Tensor:
    return tf.concat([tf.fingerprint(tf.reshape(variable, [1, -1])) for variable in state], 0)


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=_DIGEST_BYTES).digest()


def _agree(ranks: Workers, layout: bytes, state: bytes, forms: bytes) -> tuple[np.ndarray, bool]:
    """Returns the form in which each gradient travels, and whether all states are alike."""
    reports = ranks.gather_bytes(_NAME, layout + state + forms)
    for rank, report in enumerate(reports):
        if report[:_DIGEST_BYTES] != reports[0][:_DIGEST_BYTES]:
            raise ValueError(
                f"{_NAME} has other variables on rank {rank} than on rank 0: their number, shapes "
                "or dtypes differ. Build the same model and optimizer on every rank, and pass "
                "None for a gradient that a rank does not have."
            )
    agreed = np.max([np.frombuffer(r[2 * _DIGEST_BYTES :], np.uint8) for r in reports], axis=0)
    if not agreed.any():
        raise ValueError(f"{_NAME} got no gradient on any rank. Check what the loss depends on.")
    return agreed, len({report[: 2 * _DIGEST_BYTES] for report in reports}) == 1


def _add_up(
    ranks: Workers,
    groups: Sequence[list[np.ndarray]],
    agreed: np.ndarray,
    shapes: Sequence[tuple[int, ...]],
) -> list[np.ndarray]:
    """Sums in the agreed forms, and returns this rank's own, which its graph was traced for."""
    sent = [
        [] if form == _NONE else [_dense(group, shape)] if form == _DENSE else group
        for group, form, shape in zip(groups, agreed, shapes, strict=True)
    ]
    arrays = [array for group in sent for array in group]
    rules = [SUM if len(group) == 1 else CONCAT for group in sent for _ in group]
    combined = ranks.combine_arrays(f"{_NAME} gradients", arrays, rules, is_gradient=True)
    results: list[np.ndarray] = []
    for own, total in zip(groups, _grouped(combined, list(map(len, sent))), strict=True):
        results += total or own
        if len(total) == 1 and len(own) == 2:
            results.append(np.arange(len(total[0]), dtype=np.int64))
    return results


def _dense(group: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    if len(group) == 1:
        return group[0]
    dense = np.zeros(shape, group[0].dtype)
    np.add.at(dense, group[1], group[0])
    return dense
