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
# In elements. From here on, a pass over a tensor's memory costs more than an operation for it.
LARGE = 1 << 15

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


def joined(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Joins tensors along their first axis. The parts of one `split_rows` need no copy."""
    if len(tensors) == 1:
        return tensors[0]
    if tf.is_symbolic_tensor(tensors[0]) and (op := tensors[0].op).type == "SplitV":
        is_all = list(map(id, tensors)) == list(map(id, op.outputs))
        if is_all and tf.get_static_value(op.inputs[2]) == 0:
            return op.inputs[0]
    return tf.concat(tensors, 0)


def split_rows(tensor: tf.Tensor, shapes: Sequence[Sequence[int]]) -> list[tf.Tensor]:
    """Reverses `joined`."""
    return [tensor] if len(shapes) == 1 else tf.split(tensor, [shape[0] for shape in shapes])


def joinable(shapes: Mapping[int, Sequence[int]]) -> list[list[int]]:
    """Groups the positions of small tensors that differ only in their first size.

    Those can be joined without a reshape for each. Every other tensor is a group by itself.
    """
    groups: dict[object, list[int]] = {}
    for position, shape in shapes.items():
        is_small = len(shape) and math.prod(shape) < LARGE
        groups.setdefault(tuple(shape[1:]) if is_small else position, []).append(position)
    return list(groups.values())


class Pack:
    """Values of one dtype that are summed in one buffer. NumPy or the graph may fill it."""

    def __init__(self, positions: Sequence[int], specs: Sequence[Spec]) -> None:
        self._shapes = {position: specs[position][1] for position in positions}
        self._groups = joinable(self._shapes)
        self.positions, self.dtype = list(itertools.chain(*self._groups)), specs[positions[0]][0]
        self._ends = [0, *itertools.accumulate(math.prod(self._shapes[i]) for i in self.positions)]
        self.size = self._ends[-1]

    def join_arrays(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        parts = [arrays[position].ravel() for position in self.positions]
        if len(parts) == 1:
            return parts[0]
        return np.concatenate(parts, out=buffers.take(self.size, self.dtype))

    def split_array(self, flat: np.ndarray) -> list[np.ndarray]:
        slots = zip(itertools.pairwise(self._ends), self.positions, strict=True)
        return [flat[start:end].reshape(self._shapes[i]) for (start, end), i in slots]

    def join_tensors(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        return joined([tf.reshape(joined([tensors[i] for i in g]), [-1]) for g in self._groups])

    def split_tensor(self, flat: tf.Tensor) -> list[tf.Tensor]:
        flat.set_shape([self.size])
        groups = [[self._shapes[position] for position in group] for group in self._groups]
        parts = split_rows(flat, [[sum(map(math.prod, shapes))] for shapes in groups])
        results = []
        for part, shapes in zip(parts, groups, strict=True):
            results += split_rows(tf.reshape(part, shapes[0] and [-1, *shapes[0][1:]]), shapes)
        return results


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
        self, transport: Transport, packed: Sequence[np.ndarray], compression: HalfPrecision | None
    ) -> list[np.ndarray]:
        """Given each pack's buffer and then the gathered values, returns them combined."""
        results = list(packed)
        gathered = []
        addressed: list[list[tuple[int, Rule]]] = [[] for _ in range(transport.size)]
        for slot, (pack, flat) in enumerate(zip(self.packs, packed, strict=False)):
            if self.gathered and flat.nbytes <= _GATHERED_UP_TO_BYTES:
                gathered.append((slot, SUM))
            elif compression is not None and pack.dtype == np.float32:
                results[slot] = compression.on_host(transport, flat)
            else:
                results[slot] = transport.sum(flat.view(_SUMMED_AS[pack.dtype])).view(pack.dtype)
        for slot, rule in enumerate((self._rules[i] for i in self.gathered), len(self.packs)):
            if rule in (SCATTER, STACK):
                results[slot] = _by_rows(transport, rule, packed[slot])
            else:
                (gathered if rule.target is None else addressed[rule.target]).append((slot, rule))
        if any(addressed):
            own = addressed[transport.index]
            outgoing = [[packed[slot] for slot, _ in each] for each in addressed]
            dtypes = [packed[slot].dtype for slot, _ in own]
            by_worker = encoding.all_to_all_arrays(transport, outgoing, dtypes)
            for (slot, rule), *parts in zip(own, *by_worker, strict=True):
                results[slot] = rule.on_arrays(parts)
        if gathered:
            by_worker = encoding.gather_arrays(transport, [packed[slot] for slot, _ in gathered])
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
