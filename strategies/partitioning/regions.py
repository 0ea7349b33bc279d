"""Regions: calls of a layer or a function on each replica's own rows, which are not traced into."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from strategies.partitioning import report
from strategies.partitioning.global_tensor import GlobalTensor, Origin
from strategies.partitioning.plan import Plan
from strategies.partitioning.view import GlobalView, Scope, current_view, first_axis_of
from strategies.placement import Partial, Partition, Shard
from strategies.placement.partition import zero_unless
from strategies.runtime import graphs
from strategies.runtime.unwrapping import container_of
from tfdist_values import _tf

TENSORS = (tf.Tensor, tf.RaggedTensor, tf.SparseTensor)

# Keras hangs these on a tensor, and they must go where it goes.
_COMPANIONS = ("_keras_mask", "_keras_logits")
_CAUSE = "a layer's input"


def tensors_with_rows(structure: Any) -> list[Any]:
    """Returns the tensors in a nest that are not scalars."""
    leaves = tf.nest.flatten(structure)
    return [leaf for leaf in leaves if isinstance(leaf, TENSORS) and leaf.shape.rank != 0]


def is_sharded(view: GlobalView, value: Any) -> bool:
    """Returns whether each replica holds its own rows of a tensor's first axis."""
    return getattr(view.shard(value), "axis", None) == 0


def is_of_the_batch(view: GlobalView, value: Any) -> bool:
    """Returns whether a tensor is sharded, or whole and as large as the batch makes it."""
    return is_sharded(view, value) or view.lineage(first_axis_of(value)).origin is Origin.BATCH


def all_sharded(view: GlobalView, values: Sequence[Any]) -> bool:
    """Returns whether the first axes of some tensors are all sharded in one way."""
    return len(set(map(view.shard, values))) == 1 and is_sharded(view, values[0])


def can_enter(view: GlobalView) -> bool:
    """Returns whether a region may start here. A branch or a loop is given whole tensors."""
    if view.scope is not Scope.GLOBAL or not view.splits:
        return False
    if not view.lazy:
        return view.sees_own_batches()
    return view.is_top_level() and view.plan is not Plan.SPLIT_OPERATIONS


def on_own_rows(
    view: GlobalView,
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
    all_have_rows: bool = False,
) -> Any:
    """Calls `function` with this replica's rows of the batch, and joins its results.

    Unless `all_have_rows`, an argument that does not come from the batch is passed whole. If it
    may have the batch's rows all the same, there is no region, and the call is traced as usual.
    """
    tensors = tensors_with_rows((args, kwargs))
    takes_all = all_have_rows or view.own_batches
    first = next((t for t in tensors if takes_all or is_of_the_batch(view, t)), None)
    has_rows = {id(t): takes_all or _has_rows(view, t, first) for t in tensors}
    if first is None or None in has_rows.values():
        return function(*args, **kwargs)
    view.check_reverse_mode([first_axis_of(value) for value in tensors])
    passed: list[tuple[Any, Any]] = []
    with view.internal():
        partition = view.partition_for(first)

        def own(value: Any) -> Any:
            if not isinstance(value, TENSORS):
                return value
            if value.shape.rank == 0 or not has_rows.get(id(value), True):
                result = view.shared(value, _CAUSE) if isinstance(value, tf.Tensor) else value
            elif view.own_batches:
                result = view.rows(value, Shard(0, view.partition_for(value)))
            else:
                result = view.rows(value, Shard(0, partition), _CAUSE)
            passed.append((value, result))
            return result

        args, kwargs = map_arguments(own, args, kwargs)
    with (
        view.setting(scope=Scope.LOCAL, region=partition),
        _tf.record.VariableWatcher() as watcher,
    ):
        results = function(*args, **kwargs)
    _drop_cleared_masks(passed)
    with view.internal():
        view.summed.end_region(partition.has_rows)
        if not view.lazy:
            _note_local_use(view, {id(container_of(v)) for v in watcher.watched_variables()})
        return map_tensors(lambda value: leave(view, partition, value), results)


def leave(view: GlobalView, partition: Partition, value: Any) -> Any:
    """Returns the global view of something that a region has computed from its rows."""
    if not isinstance(value, TENSORS):
        return value
    with view.internal():
        if value.shape.rank == 0:
            return _combined(view, partition, value)
        # Of a batch whose leaves have different numbers of rows, it may have those of any.
        is_known = not view.own_batches or len(view.partitions) <= 1
        if view.lazy and isinstance(value, tf.Tensor) and is_known:
            _check_rows(view, partition, value)
            return view.placeholder(GlobalTensor(value, Shard(0, partition)))
        whole = partition.gather_any(value)
        for part in tf.nest.flatten(whole, expand_composites=True):
            view.mark(part, Origin.BATCH)
        return whole


def on_whole_batch(view: GlobalView, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls `function` with all rows of each tensor, and shards nothing that it calls."""
    passed: list[tuple[Any, Any]] = []

    def whole(value: Any) -> Any:
        passed.append((value, view.all_whole(value, report.FORCED)))
        return passed[-1][1]

    if view.is_tracing():
        args, kwargs = map_arguments(whole, args, kwargs)
    with view.setting(splits=False):
        results = function(*args, **kwargs)
    _drop_cleared_masks(passed)
    return results


def map_tensors(function: Callable[[Any], Any], structure: Any) -> Any:
    """Maps a nest, with Keras's masks. What holds no tensor stays the object that it is."""
    if not any(isinstance(leaf, TENSORS) for leaf in tf.nest.flatten(structure)):
        return structure
    return tf.nest.map_structure(lambda leaf: _with_companions(function, leaf), structure)


def map_arguments(function: Callable[[Any], Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Does `map_tensors` for each argument of a call."""
    keywords = {name: map_tensors(function, value) for name, value in kwargs.items()}
    return [map_tensors(function, value) for value in args], keywords


def _with_companions(convert: Callable[[Any], Any], value: Any) -> Any:
    result = convert(value)
    for name in _COMPANIONS if result is not value else ():
        if (companion := getattr(value, name, None)) is not None:
            setattr(result, name, convert(companion))
        elif hasattr(result, name):
            delattr(result, name)
    return result


def _drop_cleared_masks(passed: Sequence[tuple[Any, Any]]) -> None:
    """Attention clears the masks of its inputs, and the layers after it must then miss them too."""
    mask = _COMPANIONS[0]
    for original, given in passed:
        if getattr(original, mask, None) is not None and getattr(given, mask, None) is None:
            delattr(original, mask)


def _has_rows(view: GlobalView, value: Any, first: Any) -> bool | None:
    """Returns whether a tensor's first axis is that of `first`, or None if only lengths agree."""
    if first is None or is_sharded(view, value):
        return first is not None
    own, rows = (v.shape[0] if v.shape.rank else None for v in (value, first))
    if own is not None and own != rows:
        return None if rows is None and is_of_the_batch(view, value) else False
    partitions = [view.lineage(first_axis_of(v)).first_axis for v in (value, first)]
    is_same = partitions[0] is not None and partitions[0] is view.partition_for(first)
    return True if value is first or is_same else None


def _note_local_use(view: GlobalView, variables: set[int]) -> None:
    """Notes variables whose gradients differ between replicas, though there are no placeholders."""

    def note(_: Any = None) -> None:
        if (running := current_view()) is not None:
            running.local_variables = (running.local_variables or set()) | variables

    note()
    if not view.is_top_level():
        graphs.on_each_call(note)


def _check_rows(view: GlobalView, partition: Partition, value: tf.Tensor) -> None:
    found = value.shape[0] if value.shape.rank else None
    if found is not None and isinstance(partition.size, int) and found % max(partition.size, 1):
        raise ValueError(
            f"{view.piece} was given {partition.size} rows, and returned shape {value.shape}. What "
            "strategies.per_replica wraps must return scalars, or tensors with the rows first."
        )


def _combined(view: GlobalView, partition: Partition, value: tf.Tensor) -> Any:
    if view.reduction == "mean" and not value.dtype.is_floating:
        raise ValueError(
            f"{view.piece} returned a {value.dtype.name} scalar, which cannot be a mean over the "
            'rows. If it is a count, use strategies.per_replica(..., reduction="sum").'
        )
    part = value * partition.fraction(value.dtype) if view.reduction == "mean" else value
    part = zero_unless(partition.has_rows, part)
    if view.lazy:
        return view.placeholder(GlobalTensor(part, Partial()))
    return view.replica.differentiable_reduce("SUM", [part], "a per-replica scalar")[0]
