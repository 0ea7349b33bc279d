"""Finds what the Python code in a map can reach: random generators, and the data that it indexes.

The code is not run, since a call may have effects. Names are followed through its globals, its
closure and its objects' attributes, so this finds more than a call uses, and misses what C hides.
"""

import functools
import os
import pickle
import random
import sys
import types
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.inputs import stages
from tfdist_values import _tf

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
SEEDED_ALIKE = (
    "can draw from a random generator that the workers have seeded alike, so that each draw "
    "depends on the rows before"
)
Report = dict[str, list[Any]]

_LIBRARIES = {"tensorflow", "keras", "numpy", "strategies", *sys.stdlib_module_names}
_PLAIN = (str, bytes, int, float, os.PathLike, np.generic)
_MAX_OBJECTS = 20_000
_SAMPLE = 4096


def describe(stage: Any) -> Report:
    """Is `describe_objects` for the Python functions that a stage calls."""
    tokens = [n.attr["token"].s.decode() for n in stages.nodes(stage) if "PyFunc" in n.op]
    return describe_objects([_tf.script_ops._py_funcs._funcs.get(token) for token in tokens])


def describe_objects(roots: list[Any]) -> Report:
    """Returns digests of what functions or indexable objects reach, for the workers to compare.

    Returns:
        Under "streams", the state of each random generator. Under "arrays", each array's contents.
        Under "lists", each list's contents in their order, and regardless of it.
    """
    found: Report = {"streams": [], "arrays": [], "lists": []}
    for value in _reachable(roots):
        if (state := _stream_state(value)) is not None:
            found["streams"].append(zlib.crc32(pickle.dumps(state)))
        elif isinstance(value, np.ndarray) and value.dtype.kind not in "OSU":
            sample = value.flat[:: max(value.size // _SAMPLE, 1)]
            found["arrays"].append([*value.shape, zlib.crc32(sample.tobytes())])
        elif isinstance(value, (list, np.ndarray)):
            items = value if isinstance(value, list) else value.ravel()
            marks = np.array([zlib.crc32(_label(item).encode()) for item in items], np.int64)
            found["lists"].append([zlib.crc32(marks.tobytes()), int(marks.sum())])
    return found


def have_same_data(reports: Sequence[Report]) -> bool:
    """Whether no worker has other arrays than the chief, or one of its lists in another order."""
    chiefs = reports[0]
    return all(
        report["arrays"] == chiefs["arrays"]
        and not any(
            own[0] != theirs[0] and own[1] == theirs[1]
            for own, theirs in zip(report["lists"], chiefs["lists"], strict=False)
        )
        for report in reports
    )


def repeat_draws(reports: Sequence[Report]) -> bool:
    """Whether the code may be seeded. Generators in different states draw independent numbers."""
    states = [state for report in reports for state in set(report["streams"])]
    return bool(states) and (len(reports) == 1 or len(set(states)) < len(states))


def generators(roots: list[Any]) -> list[Any]:
    """Returns Python's and NumPy's global random generators, and all others within reach."""
    found = [random.random.__self__, np.random.rand.__self__, *_reachable(roots)]  # type: ignore[attr-defined]
    kept = (v for v in found if isinstance(v, GENERATORS) and _stream_state(v) is not None)
    return list(dict.fromkeys(kept))


def _label(item: Any) -> str:
    """Names an item by what is the same on every host. A path's root may differ."""
    if isinstance(item, tuple):
        return " ".join(map(_label, item))
    return os.path.basename(ascii(item)) if isinstance(item, _PLAIN) else ""


def _stream_state(value: Any) -> Any:
    """Returns what decides the next draws of a generator or a random function, or else None."""
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state()
    if isinstance(value, random.Random):
        return None if isinstance(value, random.SystemRandom) else value.getstate()
    if isinstance(value, tf.random.Generator) or type(value).__name__ == "SeedGenerator":
        return value.state.numpy().tolist()
    if isinstance(value, types.FunctionType) and _package(value) in ("tensorflow", "keras"):
        name = f"{value.__module__}.{value.__name__}"
        if "random" in name and "stateless" not in name:
            return _tf.context.global_seed()
    return None


def _package(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _reachable(roots: list[Any]) -> Iterator[Any]:
    """Yields objects breadth first, so that every worker finds them in the same order."""
    names = {"__call__", "__getitem__", "_func", "generator", "seed_generator"}
    queue, seen = list(roots), set[int]()
    owners: list[tuple[Any, set[str]]] = []  # Each with the names that have been looked up in it.
    while queue and len(seen) < _MAX_OBJECTS:
        layer, queue = queue, []
        for value in layer:
            if id(value) in seen or isinstance(value, _PLAIN):
                continue
            seen.add(id(value))
            yield value
            queue += _parts(value, names)
            if not isinstance(value, (*GENERATORS, np.ndarray, list, tuple, dict)):
                owners.append((value, set()))
        for owner, done in owners:
            queue += [found for name in sorted(names - done) for found in _lookups(owner, name)]
            done |= names


def _lookups(owner: Any, name: str) -> list[Any]:
    """Returns an attribute without running any property, along with the base classes' versions."""
    classes = (owner if isinstance(owner, type) else type(owner)).__mro__
    holders = [owner, *(each for each in classes if _package(each) not in _LIBRARIES)]
    spaces = [getattr(holder, "__dict__", {}) for holder in holders]
    return [space[name] for space in spaces if name in space]


def _parts(value: Any, names: set[str]) -> list[Any]:
    """Returns what a value holds. For a function, it adds the names that it uses to `names`."""
    if isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        return [item for item, _ in zip(items, range(64), strict=False)]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    if not isinstance(value, types.FunctionType):
        # This finds the generator behind `np.random.normal`, which is one of its methods.
        is_method = callable(value) and not isinstance(value, type)
        return [getattr(value, n, None) for n in ("__func__", "__self__") if is_method]
    parts = [value.__defaults__, value.__kwdefaults__]
    for cell in value.__closure__ or ():
        try:
            parts.append(cell.cell_contents)
        except ValueError:  # The variable has not been set yet.
            continue
    if str(value.__globals__.get("__name__")).partition(".")[0] not in _LIBRARIES:
        codes = [value.__code__]
        for code in codes:
            codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
            names.update(code.co_names)
            # A function may import a module itself.
            parts += [value.__globals__.get(n, sys.modules.get(n)) for n in code.co_names]
    return parts
