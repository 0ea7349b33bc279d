"""Sums that stay on the devices: NCCL, or TensorFlow's ring where NCCL cannot be used."""

import collections
import functools
import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from strategies.collectives.bucketing import buckets
from strategies.collectives.cross_device_ops import Algorithm
from strategies.collectives.rules import SCATTER, STACK, SUM, Rule
from strategies.runtime import graphs

# Half precision is summed as float32, and a GPU keeps int32 on the host, out of NCCL's reach.
_DTYPES = (tf.float32, tf.float64)

_ADDING = {"merge_op": "Add", "final_op": "Id"}
_OPERATIONS = {
    SUM: ("tfdist_all_reduce", functools.partial(tf.raw_ops.CollectiveReduceV2, **_ADDING)),
    SCATTER: (
        "tfdist_reduce_scatter",
        functools.partial(tf.raw_ops.CollectiveReduceScatterV2, **_ADDING),
    ),
    STACK: ("tfdist_all_gather", tf.raw_ops.CollectiveGatherV2),
}


class Pack(NamedTuple):
    """The positions of the tensors in one launch. Only sums have more than one."""

    rule: Rule
    positions: tuple[int, ...]


Packs = tuple[Pack, ...]

# Workers make their shared strategies in one order, so they agree on these counts.
_rings_made: collections.Counter[tuple[str, ...]] = collections.Counter()


@functools.cache
def _token(device: str) -> tf.Variable:
    """Writing it launches a device's collectives in program order, even across strategies."""
    return graphs.plain_variable(np.float32(0), device, "tfdist_token")


class DeviceCollectives:
    """One collective group over all replicas of all workers.

    Call `launch` only after the replicas have compared `describe`: unlike sizes would hang it.
    """

    def __init__(
        self, devices: Sequence[str], members: Sequence[str], algorithm: Algorithm
    ) -> None:
        self._devices, self._members, self._algorithm = devices, tuple(members), algorithm
        _rings_made[self._members] += 1
        self._serial = _rings_made[self._members]
        self._tokens = [_token(device) for device in devices]
        self._functions: dict[tuple[int, Rule, tf.DType], Any] = {}

    @staticmethod
    def carries(tensor: tf.Tensor, rule: Rule) -> bool:
        return rule in (SUM, SCATTER, STACK) and tensor.dtype in _DTYPES

    def packs(
        self, tensors: Sequence[tf.Tensor], rules: Sequence[Rule], bytes_per_pack: int
    ) -> Packs:
        """Groups positions into launches.

        Sizes count only on request, as one replica's trace may know them and another's not.
        """
        if SUM not in rules:
            return tuple(Pack(rule, (position,)) for position, rule in enumerate(rules))
        packs: list[list[int]] = []
        for dtype in _DTYPES:
            positions = [i for i, tensor in enumerate(tensors) if tensor.dtype == dtype]
            count = min(self._algorithm.num_packs or len(positions), len(positions))
            for part in np.array_split(positions, count) if count else ():
                sizes = {
                    i: (tensors[i].shape.num_elements() or 0) * dtype.size for i in part.tolist()
                }
                packs += buckets(sizes, bytes_per_pack or math.inf)
        return tuple(Pack(SUM, tuple(positions)) for positions in packs)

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
        pieces[-1] += f"over {self._algorithm.hint} in packs of {[len(p.positions) for p in packs]}"
        # Waiting for the values keeps the others out of a launch that this replica may never reach.
        with tf.device(host), tf.control_dependencies(tensors):
            return tf.strings.join(pieces)

    def launch(self, replica: int, tensors: Sequence[tf.Tensor], packs: Packs) -> list[tf.Tensor]:
        """Adds this replica's side of the collectives to the graph."""
        results = list(tensors)
        with tf.device(self._devices[replica]):
            for rule, positions in packs:
                members = [tensors[position] for position in positions]
                if rule != SUM:
                    results[positions[0]] = self._by_rows(replica, rule, members[0])
                    continue
                flats = [tf.reshape(tensor, [-1]) for tensor in members]
                sizes = [tf.size(flat) for flat in flats]
                if not any(tensor.shape.num_elements() for tensor in members):
                    # An empty tensor has no buffer to give NCCL, so one zero stands in for it.
                    sizes.append(tf.maximum(1 - tf.add_n(sizes), 0))
                    flats.append(tf.zeros([sizes[-1]], members[0].dtype))
                total = self._function(replica, SUM, members[0].dtype)(tf.concat(flats, 0))
                parts = tf.split(total, tf.stack(sizes), num=len(sizes))
                for position, tensor, part in zip(positions, members, parts, strict=False):
                    results[position] = tf.reshape(part, tf.shape(tensor))
                    results[position].set_shape(tensor.shape)
        return results

    def _by_rows(self, replica: int, rule: Rule, tensor: tf.Tensor) -> tf.Tensor:
        def run(rule: Rule, rows: tf.Tensor) -> tf.Tensor:
            flat = self._function(replica, rule, rows.dtype)(tf.reshape(rows, [-1]))
            return tf.reshape(flat, tf.concat([[-1], tf.shape(rows)[1:]], 0))

        own = self._members.index(self._devices[replica])
        if rule == SCATTER and self._algorithm.hint != "nccl":  # The ring has no reduce-scatter.
            return run(SUM, tensor)[own : own + 1]
        # TensorFlow ranks GPUs by how they are connected, which need not be the replicas' order.
        by_rank = tf.cast(run(STACK, tf.constant([own], tf.float32)), tf.int64)
        if rule == SCATTER:
            return run(SCATTER, tf.gather(tensor, by_rank))
        return tf.math.unsorted_segment_sum(run(STACK, tensor), by_rank, len(self._members))

    def _function(self, replica: int, rule: Rule, dtype: tf.DType) -> Any:
        if (replica, rule, dtype) not in self._functions:
            # The same on every worker, and unlike that of any other strategy.
            identity = repr((self._members, self._serial, rule.kind, dtype.name))
            name, operation = _OPERATIONS[rule]

            def collective(flat: tf.Tensor) -> tf.Tensor:
                with tf.device(self._devices[replica]):
                    return operation(
                        input=flat,
                        group_size=len(self._members),
                        group_key=zlib.crc32(identity.encode()) >> 2,
                        instance_key=tf.size(flat),  # A key is tied to one shape for good.
                        ordering_token=[self._tokens[replica].handle],
                        communication_hint=self._algorithm.hint,
                    )

            collective.__name__ = name
            # Inlined in a loop, each replica's collective would have a frame of its own in its key.
            function = tf.function(
                collective, autograph=False, experimental_attributes={"_noinline": True}
            )
            with tf.init_scope():
                concrete = function.get_concrete_function(tf.TensorSpec([None], dtype))
            self._functions[replica, rule, dtype] = concrete
        return self._functions[replica, rule, dtype]
