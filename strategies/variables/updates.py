"""What `extended.update` does: call a function once for each component of a variable."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from strategies.runtime.unwrapping import unwrapped
from strategies.variables.sharded_weight import ShardedWeight
from tfdist_values import DistributedVariable, Mirrored, _tf, select_replica


def components(variable: tf.Variable | Mirrored) -> Sequence[tf.Variable]:
    """Returns the local components of a distributed variable, and a plain one by itself."""
    variable = unwrapped(variable)
    return variable.values if isinstance(variable, (DistributedVariable, Mirrored)) else (variable,)


def update_one(
    index: int, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Calls `fn` so that distributed arguments and variables stand for their part `index`."""
    with _tf.distribute_lib.UpdateContext(index):
        return fn(*select_replica(index, args), **select_replica(index, kwargs))


def update_all(
    variable: tf.Variable,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    group: bool,
) -> Any:
    """Calls `fn(component, *args, **kwargs)` on each component's device. See `merged`."""
    results = []
    for index, component in enumerate(components(variable)):
        with tf.device(component.device):
            results.append(update_one(index, fn, (component, *args), kwargs))
    result = merged(results, group)
    # Otherwise a callback that updates every sharded weight would leave the whole model here.
    for each in tf.nest.flatten([variable, args, kwargs]) if tf.executing_eagerly() else ():
        if isinstance(weight := unwrapped(each), ShardedWeight):
            weight.empty_buffers()
    return result


def merged(results: Sequence[Any], group: bool) -> Any:
    """Returns the results' nest. Each leaf is a tuple of versions, or with `group` one value."""
    return tf.nest.map_structure(_grouped if group else lambda *versions: versions, *results)


def _grouped(*versions: Any) -> Mirrored | tf.Operation | None:
    """Returns one result that, once used, means that every component has been updated."""
    if versions[0] is None:
        return None
    if isinstance(versions[0], tf.Operation):
        return tf.group(versions)
    return Mirrored([tf.convert_to_tensor(v) if tf.is_tensor(v) else v for v in versions])
