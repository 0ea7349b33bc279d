"""Plans and runs one collective over host arrays: sums in packs, and the rest in one gather."""

import math
from collections.abc import Sequence

import numpy as np

from strategies.cluster import buffers
from strategies.cluster.wire import Wire
from strategies.cross_device import encoding
from strategies.cross_device.compression import Compression
from strategies.cross_device.rules import SUM, Rule

DEFAULT_BYTES_PER_PACK = 4 << 20

_ALONE_FROM_BYTES = 1 << 20  # Copying more than this costs more than a call of its own.
_SUMMED_AS = {
    np.dtype(given): np.dtype(summed)
    for given, summed in [
        *((dtype, dtype) for dtype in ("float32", "float64", "int32", "int64")),
        ("complex64", "float32"),
        ("complex128", "float64"),
    ]
}


class Pack:
    """Arrays of one dtype that are summed in one buffer, each on an aligned boundary."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.size = 0
        self.slots: list[tuple[int, slice, tuple[int, ...]]] = []
        self._gaps: list[np.ndarray | None] = []

    def add(self, position: int, shape: tuple[int, ...]) -> None:
        count = math.prod(shape)
        gap = -count % (buffers.ALIGNMENT // self.dtype.itemsize)
        self.slots.append((position, slice(self.size, self.size + count), shape))
        self._gaps.append(np.zeros(gap, self.dtype) if gap else None)
        self.size += count + gap

    def fill(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        parts = []
        for (position, _, _), gap in zip(self.slots, self._gaps, strict=True):
            parts.append(arrays[position].ravel())
            if gap is not None:
                parts.append(gap)
        return np.concatenate(parts, out=buffers.take(self.size, self.dtype))


class Plan:
    """Everything about a collective that depends only on its shapes and dtypes."""

    def __init__(
        self, name: str, arrays: Sequence[np.ndarray], rules: Sequence[Rule], bytes_per_pack: int
    ) -> None:
        self._rules = rules
        self.packs: list[Pack] = []
        self._gathered: list[int] = []
        filling: dict[np.dtype, Pack] = {}
        described = []
        for position, (array, rule) in enumerate(zip(arrays, rules, strict=True)):
            dtype = array.dtype
            shape = rule.shared_shape(array.shape)
            described.append(f"{'string' if dtype.hasobject else dtype.name} {shape}")
            if rule != SUM or dtype not in _SUMMED_AS or not array.size:
                self._gathered.append(position)
                continue
            pack = filling.get(dtype)
            alone = array.nbytes >= _ALONE_FROM_BYTES
            if alone or not pack or pack.size * dtype.itemsize + array.nbytes > bytes_per_pack:
                self.packs.append(pack := Pack(dtype))
                filling.update({} if alone else {dtype: pack})
            pack.add(position, array.shape)
        self.signature = f"{name} of {', '.join(described)}" if described else name
        if len(self.packs) > len({pack.dtype for pack in self.packs}):
            self.signature += f" in packs of {bytes_per_pack} bytes"

    def run(
        self, wire: Wire, arrays: Sequence[np.ndarray], compression: Compression | None
    ) -> list[np.ndarray]:
        """The results are views of the buffers that the wire filled."""
        results = list(arrays)
        for pack in self.packs:
            packed = len(pack.slots) > 1
            flat = pack.fill(arrays) if packed else arrays[pack.slots[0][0]].ravel()
            if compression is not None and pack.dtype == np.float32:
                total = compression(wire, flat)
            else:
                total = wire.sum(flat.view(_SUMMED_AS[pack.dtype]), packed).view(pack.dtype)
            for position, part, shape in pack.slots:
                results[position] = total[part].reshape(shape)
        if self._gathered:
            mine = [arrays[position] for position in self._gathered]
            dtypes = [array.dtype for array in mine]
            rows = encoding.gather_bytes(wire, encoding.encode(mine))
            by_worker = [encoding.decode(row, dtypes) for row in rows]
            for position, *parts in zip(self._gathered, *by_worker, strict=True):
                results[position] = self._rules[position].on_arrays(parts)
        return results
