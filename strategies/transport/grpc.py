"""The transport over TensorFlow's own collectives, with events in its key-value store."""

import contextlib
import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from strategies.cluster import ports
from strategies.cluster.addresses import on_one_host
from strategies.transport import buffers, grpc_start, shared_memory, tcp_start
from strategies.transport.base import who_failed
from strategies.transport.tcp import Sockets
from tfdist_values import _tf

_GROUP_KEY = 0x74666400
_SEGMENT_BYTES = 2 << 20  # For each worker. Larger messages take fresh pages at every hop.
_GATHER_UP_TO_BYTES = 512 << 10
_SHARED_FROM_BYTES = 64 << 10
_BROADCAST_BYTES = 4 << 20
_GATHER_BYTES = 256 << 20  # From each worker. A message of gRPC's ends at 2 GiB.
_generations = itertools.count()  # The store keeps the events of a group that was closed.


class GrpcTransport:
    """Implements `Transport`. A collective's key comes from the tag, so unlike calls never pair.

    Data go round gRPC if they can: over `direct` connections, and on one host in shared memory.
    """

    name = "collective"
    call_cost = 2 << 20

    def __init__(self, addresses: Sequence[str], index: int, direct: bool) -> None:
        self._addresses, self._wants_direct = addresses, direct
        self.index, self.size = index, len(addresses)
        self._device = f"/job:worker/replica:0/task:{index}/device:CPU:0"
        self._on_one_host = on_one_host(addresses)
        self._tag = 0
        self._error: Exception | None = None
        self._keys: dict[tuple[object, ...], tf.Tensor] = {}
        self._keys_in_use: set[int] = set()
        self._prefix, self._received, self._posted = f"tfdist/{next(_generations)}", 0, 0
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
        if not vars(self).get("_direct"):
            return "TensorFlow's collectives"
        # Shared memory is set up at the first large exchange.
        memory = " and shared memory" if vars(self).get("_shared", self._on_one_host) else ""
        return f"this library's own TCP connections{memory}, not TensorFlow's collectives"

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

    @functools.cached_property
    def _direct(self) -> Sockets | None:
        """Connects on first use, which like that of `_shared` is in one exchange on all."""
        return tcp_start.connect(
            self._addresses, self.index, self._wants_direct, self._gather, self._check
        )

    @functools.cached_property
    def _shared(self) -> shared_memory.SharedMemory | None:
        if self._direct is None or who_failed(self.gather, self._on_one_host):
            return None
        return shared_memory.connect(self.index, self.gather)

    def _check(self) -> None:
        if self._error is not None:
            raise self._error

    def _barrier(self) -> None:
        self.gather(np.empty(0, np.uint8))

    def sum(self, array: np.ndarray) -> np.ndarray:
        if array.nbytes >= _SHARED_FROM_BYTES and self._shared:
            return self._shared.sum(array, self._barrier)
        if array.nbytes * self.size <= _GATHER_UP_TO_BYTES:  # It takes half the rounds.
            rows = self.gather(array.view(np.uint8)).view(array.dtype)
            with np.errstate(all="ignore"):
                return rows.sum(axis=0, dtype=array.dtype)
        if self._direct:
            return self._direct.sum(array, self._tag)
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
        if array.nbytes >= _SHARED_FROM_BYTES and self._shared:
            return self._shared.reduce_scatter(array, self._barrier)
        if self._direct:
            return self._direct.reduce_scatter(array, self._tag)
        return self.sum(array).reshape(self.size, -1)[self.index].copy()  # CPUs have no other.

    def gather(self, data: np.ndarray) -> np.ndarray:
        if data.size >= _SHARED_FROM_BYTES and self._shared:
            return self._shared.gather(data, self._barrier)
        return self._direct.gather(data, self._tag) if self._direct else self._gather(data)

    def _gather(self, data: np.ndarray) -> np.ndarray:
        if data.size > _GATHER_BYTES:
            parts = np.split(data, range(_GATHER_BYTES, data.size, _GATHER_BYTES))
            return np.concatenate([self._gather(part) for part in parts], axis=1)
        with self._on_host():
            rows = tf.raw_ops.CollectiveGatherV2(
                input=buffers.as_tensor(_words(data)),
                ordering_token=[],
                communication_hint="ring",
                **self._arguments("gather", data.size),
            )
        return rows._numpy().view(np.uint8).reshape(self.size, -1)[:, : data.size]

    def broadcast(self, data: np.ndarray, root: int) -> np.ndarray:
        if self._direct:
            return self._direct.broadcast(data, root, self._tag)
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

    def interrupt(self, error: Exception) -> None:
        self._error = error
        grpc_start.abort(error)

    def is_gone(self, worker: int) -> bool:
        # The kernel still accepts connections for a process that is only frozen.
        return ports.probe(self._addresses[worker]) is False

    def post(self, event: str) -> None:
        """Takes the first free slot. The store keeps only the first value given for a key."""
        while True:
            self._posted = max(self._posted, self._received) + 1
            try:
                _tf.context.context().set_config_key_value(f"{self._prefix}/{self._posted}", event)
            except tf.errors.AlreadyExistsError:
                continue
            except tf.errors.OpError as error:
                raise EOFError from error
            return

    def receive(self) -> str:
        try:
            event = _tf.context.context().get_config_key_value(
                f"{self._prefix}/{self._received + 1}"
            )
        except tf.errors.OpError as error:
            raise EOFError from error
        self._received += 1
        return str(event)

    def must_outlast_peers(self) -> bool:
        return False

    def close(self, orderly: bool) -> None:
        if direct := vars(self).get("_direct"):  # TensorFlow's server stays until the exit.
            direct.close()


def _words(data: np.ndarray) -> np.ndarray:
    """Pads bytes to 64-bit words, as the collectives have no kernel for bytes."""
    if padding := -data.size % 8:
        data = np.concatenate([data, np.zeros(padding, np.uint8)])
    return data.view(np.int64)
