"""`whole_batch` and `per_replica`, with which the user says how a piece of a step is to run."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from strategies.partitioning import regions
from strategies.partitioning.view import GlobalView, Plan, Scope
from strategies.replicas import gradients
from strategies.replicas.context import ReplicaContext, current_replica

_Wrapped = TypeVar("_Wrapped")

# The attribute of a layer, or of its class, that says how it runs: "whole", "mean" or "sum".
CHOICE = "_tfdist_runs_on"


def whole_batch(function: _Wrapped) -> _Wrapped:
    """Makes a function or a layer run on all rows of the batch, on every replica.

    Keras's `fit`, `evaluate` and `predict` give the one-device result without this. There it
    also keeps the layers inside from being divided, so that batch normalisation and dropout act
    as on one device. In a custom loop's `strategy.run`, it gathers the tensors that the function
    is given, and returns this replica's rows of each result, or its summand of a scalar.

    >>> import strategies
    >>> @strategies.whole_batch
    ... def median_error(truth, guess):
    ...     return tf.sort(tf.abs(truth - guess))[len(truth) // 2]
    >>> float(median_error(tf.zeros(3), tf.constant([1.0, 9.0, 2.0])))
    2.0

    Args:
        function: A function, a Keras layer or layer class, or a Keras loss or metric.

    Returns:
        A new function, or else the same object, whose saved config does not change.
    """
    return _chosen(function, "whole")


def per_replica(function: _Wrapped, reduction: str = "mean") -> _Wrapped:
    """Vouches that a function or a layer treats each row by itself, so that none is gathered.

    In Keras's `fit`, `evaluate` and `predict`, each replica then calls it with its own part of
    each tensor that has the batch's rows, as if that were the batch. **Nothing checks the
    claim.** Elsewhere it changes nothing.

    >>> import strategies
    >>> @strategies.per_replica
    ... def squared_errors(truth, guess):
    ...     return tf.numpy_function(lambda a, b: (a - b) ** 2, [truth, guess], tf.float32)
    >>> squared_errors(tf.zeros(2), tf.ones(2)).numpy().tolist()
    [1.0, 1.0]

    Args:
        function: A function, a Keras layer or layer class, or a Keras loss or metric. It returns
            tensors whose first axis holds the rows, or scalars.
        reduction: Whether a scalar that it returns or gives to `add_loss` is a "mean" over its
            rows, or a "sum".

    Returns:
        A new function, or else the same object, whose saved config does not change.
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
    view = replica.view
    if view is None:
        if choice == "whole" and regions.tensors_with_rows((args, kwargs)):
            return _in_custom_loop(replica, function, args, kwargs)
    elif choice == "whole" and view.scope is Scope.LOCAL:
        raise ValueError(
            f"{name} is wrapped in strategies.whole_batch, but {view.piece} calls it with one "
            "replica's rows. Take strategies.per_replica off that, or call this one outside it."
        )
    elif regions.can_split(view):
        with view.setting(piece=name, reduction=choice):
            if choice == "whole":
                return regions.on_whole_batch(view, function, args, kwargs)
            return regions.on_own_rows(view, function, args, kwargs)
    return function(*args, **kwargs)


def _in_custom_loop(
    replica: ReplicaContext, function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    first = regions.tensors_with_rows((args, kwargs))[0]
    (counts,) = replica.gather([tf.shape(first)[:1]], 0)

    def whole(value: Any) -> Any:
        return replica.gather([value], 0)[0] if regions.tensors_with_rows(value) else value

    def own(value: Any) -> Any:
        if not isinstance(value, tf.Tensor):
            return value
        if value.shape.rank == 0:
            return value / replica.count
        return gradients.own_slice(value, counts, replica.global_index, 0)

    args, kwargs = regions.map_arguments(whole, args, kwargs)
    view = GlobalView(replica, Plan.WHOLE, seed=None)
    with replica.seeing(view), view.setting(splits=False):
        results = function(*args, **kwargs)
        view.summed.end_step()
    return regions.map_tensors(own, results)
