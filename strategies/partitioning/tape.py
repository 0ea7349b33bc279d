"""Gradients in the global view. A tape records the replica's parts, never their stand-ins."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from strategies.partitioning import partition as moves
from strategies.partitioning.placements import Alias, Partial, Pieces, Rows, Sizes
from strategies.partitioning.view import GlobalView, Origin, Plan, Scope, current_view
from strategies.replicas.gradients import is_differentiable
from strategies.runtime.patching import Wrapper
from strategies.runtime.unwrapping import container_of, unwrapped
from tfdist_values import _tf


def watch(original: Wrapper, self: tf.GradientTape, tensor: Any) -> Any:
    """Wraps `GradientTape.watch`."""
    view = current_view()
    if view is None or not view.is_tracing():
        return original(self, tensor)
    return original(self, _recorded_parts(view, tensor))


def gradient(
    original: Wrapper,
    self: tf.GradientTape,
    target: Any,
    sources: Any,
    output_gradients: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Wraps `GradientTape.gradient`, which then returns the gradient of the whole batch."""
    view = current_view()
    is_global = view is not None and view.scope is Scope.GLOBAL
    if view is None or not is_global or self._tape is None or target is None:
        return original(self, target, sources, output_gradients, *args, **kwargs)
    if not view.lazy:
        with view.internal():
            found = original(self, target, sources, output_gradients, *args, **kwargs)
            return found if view.local_variables is None else _averaged(view, sources, found)
    if not view.is_top_level():
        view.retrace(Plan.WHOLE, "a gradient that is taken inside a branch or a loop")
    # A branch may hold a custom gradient, which must see its whole input's gradient unscaled.
    scale = view.replica.count if view.calls_functions else 1
    with self._ensure_recording():
        targets, seeds = _objective(view, target, output_gradients, scale)
    with view.setting(scope=Scope.INTERNAL, gradient_scale=scale):
        found = original(self, targets, _recorded_parts(view, sources), seeds, *args, **kwargs)
        pairs = zip(_leaves(sources), _leaves(found, like=sources), strict=True)
        results = [_of_source(view, source, part, scale) for source, part in pairs]
    return tf.nest.pack_sequence_as(sources, results)


def _leaves(structure: Any, like: Any = None) -> list[Any]:
    return tf.__internal__.nest.flatten_up_to(structure if like is None else like, structure)


def _recorded_parts(view: GlobalView, structure: Any) -> Any:
    def part(leaf: Any) -> Any:
        if isinstance(leaf, (tf.RaggedTensor, tf.SparseTensor)):
            return leaf.with_values(part(leaf.values))
        placement = view.placement(leaf)
        return leaf if placement is None or isinstance(placement, Sizes) else placement.local

    with view.internal():
        return tf.nest.map_structure(part, structure)


def _objective(
    view: GlobalView, target: Any, weights: Any, scale: int
) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """Scalars and seeds whose products add up, over all replicas, to `scale` times the target."""
    terms = tf.nest.flatten(target)
    weights = [None] * len(terms) if weights is None else tf.nest.flatten(weights)
    targets, seeds = [], []
    for term, weight in zip(terms, weights, strict=True):
        if isinstance(term, (tf.RaggedTensor, tf.SparseTensor, tf.IndexedSlices)):
            term, weight = _values(term), _values(weight)
        term = tf.convert_to_tensor(term)
        if not is_differentiable(term):
            continue
        if weight is not None or term.shape.rank != 0:
            term = tf.reduce_sum(term if weight is None else term * weight)
        placement = view.placement(term)
        is_summand = isinstance(placement, Partial)
        targets.append(view.summand(term) if is_summand else view.whole(term))
        seeds.append(tf.constant(scale if is_summand else scale / view.replica.count, term.dtype))
    return targets, seeds


def _values(value: Any) -> Any:
    return getattr(value, "flat_values" if isinstance(value, tf.RaggedTensor) else "values", value)


def _of_source(view: GlobalView, source: Any, part: Any, scale: int) -> Any:
    """Returns the gradient that the step sees, given this replica's `part` of it."""
    if part is None:
        return None
    if isinstance(part, (tf.RaggedTensor, tf.SparseTensor)):
        return part.with_values(_of_source(view, source.values, part.values, scale))
    placement = view.placement(source)
    if isinstance(part, tf.IndexedSlices) and placement is None:
        pieces = (_scaled(part.values, 1 / scale), tf.convert_to_tensor(part.indices))
        values, indices = (view.stand_in(Pieces(piece)) for piece in pieces)
        return tf.IndexedSlices(values, indices, part.dense_shape)
    part = _scaled(tf.convert_to_tensor(part), 1 / scale)
    if isinstance(placement, Rows):
        part.set_shape(placement.local.shape)
        return view.stand_in(Rows(part, placement.axis, placement.partition))
    if isinstance(placement, Partial):
        return view.mark(tf.identity(part), Origin.TOTAL)
    return view.stand_in(Partial(part))


def _scaled(value: tf.Tensor, factor: float) -> tf.Tensor:
    return value if factor == 1 else value * tf.constant(factor, value.dtype)


def _averaged(view: GlobalView, sources: Any, found: Any) -> Any:
    """With no stand-ins, each replica has differentiated the whole target by its own rows."""
    replica, local_variables = view.replica, view.local_variables or ()

    def mean(source: Any, part: Any) -> Any:
        if isinstance(part, tf.IndexedSlices):
            is_alike = id(container_of(unwrapped(source))) not in local_variables
            return part if is_alike else replica.reduce("MEAN", [part], "gradient")[0]
        if not isinstance(part, tf.Tensor):
            return part
        return replica.differentiable_reduce("MEAN", [part], "gradient")[0]

    means = list(map(mean, _leaves(sources), _leaves(found, like=sources)))
    return tf.nest.pack_sequence_as(sources, means)


def is_summed(view: GlobalView, grad: Any) -> bool:
    """Whether having the whole of a gradient takes no exchange."""
    placement = view.placement(getattr(grad, "values", grad))
    return (
        not view.is_tracing() or placement is None or getattr(placement, "whole", None) is not None
    )


def summand(view: GlobalView, grad: Any) -> Any:
    """Returns this replica's part of a gradient, for an optimizer to sum."""
    if not isinstance(grad, tf.IndexedSlices):
        if view.is_tracing() and isinstance(view.placement(grad), Partial):
            return view.summand(grad)
        return tf.convert_to_tensor(grad) / view.replica.count
    values, indices = map(view.placement, (grad.values, grad.indices))
    if view.is_tracing() and isinstance(values, Pieces) and isinstance(indices, Pieces):
        return tf.IndexedSlices(values.local, indices.local, grad.dense_shape)
    kept = slice(None if view.replica.global_index == 0 else 0)
    return tf.IndexedSlices(grad.values[kept], grad.indices[kept], grad.dense_shape)


def split_custom_gradient(view: GlobalView, op: tf.Operation) -> tf.Operation:
    """Places the outputs of the `IdentityN` with which `tf.custom_gradient` ends.

    The user's gradient function is part of the one-device program, so it runs in the global view.
    """
    backward, count = _tf.ops.get_gradient_function(op), view.replica.count
    rows = [p if isinstance(p, Rows) else None for p in map(view.placement, op.inputs)]
    inputs = [r.local if r else view.whole(t) for r, t in zip(rows, op.inputs, strict=True)]

    def to_global(grad: Any, own: Rows | None) -> Any:
        if grad is None or not grad.dtype.is_floating:
            return grad
        grad = tf.convert_to_tensor(grad)
        if own is None:
            return view.mark(_scaled(grad, count / view.gradient_scale), Origin.TOTAL)
        grad.set_shape(own.local.shape)
        return view.stand_in(Rows(_scaled(grad, 1 / view.gradient_scale), own.axis, own.partition))

    def to_local(grad: Any, own: Rows | None) -> Any:
        if grad is None:
            return None
        with view.setting(scope=Scope.GLOBAL):
            grad = tf.convert_to_tensor(grad)
        if own is None:
            return _scaled(view.whole(grad, "a custom gradient"), view.gradient_scale / count)
        grad = view.rows(grad, own.axis, own.partition, "a custom gradient")
        return moves.zero_unless(own.partition.has_rows, _scaled(grad, view.gradient_scale))

    def through_the_view(*grads: Any) -> Sequence[Any]:
        upstream = list(map(to_global, grads, rows))
        with view.setting(scope=Scope.GLOBAL):
            results = backward(op, *upstream)
        return list(map(to_local, results, rows))

    outputs = view.replica.backward_order.record(inputs, inputs, through_the_view)
    for seen, own, output in zip(op.outputs, rows, outputs, strict=True):
        if own is None:
            view.place(seen, Alias(view.mark(output, max(view.origin(output), Origin.TOTAL))))
        else:
            view.place(seen, Rows(output, own.axis, own.partition))
    return op
