"""The transport over TensorFlow's own collectives, which use gRPC."""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from strategies.transport import buffers, grpc_start
from strategies.transport.base import gather_numbers
from tfdist_values import _tf

_GROUP_KEY = 0x74666400
_SEGMENT_BYTES = 2 << 20  # For each worker. Larger messages take fresh pages at every hop.
_GATHER_UP_TO_BYTES = 512 << 10
_BROADCAST_BYTES = 4 << 20
_GATHER_BYTES = 256 << 20  # From each worker. A message of gRPC's ends at 2 GiB.


class GrpcTransport:
    """Implements `Transport`. A collective's key comes from the tag, so only equal calls pair."""

    name = "collective"
    call_cost = 2 << 20

    def __init__(self, index: int, size: int) -> None:
        self.index, self.size = index, size
        self._device = f"/job:worker/replica:0/task:{index}/device:CPU:0"
        self._tag = 0
        self._keys: dict[tuple[object, ...], tf.Tensor] = {}
        self._keys_in_use: set[int] = set()
        with self._on_host():
            self._group = {
                "group_size": tf.constant(self.size),
                "group_key": tf.constant(_GROUP_KEY),
            }

    @contextlib.contextmanager
    def _on_host(self) -> Iterator[None]:
        with _tf.context.eager_mode(), tf.device(self._device):
            yield

    def route(self) -> str:
        return "TensorFlow's collectives"

    def begin(self, tag: int, on_mismatch: Callable[[], None]) -> None:
        self._tag = tag

    def _arguments(self, *purpose: object) -> dict[str, tf.Tensor]:
        """Gives each purpose a key of its own, as TensorFlow ties a key to one shape for good."""
        identity = (self._tag, *purpose)
        if identity not in self._keys:
            key = zlib.crc32(repr(identity).encode()) >> 2
            while key in self._keys_in_use:
                key += 1
            self._keys_in_use.add(key)
            self._keys[identity] = tf.constant(key)
        return {**self._group, "instance_key": self._keys[identity]}

    def sum(self, array: np.ndarray) -> np.ndarray:
        if array.nbytes * self.size <= _GATHER_UP_TO_BYTES:  # It takes half the rounds.
            rows = self.gather(array.view(np.uint8)).view(array.dtype)
            with np.errstate(all="ignore"):
                return rows.sum(axis=0, dtype=array.dtype)
        chunks = round(array.nbytes / (self.size * _SEGMENT_BYTES))
        if chunks <= 1:
            return self._sum(array)
        result = buffers.take(array.size, array.dtype)
        step = -(-array.size // (chunks * buffers.ALIGNMENT)) * buffers.ALIGNMENT
        for start in range(0, array.size, step):
            result[start : start + step] = self._sum(array[start : start + step])
        return result

    def _sum(self, array: np.ndarray) -> np.ndarray:
        with self._on_host():
            total = tf.raw_ops.CollectiveReduceV2(
                input=buffers.as_tensor(array),
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
                communication_hint="ring",
                **self._arguments("sum", array.dtype.name, array.size),
            )
        return total._numpy()

    def reduce_scatter(self, array: np.ndarray) -> np.ndarray:
        return self.sum(array).reshape(self.size, -1)[self.index].copy()  # CPUs have no other.

    def gather(self, data: np.ndarray) -> np.ndarray:
        if data.size > _GATHER_BYTES:
            parts = np.split(data, range(_GATHER_BYTES, data.size, _GATHER_BYTES))
            return np.concatenate([self.gather(part) for part in parts], axis=1)
        with self._on_host():
            rows = tf.raw_ops.CollectiveGatherV2(
                input=buffers.as_tensor(_words(data)),
                ordering_token=[],
                communication_hint="ring",
                **self._arguments("gather", data.size),
            )
        return rows._numpy().view(np.uint8).reshape(self.size, -1)[:, : data.size]

    def broadcast(self, data: np.ndarray, root: int) -> np.ndarray:
        for start in range(0, data.size, _BROADCAST_BYTES):
            part = data[start : start + _BROADCAST_BYTES]
            words = _words(part)
            with self._on_host():
                arguments = self._arguments("broadcast", root, part.size)
                if self.index == root:
                    tf.raw_ops.CollectiveBcastSendV2(input=buffers.as_tensor(words), **arguments)
                else:
                    received = tf.raw_ops.CollectiveBcastRecvV2(
                        shape=[words.size], T=tf.int64, **arguments
                    )
                    part[:] = received._numpy().view(np.uint8)[: part.size]
        return data

    def all_to_all(self, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
        """TensorFlow's parts must be equal, so each is padded to the longest."""
        sizes = np.array(gather_numbers(self.gather, *(part.size for part in parts)))
        np.fill_diagonal(sizes, 0)
        received = [np.empty(size, np.uint8) for size in sizes[:, self.index]]
        for start in range(0, sizes.max(), _GATHER_BYTES):
            width = buffers.rounded_up(min(int(sizes.max()) - start, _GATHER_BYTES))
            rows = np.zeros((self.size, width), np.uint8)
            for row, part in zip(rows, parts, strict=True):
                row[: max(part.size - start, 0)] = part[start : start + width]
            with self._on_host():
                result = tf.raw_ops.CollectiveAllToAllV2(
                    input=buffers.as_tensor(rows.view(np.int64)),
                    ordering_token=[],
                    **self._arguments("all_to_all", width),
                )
            for row, part in zip(result._numpy().view(np.uint8), received, strict=True):
                part[start : start + width] = row[: max(part.size - start, 0)]
        received[self.index] = parts[self.index]
        return received

    def interrupt(self, error: Exception) -> None:
        grpc_start.abort(error)

    def must_outlast_peers(self) -> bool:
        return False

    def close(self, orderly: bool) -> None:
        pass  # TensorFlow's server stays until the process ends.


def _words(data: np.ndarray) -> np.ndarray:
    """Pads bytes to 64-bit words, as the collectives have no kernel for bytes."""
    if padding := -data.size % 8:
        data = np.concatenate([data, np.zeros(padding, np.uint8)])
    return data.view(np.int64)
