"""The state of Python code that decides an order of rows: random streams, and lists of indices."""

import random
import zlib
from typing import Any

import numpy as np

from strategies.inputs.rewriting.python_code import GENERATORS


def streams() -> list[Any]:
    """Returns the states of Python's and NumPy's global random numbers."""
    return [stream(random), stream(np.random)]


def set_streams(states: list[Any]) -> None:
    set_stream(random, states[0])
    set_stream(np.random, states[1])


def attributes(source: object) -> dict[str, Any]:
    """Returns an object's random generators, and its attributes that are orders of 0 to n - 1."""
    fields = getattr(source, "__dict__", {})
    orders = {name: np.array(value) for name, value in fields.items() if _is_order(value)}
    return {
        "streams": {
            name: stream(value)
            for name, value in fields.items()
            if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)
        },
        "orders": {name: [o, _companions(fields, len(o))] for name, o in orders.items()},
    }


def set_attributes(source: object, saved: dict[str, Any]) -> None:
    fields = getattr(source, "__dict__", {})
    for name, state in saved["streams"].items():
        if isinstance(fields.get(name), GENERATORS):
            set_stream(fields[name], state)
    for name, (order, companions) in saved["orders"].items():
        value: Any = fields.get(name)
        # What is shuffled along with the rows, as labels are, must not be put back without them.
        fits = _is_order(value) and len(value) == len(order)
        if fits and _companions(fields, len(order)) == companions:
            fields[name] = order.tolist() if isinstance(value, list) else order.copy()


def _is_order(value: Any) -> bool:
    if isinstance(value, list) and value and type(value[0]) is int:
        value = np.array(value) if all(type(item) is int for item in value) else None
    if not isinstance(value, np.ndarray) or value.ndim != 1 or value.dtype.kind not in "iu":
        return False
    return np.array_equal(np.sort(value), np.arange(len(value)))


def _companions(fields: dict[str, Any], length: int) -> list[int]:
    """Stands for the first rows of the other sequences of that length."""

    def digest(row: Any) -> int:
        if isinstance(row, (np.ndarray, np.generic)) and row.dtype != object:
            return zlib.crc32(row.tobytes())
        return zlib.crc32(ascii(row).encode())

    sequences = [
        v for v in fields.values() if isinstance(v, list) or (isinstance(v, np.ndarray) and v.ndim)
    ]
    others = [value for value in sequences if len(value) == length and not _is_order(value)]
    return [digest(row) for value in others for row in value[:8]]


def stream(generator: Any) -> Any:
    """Returns the state of one of Python's or NumPy's random generators."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)
    version, words, gauss = generator.getstate()
    return [version, np.array(words, np.uint32), gauss]


def set_stream(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))
