"""Sums that stay on the devices: NCCL, or TensorFlow's ring where NCCL cannot be used."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategies import tracing
from strategies.cross_device.choices import Algorithm
from strategies.cross_device.rules import SUM, Rule

# Half precision is summed as float32, and a GPU keeps int32 on the host, out of NCCL's reach.
_DTYPES = (tf.float32, tf.float64)


class DeviceRing:
    """One collective group over all replicas of all workers.

    Call it only after the replicas have compared shapes: unlike ones would hang it.
    """

    def __init__(
        self, devices: Sequence[str], members: Sequence[str], algorithm: Algorithm
    ) -> None:
        self._devices, self._members, self._algorithm = devices, members, algorithm
        # Writing its token is what launches a replica's collectives in program order.
        self._tokens = [tracing.plain_variable(np.float32(0), d, "tfdist_token") for d in devices]
        self._functions: dict[tuple[int, tf.DType], Any] = {}

    @staticmethod
    def carries(tensor: tf.Tensor, rule: Rule) -> bool:
        return rule == SUM and tensor.dtype in _DTYPES

    def sum(self, replica: int, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Adds this replica's side of the sums to the graph."""
        results = list(tensors)
        with tf.device(self._devices[replica]):
            for positions in self._packs(tensors):
                members = [tensors[position] for position in positions]
                flat = tf.concat([tf.reshape(tensor, [-1]) for tensor in members], 0)
                total = self._function(replica, flat.dtype)(flat)
                parts = tf.split(total, tf.stack([tf.size(t) for t in members]), num=len(members))
                for position, tensor, part in zip(positions, members, parts, strict=True):
                    results[position] = tf.reshape(part, tf.shape(tensor))
                    results[position].set_shape(tensor.shape)
        return results

    def _packs(self, tensors: Sequence[tf.Tensor]) -> list[list[int]]:
        """Splits by count: sizes may be known in one replica's trace and not in another's."""
        packs = []
        for dtype in _DTYPES:
            positions = [i for i, tensor in enumerate(tensors) if tensor.dtype == dtype]
            count = min(self._algorithm.num_packs or len(positions), len(positions))
            packs += [pack.tolist() for pack in np.array_split(positions, count)] if count else []
        return packs

    def _function(self, replica: int, dtype: tf.DType) -> Any:
        if (replica, dtype) not in self._functions:
            # The same on every worker, and unlike that of any other set of devices.
            identity = repr((self._members, self._algorithm.hint, dtype.name))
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
