"""`whole_batch` and `per_replica`, with which the user says how a piece of a step is to run."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from strategies.partitioning import regions
from strategies.partitioning.plan import Plan
from strategies.partitioning.view import GlobalView, Scope, current_view
from strategies.placement.partition import length
from strategies.replicas.context import ReplicaContext, current_replica

_Wrapped = TypeVar("_Wrapped")

# The attribute of a layer, or of its class, that says how it runs: "whole", "mean" or "sum".
CHOICE = "_tfdist_runs_on"


def whole_batch(function: _Wrapped) -> _Wrapped:
    """Makes a function or a layer run on all rows of the batch, on every replica.

    Keras's steps and `strategy.function` give the one-device result without this. In a custom
    loop's `strategy.run`, it gathers the tensors that the function is given, and returns this
    replica's rows of each result, or its part of a scalar. There, a tensor that is the same on all
    replicas and has another length than the first argument, such as class weights, is passed as it
    is. So is a result that has another length than the batch.

    Args:
        function: A function, a Keras layer or layer class, or a Keras loss or metric.

    Returns:
        A new function, or else the same object, whose saved config does not change.

    Examples:
        >>> import strategies
        >>> @strategies.whole_batch
        ... def median_error(truth, guess):
        ...     return tf.sort(tf.abs(truth - guess))[len(truth) // 2]
        >>> float(median_error(tf.zeros(3), tf.constant([1.0, 9.0, 2.0])))
        2.0
    """
    return _chosen(function, "whole")


def per_replica(function: _Wrapped, reduction: str = "mean") -> _Wrapped:
    """Vouches that a function or a layer treats each row by itself, so that none is gathered.

    In Keras's steps and in `strategy.function`, each replica then calls it with its own part of
    each tensor that has the batch's rows, as if that were the batch. **Nothing checks the
    claim.** Elsewhere it changes nothing, and neither does it if the function draws random numbers.

    Args:
        function: A function, a Keras layer or layer class, or a Keras loss or metric. It returns
            tensors whose first axis holds the rows, or scalars.
        reduction: Whether a scalar that it returns or gives to `add_loss` is a "mean" over its
            rows, or a "sum".

    Returns:
        A new function, or else the same object, whose saved config does not change.

    Examples:
        >>> import strategies
        >>> @strategies.per_replica
        ... def squared_errors(truth, guess):
        ...     return tf.numpy_function(lambda a, b: (a - b) ** 2, [truth, guess], tf.float32)
        >>> squared_errors(tf.zeros(2), tf.ones(2)).numpy().tolist()
        [1.0, 1.0]
    """
    if reduction not in ("mean", "sum"):
        raise ValueError(f'reduction must be "mean" or "sum", not {reduction!r}.')
    return _chosen(function, reduction)


def _chosen(target: Any, choice: str) -> Any:
    import keras

    kind = target if isinstance(target, type) else type(target)
    if issubclass(kind, keras.layers.Layer):
        (setattr if target is kind else object.__setattr__)(target, CHOICE, choice)
        return target
    for base, method in ((keras.losses.Loss, "call"), (keras.metrics.Metric, "update_state")):
        if issubclass(kind, base):
            setattr(target, method, _chosen(getattr(target, method), choice))
            return target
    if not callable(target):
        raise TypeError(f"Expected a function or a Keras layer, loss or metric, not {target!r}.")
    name = getattr(target, "__name__", kind.__name__)

    @functools.wraps(target)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return call(choice, name, _converted(target), args, kwargs)

    return wrapped


def _converted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets Autograph, which leaves this package alone, go on into the user's function."""
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(function, autograph.control_status_ctx(), convert_by_default=False)


def call(choice: str, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls a function as the user has chosen."""
    replica = current_replica()
    if replica is None or replica.count == 1 or replica.is_setting_up():
        return function(*args, **kwargs)
    view = current_view()
    if view is None:
        if choice == "whole" and regions.tensors_with_rows((args, kwargs)):
            return _in_custom_loop(replica, function, args, kwargs)
    elif choice == "whole" and view.scope is Scope.LOCAL:
        raise ValueError(
            f"{name} is wrapped in strategies.whole_batch, but {view.piece} calls it with one "
            "replica's rows. Take strategies.per_replica off that, or call this one outside it."
        )
    elif choice == "whole" and view.scope is Scope.GLOBAL:
        with view.setting(piece=name):
            return regions.on_whole_batch(view, function, args, kwargs)
    elif regions.can_enter(view):
        with view.setting(piece=name, reduction=choice):
            return regions.on_own_rows(view, function, args, kwargs)
    return function(*args, **kwargs)


def _in_custom_loop(
    replica: ReplicaContext, function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Gathers a function's arguments in `strategy.run`, and divides its results again."""
    first = regions.tensors_with_rows((args, kwargs))[0]
    (counts,) = replica.gather([tf.stack([length(first)])], 0)

    def whole(value: Any) -> Any:
        if not regions.tensors_with_rows(value):
            return value
        gathered, lengths = replica.gather([value, tf.stack([length(value)])], 0)
        if value is first or not isinstance(value, tf.Tensor):
            return gathered
        own = length(value)
        rotated = tf.concat([gathered[own:], gathered[:own]], 0)
        is_same = tf.reduce_all(lengths == own) & tf.reduce_all(tf.equal(gathered, rotated))
        is_replicated = is_same & tf.reduce_any(lengths != counts)
        return gathered[: tf.where(is_replicated, own, tf.reduce_sum(lengths))]

    def own(value: Any) -> Any:
        if not isinstance(value, tf.Tensor):
            return value
        if value.shape.rank == 0:
            return value / replica.count
        has_rows, index = length(value) == tf.reduce_sum(counts), replica.global_index
        start = tf.where(has_rows, tf.reduce_sum(counts[:index]), 0)
        return value[start : start + tf.where(has_rows, counts[index], length(value))]

    args, kwargs = regions.map_arguments(whole, args, kwargs)
    view = GlobalView(replica, Plan.WHOLE)
    with replica.seeing(view), view.setting(splits=False):
        results = function(*args, **kwargs)
        view.summed.end_step()
    return regions.map_tensors(own, results)
