"""Calls a layer or a function on each replica's own rows, or on the whole batch."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from strategies.partitioning import partition as moves
from strategies.partitioning import report
from strategies.partitioning.partition import Partition
from strategies.partitioning.placements import Partial, Rows
from strategies.partitioning.view import GlobalView, Origin, Scope, current_view
from strategies.runtime import graphs
from strategies.runtime.unwrapping import container_of
from tfdist_values import _tf

_TENSORS = (tf.Tensor, tf.RaggedTensor, tf.SparseTensor)

# Keras hangs these on a tensor, and they must go where it goes.
_COMPANIONS = ("_keras_mask", "_keras_logits")


def tensors_with_rows(structure: Any) -> list[Any]:
    leaves = tf.nest.flatten(structure)
    return [leaf for leaf in leaves if isinstance(leaf, _TENSORS) and leaf.shape.rank != 0]


def index_of(value: Any) -> tf.Tensor:
    """The tensor that stands for a value's first axis, and that a cast leaves as it is."""
    if isinstance(value, tf.RaggedTensor):
        return value.row_splits
    return value.dense_shape if isinstance(value, tf.SparseTensor) else value


def _with_companions(convert: Callable[[Any], Any], value: Any) -> Any:
    result = convert(value)
    for name in _COMPANIONS if result is not value else ():
        if (companion := getattr(value, name, None)) is not None:
            setattr(result, name, convert(companion))
    return result


def is_divided(view: GlobalView, value: Any) -> bool:
    """Whether each replica holds its own rows of the first axis."""
    placement = view.placement(value)
    return isinstance(placement, Rows) and placement.axis == 0


def is_of_the_batch(view: GlobalView, value: Any) -> bool:
    """Whether it is divided, or whole and as large as the batch makes it."""
    return is_divided(view, value) or view.origin(index_of(value)) is Origin.BATCH


def _partition_of(view: GlobalView, value: Any) -> Partition:
    placement = view.placement(value)
    if isinstance(placement, Rows) and placement.axis == 0:
        return placement.partition
    if known := view.first_axis(index_of(value)):
        return known
    rows = moves.length(view.all_whole(value, "a layer's input"))
    if not isinstance(rows, int) and tf.executing_eagerly():
        rows = int(rows)
    for partition in view.partitions if isinstance(rows, int) else ():
        if isinstance(partition.rows, int) and partition.rows == rows:
            return partition
    return Partition.even(view.replica, rows)


def on_own_rows(view: GlobalView, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls `function` with this replica's part of each first axis, and joins its results."""
    batched = tensors_with_rows((args, kwargs))
    if not batched:
        return function(*args, **kwargs)
    view.check_reverse_mode([index_of(value) for value in batched])
    with view.internal():
        partition = _partition_of(view, batched[0])

        def own(value: Any) -> Any:
            if not isinstance(value, _TENSORS):
                return value
            if view.own_batches and value.shape.rank != 0:
                return view.rows(value, 0, _partition_of(view, value))
            if value.shape.rank == 0 or _lacks_rows(view, value, batched[0]):
                return (
                    view.shared(value, "a layer's input") if isinstance(value, tf.Tensor) else value
                )
            return view.rows(value, 0, partition, "a layer's input")

        args, kwargs = map_arguments(own, args, kwargs)
    with (
        view.setting(scope=Scope.LOCAL, region=partition),
        _tf.record.VariableWatcher() as watcher,
    ):
        results = function(*args, **kwargs)
    with view.internal():
        view.summed.end_region(partition.has_rows)
        if not view.lazy:
            _note_split(view, {id(container_of(v)) for v in watcher.watched_variables()})
        return map_tensors(lambda value: leave(view, partition, value), results)


def map_tensors(function: Callable[[Any], Any], structure: Any) -> Any:
    """Unlike `tf.nest.map_structure`, this keeps what holds no tensor as the object that it is."""
    if not any(isinstance(leaf, _TENSORS) for leaf in tf.nest.flatten(structure)):
        return structure
    return tf.nest.map_structure(lambda leaf: _with_companions(function, leaf), structure)


def map_arguments(function: Callable[[Any], Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    return [map_tensors(function, arg) for arg in args], {
        k: map_tensors(function, v) for k, v in kwargs.items()
    }


def _lacks_rows(view: GlobalView, value: Any, first: Any) -> bool:
    """Whether an argument's first axis is not that of the first argument."""
    own, rows = (v.shape[0] if v.shape.rank else None for v in (value, first))
    return own not in (None, rows) and (rows is not None or not is_of_the_batch(view, value))


def _note_split(view: GlobalView, variables: set[int]) -> None:
    def note(_: Any = None) -> None:
        if (running := current_view()) is not None:
            running.local_variables = (running.local_variables or set()) | variables

    note()
    if not view.is_top_level():
        graphs.on_each_call(note)


def leave(view: GlobalView, partition: Partition, value: Any) -> Any:
    """Returns the global view of something that local code has computed from its rows."""
    if not isinstance(value, _TENSORS):
        return value
    with view.internal():
        if value.shape.rank == 0:
            return _combined(view, partition, value)
        if view.lazy and isinstance(value, tf.Tensor) and len(view.partitions) <= 1:
            _check_rows(view, partition, value)
            return view.stand_in(Rows(value, 0, partition))
        whole = partition.gather_any(value)
        for part in tf.nest.flatten(whole, expand_composites=True):
            view.mark(part, Origin.BATCH)
        return whole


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
    summand = value * partition.fraction(value.dtype) if view.reduction == "mean" else value
    summand = moves.zero_unless(partition.has_rows, summand)
    if view.lazy:
        return view.stand_in(Partial(summand))
    return view.replica.differentiable_reduce("SUM", [summand], "a per-replica scalar")[0]


def on_whole_batch(view: GlobalView, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls `function` with all rows of each tensor, and divides nothing that it calls."""

    def whole(value: Any) -> Any:
        return view.all_whole(value, report.FORCED)

    if view.is_tracing():
        args, kwargs = map_arguments(whole, args, kwargs)
    with view.setting(splits=False):
        return function(*args, **kwargs)


def can_split(view: GlobalView) -> bool:
    """In a traced branch or loop, all that comes from outside is whole already."""
    return view.scope is Scope.GLOBAL and view.splits and (not view.lazy or view.is_top_level())


def all_divided(view: GlobalView, values: Sequence[Any]) -> bool:
    partitions = {getattr(view.placement(value), "partition", None) for value in values}
    return len(partitions) == 1 and all(is_divided(view, value) for value in values)
