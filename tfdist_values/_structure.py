"""Splits nests of distributed values by replica, and joins the replicas' nests again.

Both run for every argument and result of an eager step, so plain tuples, lists and dicts are
walked here, and only rarer containers go through the slower `tf.nest`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfdist_values import _tf
from tfdist_values._containers import Mirrored, PerReplica
from tfdist_values._variable import DistributedVariable


def select_replica(replica_id: int, structure: Any) -> Any:
    """Returns `structure` with each distributed value replaced by one replica's component.

    Distributed variables stay whole, because they pick their own component when they are used.

    Args:
      replica_id: The replica's position on this worker, not in the whole job.
      structure: Any nest.

    Examples:
        >>> select_replica(1, {"x": PerReplica([3, 4]), "y": 5})
        {'x': 4, 'y': 5}
    """
    kind = type(structure)
    if kind is tuple or kind is list:
        return kind([select_replica(replica_id, item) for item in structure])
    if kind is dict:
        return {key: select_replica(replica_id, item) for key, item in structure.items()}
    if isinstance(structure, tf.distribute.DistributedValues):
        return _select_component(replica_id, structure)
    if tf.nest.is_nested(structure):
        return tf.nest.map_structure(lambda leaf: select_replica(replica_id, leaf), structure)
    return structure


def _select_component(replica_id: int, value: Any) -> Any:
    if type(value) is not PerReplica and isinstance(value, tf.Variable):
        return value
    if 0 <= replica_id < len(value._values):
        return value._values[replica_id]
    if isinstance(value, Mirrored) and replica_id > 0:
        return value._values[0]
    raise ValueError(
        f"Replica {replica_id} has no component in a {type(value).__name__} of "
        f"{len(value._values)}. Build the value with the strategy that runs it."
    )


def regroup(
    values: Sequence[Any], wrap: Callable[[Any], Any] = PerReplica, always_wrap: bool = False
) -> Any:
    """Turns one nest for each replica into one nest of distributed values.

    Args:
      values: What each local replica gave. Nests must have the same structure.
      wrap: Builds a distributed value from a tuple of leaves.
      always_wrap: Also wrap a leaf that is one object on all replicas, as the leaves of a lone
        replica are. By default it is returned as it is.

    Returns:
      The common structure. A distributed variable stands for itself and for its components.

    Examples:
        >>> regroup([{"x": 3}, {"x": 4}])["x"].values
        (3, 4)
    """
    if len(values) == 0:
        raise ValueError("regroup needs one value for each replica, got none.")
    first = values[0]
    kind = type(first)
    is_tensor = kind is _tf.ops.EagerTensor
    # Asking a tensor for an attribute that it lacks costs more than all the rest.
    owner = None if is_tensor else getattr(first, "_component_of", None)
    if owner is not None and _are_components(values, variable := owner()):
        return variable
    may_stand_alone = not always_wrap or isinstance(first, DistributedVariable)
    if may_stand_alone and all(value is first for value in values):
        return first
    if is_tensor or not tf.nest.is_nested(first):
        return wrap(tuple(values))

    _check_same_layout(values)
    if kind is dict:
        return {key: regroup([each[key] for each in values], wrap, always_wrap) for key in first}
    if kind is tuple or kind is list:
        return kind([regroup(items, wrap, always_wrap) for items in zip(*values, strict=True)])
    return tf.nest.map_structure(lambda *leaves: regroup(leaves, wrap, always_wrap), *values)


def _are_components(values: Sequence[Any], variable: DistributedVariable | None) -> bool:
    return (
        variable is not None
        and len(values) == len(variable._values)
        and all(a is b for a, b in zip(values, variable._values, strict=True))
    )


def _layout(value: Any) -> tuple[str, Any]:
    if isinstance(value, (list, tuple)):
        return "a sequence of length", len(value)
    if isinstance(value, Mapping):
        return "a mapping with keys", set(value)
    return "an object of type", type(value).__name__


def _check_same_layout(values: Sequence[Any]) -> None:
    expected = _layout(values[0])
    for replica in range(1, len(values)):
        got = _layout(values[replica])
        if got != expected:
            raise ValueError(
                f"Every replica must give the same structure, but replica 0 gave {expected[0]} "
                f"{expected[1]} and replica {replica} gave {got[0]} {got[1]}."
            )
