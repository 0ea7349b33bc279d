"""Plans and runs one collective between workers: sums in packs, and the rest in one gather."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.collectives import encoding
from strategies.collectives.compression import HalfPrecision
from strategies.collectives.rules import SCATTER, STACK, SUM, Rule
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


def buckets(sizes: Mapping[int, int], limit: float) -> list[list[int]]:
    """Groups positions in the given order, and closes a group once its sizes reach `limit`."""
    groups: list[list[int]] = []
    filled = limit
    for position, size in sizes.items():
        if filled >= limit:
            groups.append([])
            filled = 0
        groups[-1].append(position)
        filled += size
    return groups


class Pack:
    """Values of one dtype that are summed in one buffer. NumPy or the graph may fill it."""

    def __init__(self, positions: Sequence[int], specs: Sequence[Spec]) -> None:
        self.positions, self.dtype = positions, specs[positions[0]][0]
        self._shapes = [specs[position][1] for position in positions]
        self._ends = [0, *itertools.accumulate(map(math.prod, self._shapes))]
        self.size = self._ends[-1]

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
        self.gathered: list[int] = []
        groups: list[list[int]] = []
        sizes: dict[np.dtype, dict[int, int]] = {}
        described = []
        for position, ((dtype, shape), rule) in enumerate(zip(specs, rules, strict=True)):
            common = rule.shared_shape(shape)
            described.append(f"{'string' if dtype.hasobject else dtype.name} {common}")
            if rule != SUM or dtype not in _SUMMED_AS or 0 in shape:
                self.gathered.append(position)
            elif (size := math.prod(shape) * dtype.itemsize) >= alone_from:
                groups.append([position])
            else:
                sizes.setdefault(dtype, {})[position] = size
        groups += [group for each in sizes.values() for group in buckets(each, bytes_per_pack)]
        self.packs = [Pack(group, specs) for group in groups]
        self.signature = f"{name} of {', '.join(described)}" if described else name
        if len(self.packs) > len({pack.dtype for pack in self.packs}):
            self.signature += f" in packs of {bytes_per_pack} bytes"

    def run(
        self, transport: Transport, joined: Sequence[np.ndarray], compression: HalfPrecision | None
    ) -> list[np.ndarray]:
        """Given each pack's buffer and then the gathered values, returns them combined."""
        results = list(joined)
        gathered = []
        for slot, (pack, flat) in enumerate(zip(self.packs, joined, strict=False)):
            if self.gathered and flat.nbytes <= _GATHERED_UP_TO_BYTES:
                gathered.append((slot, SUM))
            elif compression is not None and pack.dtype == np.float32:
                results[slot] = compression.on_host(transport, flat)
            else:
                results[slot] = transport.sum(flat.view(_SUMMED_AS[pack.dtype])).view(pack.dtype)
        for slot, rule in enumerate((self._rules[i] for i in self.gathered), len(self.packs)):
            if rule in (SCATTER, STACK):
                results[slot] = _by_rows(transport, rule, joined[slot])
            else:
                gathered.append((slot, rule))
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


def _by_rows(transport: Transport, rule: Rule, array: np.ndarray) -> np.ndarray:
    """Reduce-scatters or all-gathers, without a copy. Every worker has as many replicas."""
    if rule == SCATTER:
        flat = transport.reduce_scatter(array.ravel())
    else:
        flat = transport.gather(array.ravel().view(np.uint8)).ravel().view(array.dtype)
    return flat.reshape(-1, *array.shape[1:])
