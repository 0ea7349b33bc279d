"""Plans and runs one collective between workers: sums in packs, and the rest in one gather."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.collectives import encoding
from strategies.collectives.compression import Compression
from strategies.collectives.rules import SUM, Rule
from strategies.transport import buffers
from strategies.transport.base import Transport

DEFAULT_BYTES_PER_PACK = 8 << 20

Spec = tuple[np.dtype, tuple[Any, ...]]

_GATHERED_UP_TO_BYTES = 4 << 10
_SUMMED_AS = {
    np.dtype(given): np.dtype(summed)
    for given, summed in [
        *((dtype, dtype) for dtype in ("float32", "float64", "int32", "int64")),
        ("complex64", "float32"),
        ("complex128", "float64"),
    ]
}


class Pack:
    """Values of one dtype that are summed in one buffer. NumPy or the graph may fill it."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.positions: list[int] = []
        self._shapes: list[tuple[int, ...]] = []
        self._ends = [0]

    @property
    def size(self) -> int:
        return self._ends[-1]

    def add(self, position: int, shape: tuple[int, ...]) -> None:
        self.positions.append(position)
        self._shapes.append(shape)
        self._ends.append(self.size + math.prod(shape))

    def join_arrays(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        parts = [arrays[position].ravel() for position in self.positions]
        if len(parts) == 1:
            return parts[0]
        return np.concatenate(parts, out=buffers.take(self.size, self.dtype))

    def split_array(self, flat: np.ndarray) -> list[np.ndarray]:
        slots = zip(self._ends, self._ends[1:], self._shapes, strict=False)
        return [flat[start:end].reshape(shape) for start, end, shape in slots]

    def join_tensors(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        flat = tf.constant([-1])
        parts = [tensors[position] for position in self.positions]
        parts = [
            t if t.shape.rank == 1 else tf.raw_ops.Reshape(tensor=t, shape=flat) for t in parts
        ]
        return parts[0] if len(parts) == 1 else tf.concat(parts, 0)

    def split_tensor(self, flat: tf.Tensor) -> list[tf.Tensor]:
        flat.set_shape([self.size])
        parts = tf.split(flat, np.diff(self._ends)) if len(self._shapes) > 1 else [flat]
        constants = {shape: tf.constant(shape, tf.int64) for shape in dict.fromkeys(self._shapes)}
        return [
            part if len(shape) == 1 else tf.raw_ops.Reshape(tensor=part, shape=constants[shape])
            for part, shape in zip(parts, self._shapes, strict=True)
        ]


class Plan:
    """Everything about a collective that depends only on its shapes and dtypes.

    A pack is closed once it holds `bytes_per_pack`. A value of `alone_from` bytes is not copied.
    """

    def __init__(
        self,
        name: str,
        specs: Sequence[Spec],
        rules: Sequence[Rule],
        bytes_per_pack: int,
        alone_from: int,
    ) -> None:
        self._rules = rules
        self.packs: list[Pack] = []
        self.gathered: list[int] = []
        filling: dict[np.dtype, Pack] = {}
        described = []
        for position, ((dtype, shape), rule) in enumerate(zip(specs, rules, strict=True)):
            shared = rule.shared_shape(shape)
            described.append(f"{'string' if dtype.hasobject else dtype.name} {shared}")
            if rule != SUM or dtype not in _SUMMED_AS or 0 in shape:
                self.gathered.append(position)
                continue
            pack, size = filling.get(dtype), math.prod(shape) * dtype.itemsize
            alone = size >= alone_from
            if alone or not pack or pack.size * dtype.itemsize >= bytes_per_pack:
                self.packs.append(pack := Pack(dtype))
                filling.update({} if alone else {dtype: pack})
            pack.add(position, shape)
        self.signature = f"{name} of {', '.join(described)}" if described else name
        if len(self.packs) > len({pack.dtype for pack in self.packs}):
            self.signature += f" in packs of {bytes_per_pack} bytes"

    def run(
        self, transport: Transport, joined: Sequence[np.ndarray], compression: Compression | None
    ) -> list[np.ndarray]:
        """Given each pack's buffer and then the gathered values, returns them combined."""
        results = list(joined)
        gathered = []
        for slot, (pack, flat) in enumerate(zip(self.packs, joined, strict=False)):
            if self.gathered and flat.nbytes <= _GATHERED_UP_TO_BYTES:
                gathered.append((slot, SUM))
            elif compression is not None and pack.dtype == np.float32:
                results[slot] = compression(transport, flat)
            else:
                results[slot] = transport.sum(flat.view(_SUMMED_AS[pack.dtype])).view(pack.dtype)
        gathered += enumerate((self._rules[i] for i in self.gathered), len(self.packs))
        if gathered:
            mine = [joined[slot] for slot, _ in gathered]
            dtypes = [array.dtype for array in mine]
            rows = encoding.gather_bytes(transport, encoding.encode(mine))
            by_worker = [encoding.decode(row, dtypes) for row in rows]
            for (slot, rule), *parts in zip(gathered, *by_worker, strict=True):
                results[slot] = rule.on_arrays(parts)
        return results

    def join(self, values: Sequence[Any], join_pack: Any) -> list[Any]:
        return [join_pack(pack, values) for pack in self.packs] + [values[i] for i in self.gathered]

    def split(self, combined: Sequence[Any], split_pack: Any) -> list[Any]:
        results = dict(zip(self.gathered, combined[len(self.packs) :], strict=True))
        for pack, flat in zip(self.packs, combined, strict=False):
            results.update(zip(pack.positions, split_pack(pack, flat), strict=True))
        return [results[position] for position in range(len(results))]
