"""The gradients of the collectives."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfdist_values import _tf


def is_differentiable(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and (value.dtype.is_floating or value.dtype.is_complex)


def is_recorded(value: Any) -> bool:
    return is_differentiable(value) and _tf.record.should_record_backprop([value])


def record_operation(op: tf.Operation) -> tf.Operation:
    """Shows the tapes an operation that did not come through its Python function."""
    if _tf.record.could_possibly_record():
        attrs = [item for attr in op.op_def.attr for item in (attr.name, op.get_attr(attr.name))]
        tf.__internal__.record_gradient(op.type, list(op.inputs), tuple(attrs), op.outputs)
    return op


class BackwardOrder:
    """Makes a tape visit the operations that it is shown here in reverse order.

    Its own order depends on the operations in between, which differ with a replica's shapes, so
    the replicas would pair different collectives. Each operation therefore takes a token from the
    one before, and gives it no gradient.
    """

    def __init__(self) -> None:
        self._tokens: dict[Any, list[tf.Tensor]] = {}

    def record(
        self,
        sources: Sequence[tf.Tensor],
        values: Sequence[tf.Tensor],
        backward: Callable[..., Any],
    ) -> list[tf.Tensor]:
        """Returns `values`, whose gradients `backward` turns into those of `sources`."""
        place = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        with _tf.record.stop_recording():
            *results, token = map(tf.identity, [*values, tf.constant(0.0)])
        earlier, self._tokens[place] = self._tokens.get(place, []), [token]

        def gradients(*upstream: Any) -> list[Any]:
            return [*backward(*upstream[:-1]), *[None] * len(earlier)]

        _tf.record.record_operation("tfdist", [*results, token], [*sources, *earlier], gradients)
        return results

    def through(self, tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        if not any(map(is_recorded, tensors)):
            return tensors
        return self.record(tensors, tensors, lambda *upstream: upstream)


def attach(
    order: BackwardOrder,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    backward: Callable[[list[tf.Tensor]], Sequence[tf.Tensor]],
) -> list[Any]:
    """Makes each dense floating-point output depend on its input through `backward` alone."""
    positions = [i for i, value in enumerate(inputs) if is_differentiable(value)]
    if not positions:
        return list(outputs)
    count = len(positions)

    @tf.custom_gradient
    def collective(*tensors: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list[Any]]]:
        results = [tf.identity(tensor) for tensor in tensors[count:]]

        def gradient(*upstream: Any) -> list[Any]:
            dense = [
                tf.zeros_like(result) if grad is None else tf.convert_to_tensor(grad)
                for grad, result in zip(upstream, results, strict=True)
            ]
            return [*backward(dense), *[None] * count]

        return results, gradient

    results = list(outputs)
    sources = order.through([inputs[i] for i in positions])
    attached = order.through(collective(*sources, *(outputs[i] for i in positions)))
    for position, result in zip(positions, attached, strict=True):
        results[position] = result
    return results


def own_slice(whole: tf.Tensor, lengths: tf.Tensor, replica: int, axis: int) -> tf.Tensor:
    """The part of a gathered tensor that came from `replica`."""
    start = tf.reduce_sum(lengths[:replica])
    return tf.gather(whole, tf.range(start, start + lengths[replica]), axis=axis)
