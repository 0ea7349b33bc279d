"""Lists variables in an order that is the same on every rank."""

import gc
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from strategies.runtime.unwrapping import unwrapped
from tfdist_values import DistributedVariable, _tf

_COUNTER = re.compile(r"_(\d+)(?=[/_:])")
_HOLDERS = (tf.Module, tf.train.Checkpoint, keras.Layer)


def is_variable(value: object) -> bool:
    return isinstance(value, (tf.Variable, keras.Variable))


def variables_under(roots: Sequence[object]) -> list[tf.Variable]:
    found: dict[int, tf.Variable] = {}
    for root in roots:
        variables = [unwrapped(variable) for variable in _walk(root, set())]
        if not variables:
            raise ValueError(
                f"a {type(root).__name__} was given that has no variables. Pass models, modules, "
                "optimizers or variables, and build a model before you sync it."
            )
        found.update((id(variable), variable) for variable in variables)
    return list(found.values())


def _walk(value: Any, seen: set[int], in_layer: bool = False) -> Iterator[Any]:
    """Yields variables, from attributes too: Keras and `tf.Module` overlook each other's."""
    if is_variable(value):
        yield value
    elif isinstance(value, (keras.Optimizer, keras.Metric)):
        if not in_layer:  # What `compile` attaches is no part of the model.
            yield from value.variables
    elif isinstance(value, (Mapping, list, tuple, *_HOLDERS)) and id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, keras.Layer):
            in_layer = True
            yield from value.variables
        members = vars(value) if isinstance(value, _HOLDERS) else value
        if isinstance(members, Mapping):
            keys = [key for key in members if not str(key).startswith("_self_")]
            members = [members[key] for key in sorted(keys, key=_key_order)]
        for member in members:
            yield from _walk(member, seen, in_layer)


def _key_order(key: object) -> str:
    """Other keys keep their order of insertion, as their text may hold an address."""
    return str(key) if isinstance(key, (str, int)) else ""


def live_variables() -> list[tf.Variable]:
    """Returns the program's variables, by name and then by age. Distributed ones count as parts.

    It searches the heap, as eager TensorFlow keeps no list of variables, and they may have been
    made before this library was imported.
    """
    while gc.collect():  # Freeing a traced function can release further cycles.
        pass
    module = _tf.resource_variable_ops
    kinds = (module.ResourceVariable, module.UninitializedVariable)
    by_age = {}
    for value in gc.get_objects():
        kind = type(value)  # isinstance would run the code of proxies and lazy modules.
        if not issubclass(kind, kinds) or issubclass(kind, DistributedVariable):
            continue
        # A variable whose construction failed has no handle, and a traced argument no value.
        handle = getattr(value, "handle", None)
        if handle is None or tf.is_symbolic_tensor(handle):
            continue
        if not value.name.rpartition("/")[2].startswith("tfdist_"):
            by_age[handle._id] = value
    return sorted((by_age[age] for age in sorted(by_age)), key=_name_order)


def portable_name(variable: tf.Variable) -> str:
    """Returns the name without Keras's counters, which run ahead on a rank with other layers."""
    name = variable.name
    return (_COUNTER.sub("", name) if "/" in name else name).removesuffix(":0")


def _name_order(variable: tf.Variable) -> tuple[str, list[int]]:
    parts = variable.name.split("/")
    counters = [sum(map(int, _COUNTER.findall(f"{part}/"))) for part in parts[:-1]]
    return portable_name(variable), counters
