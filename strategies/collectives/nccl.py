"""Sums that stay on the devices: NCCL, or TensorFlow's ring where NCCL cannot be used."""

import collections
import functools
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.collectives.bucketing import buckets
from strategies.collectives.cross_device_ops import Algorithm
from strategies.collectives.rules import SUM, Rule
from strategies.runtime import graphs

# Half precision is summed as float32, and a GPU keeps int32 on the host, out of NCCL's reach.
_DTYPES = (tf.float32, tf.float64)

Packs = tuple[tuple[int, ...], ...]

# Workers make their shared strategies in one order, so they agree on these counts.
_rings_made: collections.Counter[tuple[str, ...]] = collections.Counter()


@functools.cache
def _token(device: str) -> tf.Variable:
    """Writing it launches a device's collectives in program order, even across strategies."""
    return graphs.plain_variable(np.float32(0), device, "tfdist_token")


class DeviceCollectives:
    """One collective group over all replicas of all workers.

    Call `sum` only after the replicas have compared `describe`: unlike sizes would hang it.
    """

    def __init__(
        self, devices: Sequence[str], members: Sequence[str], algorithm: Algorithm
    ) -> None:
        self._devices, self._members, self._algorithm = devices, tuple(members), algorithm
        _rings_made[self._members] += 1
        self._serial = _rings_made[self._members]
        self._tokens = [_token(device) for device in devices]
        self._functions: dict[tuple[int, tf.DType], Any] = {}

    @staticmethod
    def carries(tensor: tf.Tensor, rule: Rule) -> bool:
        return rule == SUM and tensor.dtype in _DTYPES

    def packs(self, tensors: Sequence[tf.Tensor], bytes_per_pack: int) -> Packs:
        """Groups positions into launches.

        Sizes count only on request, as one replica's trace may know them and another's not.
        """
        packs: list[list[int]] = []
        for dtype in _DTYPES:
            positions = [i for i, tensor in enumerate(tensors) if tensor.dtype == dtype]
            count = min(self._algorithm.num_packs or len(positions), len(positions))
            for part in np.array_split(positions, count) if count else ():
                sizes = {
                    i: (tensors[i].shape.num_elements() or 0) * dtype.size for i in part.tolist()
                }
                packs += buckets(sizes, bytes_per_pack or math.inf)
        return tuple(map(tuple, packs))

    def describe(
        self, replica: int, tensors: Sequence[tf.Tensor], packs: Packs, host: str
    ) -> tf.Tensor:
        """Text that is alike on two replicas only if their launches will pair up."""
        pieces: list[Any] = [""]
        for tensor in tensors:
            if tensor.shape.is_fully_defined():
                pieces[-1] += f"({', '.join(map(str, tensor.shape))}) "
                continue
            with tf.device(self._devices[replica]):
                shape = tf.shape(tensor)
            with tf.device(host):
                pieces[-1] += "("
                pieces += [tf.strings.reduce_join(tf.as_string(shape), separator=", "), ") "]
        pieces[-1] += f"over {self._algorithm.hint} in packs of {[len(pack) for pack in packs]}"
        # Waiting for the values keeps the others out of a launch that this replica may never reach.
        with tf.device(host), tf.control_dependencies(tensors):
            return tf.strings.join(pieces)

    def sum(self, replica: int, tensors: Sequence[tf.Tensor], packs: Packs) -> list[tf.Tensor]:
        """Adds this replica's side of the sums to the graph."""
        results = list(tensors)
        with tf.device(self._devices[replica]):
            for positions in packs:
                members = [tensors[position] for position in positions]
                flats = [tf.reshape(tensor, [-1]) for tensor in members]
                sizes = [tf.size(flat) for flat in flats]
                if not any(tensor.shape.num_elements() for tensor in members):
                    # An empty tensor has no buffer to give NCCL, so one zero stands in for it.
                    sizes.append(tf.maximum(1 - tf.add_n(sizes), 0))
                    flats.append(tf.zeros([sizes[-1]], members[0].dtype))
                total = self._function(replica, members[0].dtype)(tf.concat(flats, 0))
                parts = tf.split(total, tf.stack(sizes), num=len(sizes))
                for position, tensor, part in zip(positions, members, parts, strict=False):
                    results[position] = tf.reshape(part, tf.shape(tensor))
                    results[position].set_shape(tensor.shape)
        return results

    def _function(self, replica: int, dtype: tf.DType) -> Any:
        if (replica, dtype) not in self._functions:
            # The same on every worker, and unlike that of any other strategy.
            identity = repr((self._members, self._serial, dtype.name))
            group_key = zlib.crc32(identity.encode()) >> 2

            def tfdist_all_reduce(flat: tf.Tensor) -> tf.Tensor:
                with tf.device(self._devices[replica]):
                    return tf.raw_ops.CollectiveReduceV2(
                        input=flat,
                        group_size=len(self._members),
                        group_key=group_key,
                        instance_key=tf.size(flat),  # A key is tied to one shape for good.
                        ordering_token=[self._tokens[replica].handle],
                        merge_op="Add",
                        final_op="Id",
                        communication_hint=self._algorithm.hint,
                    )

            # Inlined in a loop, each replica's collective would have a frame of its own in its key.
            function = tf.function(
                tfdist_all_reduce, autograph=False, experimental_attributes={"_noinline": True}
            )
            with tf.init_scope():
                concrete = function.get_concrete_function(tf.TensorSpec([None], dtype))
            self._functions[replica, dtype] = concrete
        return self._functions[replica, dtype]
