"""Gradients in the global view. A tape records local tensors, and never their placeholders."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from strategies.partitioning.global_tensor import GlobalTensor, Origin
from strategies.partitioning.plan import Plan
from strategies.partitioning.view import GlobalView, Scope, current_view
from strategies.placement import Partial, Partition, Replicate, Shard
from strategies.placement.partition import zero_unless
from strategies.replicas.gradients import is_differentiable
from strategies.runtime.patching import Wrapper
from strategies.runtime.unwrapping import container_of, unwrapped
from tfdist_values import _tf


def watch(original: Wrapper, self: tf.GradientTape, tensor: Any) -> Any:
    """Wraps `GradientTape.watch`."""
    view = current_view()
    if view is None or not view.is_tracing():
        return original(self, tensor)
    return original(self, _recorded(view, tensor))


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
    terms = tf.nest.flatten(target)
    weights = [None] * len(terms) if output_gradients is None else tf.nest.flatten(output_gradients)
    with self._ensure_recording():
        starts = [_start(view, *pair, scale) for pair in zip(terms, weights, strict=True)]
    targets, seeds = ([start[i] for start in starts if start] for i in (0, 1))
    with view.setting(scope=Scope.INTERNAL, gradient_scale=scale):
        differentiate = functools.partial(original, self, targets, output_gradients=seeds)
        if any(map(view.weights.reads, _leaves(sources))):
            pairs = _with_shards(view, differentiate, _leaves(sources), *args, **kwargs)
        else:
            found = original(self, targets, _recorded(view, sources), seeds, *args, **kwargs)
            pairs = [(part, []) for part in _leaves(found, like=sources)]
        results = [
            _of_source(view, source, part, scale, of_reads)
            for source, (part, of_reads) in zip(_leaves(sources), pairs, strict=True)
        ]
    return tf.nest.pack_sequence_as(sources, results)


def _with_shards(
    view: GlobalView, differentiate: Any, sources: list[Any], unconnected_gradients: Any = "none"
) -> list[tuple[Any, list[Any]]]:
    """Returns each source's gradient, and for a sharded weight those of its shard's reads."""
    recorded, reads = _recorded(view, sources), list(map(view.weights.reads, sources))
    # Zeros from the tape would make a table's sparse gradient dense.
    parts, of_reads = differentiate(sources=[recorded, reads])
    view.weights.end_backward_pass()
    if tf.UnconnectedGradients(unconnected_gradients) is tf.UnconnectedGradients.ZERO:
        for i, source in enumerate(recorded):
            if parts[i] is None and not reads[i]:
                parts[i] = tf.zeros_like(source)
            elif parts[i] is None and all(each is None for each in of_reads[i]):
                of_reads[i] = [tf.zeros_like(reads[i][0])]
    return list(zip(parts, of_reads, strict=True))


def _leaves(structure: Any, like: Any = None) -> list[Any]:
    return tf.__internal__.nest.flatten_up_to(structure if like is None else like, structure)


def _recorded(view: GlobalView, structure: Any) -> Any:
    """Returns the tensors that a tape records for those that the step sees."""

    def local(leaf: Any) -> Any:
        if isinstance(leaf, (tf.RaggedTensor, tf.SparseTensor)):
            return leaf.with_values(local(leaf.values))
        return view.local(leaf)

    with view.internal():
        return tf.nest.map_structure(local, structure)


def _start(view: GlobalView, term: Any, weight: Any, scale: int) -> tuple[Any, Any] | None:
    """Returns where this replica's backward pass starts for one target, and with what gradient.

    The replicas' results then add up to `scale` times the target's gradient.
    """
    if isinstance(term, (tf.RaggedTensor, tf.SparseTensor, tf.IndexedSlices)):
        term, weight = _values(term), _values(weight)
    term = tf.convert_to_tensor(term)
    if not is_differentiable(term):
        return None
    weight = tf.convert_to_tensor(1.0 if weight is None else weight, term.dtype)
    shard, has_rows, factor = view.shard(term), True, float(scale)
    if shard is not None and weight.shape.rank != 0:
        weight = tf.broadcast_to(weight, tf.shape(term)) if weight.shape != term.shape else weight
        seed = view.rows(weight, shard, "output_gradients")
    else:
        seed = view.shared(weight, "output_gradients")
    if shard is not None:
        local, has_rows = view.local(term), shard.partition.has_rows
    elif view.find(term, Partial):
        local = view.partial(term)
    else:
        local, factor = view.whole(term), scale / view.replica.count
    with view.internal():
        seed = seed if local.shape.rank == 0 else tf.broadcast_to(seed, tf.shape(local))
        return local, zero_unless(has_rows, _scaled(seed, factor))


def _values(value: Any) -> Any:
    return getattr(value, "flat_values" if isinstance(value, tf.RaggedTensor) else "values", value)


def _of_source(view: GlobalView, source: Any, part: Any, scale: int, of_reads: Any = ()) -> Any:
    """Returns the gradient that the step sees, given this replica's `part` of it.

    For a sharded weight, `of_reads` holds the gradients of its shard.
    """
    if any(each is not None for each in of_reads):
        dealt = view.weights.gradient(source, part, of_reads)
        return view.placeholder(GlobalTensor(_scaled(dealt.local, 1 / scale), dealt.placement))
    if part is None:
        return None
    if isinstance(part, (tf.RaggedTensor, tf.SparseTensor)):
        return part.with_values(_of_source(view, source.values, part.values, scale))
    if isinstance(part, tf.IndexedSlices) and not view.is_placeholder(source):
        shard = Shard(0, Partition.unknown(view.replica))
        pieces = (_scaled(part.values, 1 / scale), tf.convert_to_tensor(part.indices))
        values, indices = (view.placeholder(GlobalTensor(piece, shard)) for piece in pieces)
        return tf.IndexedSlices(values, indices, part.dense_shape)
    part = _scaled(tf.convert_to_tensor(part), 1 / scale)
    if value := view.find(source, Shard):
        part.set_shape(value.local.shape)
        return view.placeholder(GlobalTensor(part, value.placement))
    if view.find(source, Partial):
        return view.mark(tf.identity(part), Origin.TOTAL)
    return view.placeholder(GlobalTensor(part, Partial()))


def _scaled(value: tf.Tensor, factor: float) -> tf.Tensor:
    return value if factor == 1 else value * tf.constant(factor, value.dtype)


def _averaged(view: GlobalView, sources: Any, found: Any) -> Any:
    """Averages gradients that each replica took of the whole target, through its own rows."""
    replica, local_variables = view.replica, view.local_variables or ()

    def mean(source: Any, part: Any) -> Any:
        if isinstance(part, tf.IndexedSlices):
            is_same = id(container_of(unwrapped(source))) not in local_variables
            return part if is_same else replica.reduce("MEAN", [part], "gradient")[0]
        if not isinstance(part, tf.Tensor):
            return part
        return replica.differentiable_reduce("MEAN", [part], "gradient")[0]

    means = list(map(mean, _leaves(sources), _leaves(found, like=sources)))
    return tf.nest.pack_sequence_as(sources, means)


def split_custom_gradient(view: GlobalView, op: tf.Operation) -> tf.Operation:
    """Places the outputs of the `IdentityN` with which `tf.custom_gradient` ends.

    The user's gradient function is part of the one-device program, so it runs in the global view.
    """
    backward, count = _tf.ops.get_gradient_function(op), view.replica.count
    shards = [view.shard(tensor) for tensor in op.inputs]
    inputs = [view.local(t) if view.shard(t) else view.whole(t) for t in op.inputs]

    def to_global(grad: Any, shard: Shard | None, local: tf.Tensor) -> Any:
        if grad is None or not grad.dtype.is_floating:
            return grad
        grad = tf.convert_to_tensor(grad)
        if shard is None:
            return view.mark(_scaled(grad, count / view.gradient_scale), Origin.TOTAL)
        grad.set_shape(local.shape)
        return view.placeholder(GlobalTensor(_scaled(grad, 1 / view.gradient_scale), shard))

    def to_local(grad: Any, shard: Shard | None) -> Any:
        if grad is None:
            return None
        with view.setting(scope=Scope.GLOBAL):
            grad = tf.convert_to_tensor(grad)
        if shard is None:
            return _scaled(view.whole(grad, "a custom gradient"), view.gradient_scale / count)
        grad = view.rows(grad, shard, "a custom gradient")
        return zero_unless(shard.partition.has_rows, _scaled(grad, view.gradient_scale))

    def through_the_view(*grads: Any) -> Sequence[Any]:
        upstream = list(map(to_global, grads, shards, inputs))
        with view.setting(scope=Scope.GLOBAL):
            results = backward(op, *upstream)
        return list(map(to_local, results, shards))

    outputs = view.replica.backward_order.record(inputs, inputs, through_the_view)
    for seen, shard, output in zip(op.outputs, shards, outputs, strict=True):
        if shard is None:
            view.mark(output, Origin.TOTAL)
        view.place(seen, GlobalTensor(output, shard or Replicate()))
    return op
