"""The collectives that leave each replica with a part of the result."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import tensorflow as tf

from strategies.collectives import request
from strategies.collectives.rules import Rule
from strategies.replicas import gradients

if TYPE_CHECKING:
    from strategies.replicas.context import ReplicaContext


def reduce_scatter(replica: "ReplicaContext", op: str, tensor: tf.Tensor, axis: int) -> tf.Tensor:
    # One replica's trace may know a length that another's does not, so neither may depend on it.
    lengths = _lengths(tf.shape(tensor)[axis], replica.count)
    if op not in ("SUM", "MEAN") or tensor.dtype not in (tf.float32, tf.float64):
        (total,) = replica.differentiable_reduce(op, [tensor], "reduce_scatter")
        return gradients.own_slice(total, lengths, replica.global_index, axis)
    parts = tf.split(tensor, lengths, axis, replica.count)
    padded = tf.stack([_padded(part, lengths[0], axis) for part in parts])
    shape, name = tf.shape(padded)[1:], replica.gradient_name("reduce_scatter")
    rows = tf.reshape(padded, [replica.count, -1])
    totals = replica.exchange(request.scattering([rows], "reduce_scatter SUM"))

    def backward(upstream: list[tf.Tensor]) -> list[tf.Tensor]:
        return replica.for_gradient().gather(upstream, 0, name=name)

    (total,) = gradients.attach(replica.backward_order, [rows], totals, backward)
    own = tf.gather(tf.reshape(total, shape), tf.range(lengths[replica.global_index]), axis=axis)
    own.set_shape(parts[replica.global_index].shape)
    return own / replica.count if op == "MEAN" else own


def all_to_all(
    replica: "ReplicaContext",
    tensor: tf.Tensor,
    split_axis: int,
    concat_axis: int,
    lengths: tf.Tensor | None = None,
    name: str = "all_to_all",
) -> tf.Tensor:
    """Cuts a tensor into parts of `lengths`, by default nearly equal, and sends one to each."""
    if lengths is None:
        lengths = _lengths(tf.shape(tensor)[split_axis], replica.count)
    parts = tf.split(tensor, lengths, split_axis, replica.count)
    joined, received = send_parts(replica, parts, concat_axis, f"{name} from axis {split_axis}")
    name = replica.gradient_name(name)

    def backward(upstream: list[tf.Tensor]) -> list[tf.Tensor]:
        context = replica.for_gradient()
        return [all_to_all(context, upstream[0], concat_axis, split_axis, received, name)]

    return gradients.attach(replica.backward_order, [tensor], [joined], backward)[0]


def send_parts(
    replica: "ReplicaContext", parts: Sequence[tf.Tensor], axis: int, name: str
) -> tuple[tf.Tensor, tf.Tensor]:
    """Sends each replica its part. Returns those received, joined on `axis`, and their lengths."""
    counts = replica.communicator.replicas_by_worker
    workers = [worker for worker, count in enumerate(counts) for _ in range(count)]
    exchange = request.Request(f"{name} to axis {axis}")
    for worker, part in zip(workers, parts, strict=True):
        exchange.add(
            lambda *pieces: pieces,
            (part, Rule("CONCAT", axis, worker)),
            (tf.shape(part)[axis][None], Rule("CONCAT", 0, worker)),
        )
    return replica.exchange(exchange)[replica.global_index]


def _lengths(length: tf.Tensor, count: int) -> tf.Tensor:
    return length // count + tf.cast(tf.range(count) < length % count, tf.int32)


def _padded(part: tf.Tensor, length: tf.Tensor, axis: int) -> tf.Tensor:
    missing = tf.one_hot(axis % tf.rank(part), tf.rank(part), length - tf.shape(part)[axis])
    return tf.pad(part, tf.stack([tf.zeros_like(missing), missing], 1))
