"""Keeps a nest of plain values and arrays in one array of bytes. Reading it runs no code."""

import json
from typing import Any

import numpy as np

_ARRAY = "__array__"


def encode(nest: Any) -> np.ndarray:
    """Returns the bytes of what JSON can hold, in which tensors and arrays may stand too."""
    pieces: list[bytes] = []

    def place(value: Any) -> dict[str, Any]:
        array = np.asarray(value)
        if array.dtype.kind in "OSU":
            raise TypeError(f"A backup cannot hold {value!r}.")
        pieces.append(array.tobytes())
        return {_ARRAY: [len(pieces) - 1, array.dtype.name, array.shape]}

    text = json.dumps(nest, default=place)
    head = json.dumps([text, list(map(len, pieces))]).encode()
    return np.frombuffer(b"".join([head, b"\n", *pieces]), np.uint8)


def decode(data: np.ndarray) -> Any:
    """Reverses `encode`. Tuples come back as lists, and tensors as arrays."""
    head, _, rest = data.tobytes().partition(b"\n")
    text, sizes = json.loads(head)
    pieces = np.split(np.frombuffer(rest, np.uint8), np.cumsum(sizes, dtype=np.int64))

    def array(fields: dict[str, Any]) -> Any:
        if _ARRAY not in fields:
            return fields
        index, dtype, shape = fields[_ARRAY]
        return pieces[index].copy().view(dtype).reshape(shape)[()]

    return json.loads(text, object_hook=array)
