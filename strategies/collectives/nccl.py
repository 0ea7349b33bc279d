"""Collectives that stay on the devices: NCCL, or TensorFlow's ring where NCCL cannot be used."""

import functools
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from strategies.collectives.bucketing import buckets
from strategies.collectives.compression import HalfPrecision
from strategies.collectives.cross_device_ops import Algorithm
from strategies.collectives.rules import SCATTER, STACK, SUM, Rule
from strategies.runtime import graphs

# Half precision is summed as float32, and a GPU keeps int32 on the host, out of NCCL's reach.
_SUMMED = (tf.float32, tf.float64)
_GATHERED_AS = {
    **{dtype: dtype for dtype in (tf.float16, tf.float32, tf.float64, tf.int64)},
    tf.bfloat16: tf.float32,
    tf.int32: tf.int64,
}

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
    compression: HalfPrecision | None = None


Packs = tuple[Pack, ...]

# What an instance key tells apart, beside the number of elements.
_KINDS = [
    *((SUM, dtype) for dtype in (tf.float16, *_SUMMED)),
    *((SCATTER, dtype) for dtype in _SUMMED),
    *((STACK, dtype) for dtype in (tf.float16, *_SUMMED, tf.int64)),
]
# A prime that keeps keys in 31 bits. TensorFlow would refuse two sizes that differ by just that.
_SIZES = 238_609_289
_known_ranks: dict[tuple[tuple[str, ...], str | None], list[int]] = {}


@functools.cache
def _token(device: str) -> tf.Variable:
    """Writing it launches a device's collectives in program order, even across strategies."""
    return graphs.plain_variable(np.float32(0), device, "tfdist_token")


class DeviceCollectives:
    """One collective group over all replicas of all workers.

    All strategies on the same devices share it, since NCCL takes about half a gigabyte of each GPU
    for a group. Call `launch` only after the replicas have compared `describe`, because different
    sizes would hang it.
    """

    def __init__(
        self, devices: Sequence[str], members: Sequence[str], algorithm: Algorithm
    ) -> None:
        self._devices, self._members, self._algorithm = devices, tuple(members), algorithm
        self._tokens = [_token(device) for device in devices]
        self._functions: dict[tuple[int, Rule, tf.DType], Any] = {}
        self._ranks = list(range(len(members)))

    def start(self, launch: Callable[[int, Sequence[tf.Tensor], Packs], Any]) -> None:
        """Runs the group's first collective, in which TensorFlow makes NCCL's communicator.

        It also shows each replica's rank, since TensorFlow ranks GPUs by how they are connected.

        Args:
            launch: Calls `self.launch` under the fault checks.
        """

        @tf.function(autograph=False)
        def replicas_by_rank() -> list[tf.Tensor]:
            indices = [[float(self._members.index(device))] for device in self._devices]
            packs = (Pack(STACK, (0,)),)
            return [launch(i, [tf.constant(own)], packs)[0] for i, own in enumerate(indices)]

        key = self._members, self._algorithm.hint
        if key not in _known_ranks:
            with tf.init_scope():
                _known_ranks[key] = np.argsort(replicas_by_rank()[0].numpy()).tolist()
        self._ranks = _known_ranks[key]

    @staticmethod
    def carries(tensor: tf.Tensor, rule: Rule, gathers: bool) -> bool:
        if rule.kind == "CONCAT":
            return gathers and rule.target is None and tensor.dtype in _GATHERED_AS
        return rule in (SUM, SCATTER, STACK) and tensor.dtype in _SUMMED

    def packs(
        self,
        tensors: Sequence[tf.Tensor],
        rules: Sequence[Rule],
        bytes_per_pack: int,
        compression: HalfPrecision | None,
    ) -> Packs:
        """Groups positions into launches.

        Sizes count only on request, as one replica's trace may know them and another's not.
        """
        packs: list[Pack] = []
        for dtype in _SUMMED:
            positions = [i for i, t in enumerate(tensors) if (t.dtype, rules[i]) == (dtype, SUM)]
            count = min(self._algorithm.num_packs or len(positions), len(positions))
            for part in np.array_split(positions, count) if count else ():
                sizes = {i: graphs.nbytes(tensors[i]) for i in part.tolist()}
                packs += [
                    Pack(SUM, tuple(group), compression if dtype == tf.float32 else None)
                    for group in buckets(sizes, bytes_per_pack or math.inf)
                ]
        return (*packs, *(Pack(rule, (i,)) for i, rule in enumerate(rules) if rule != SUM))

    def describe(
        self, replica: int, tensors: Sequence[tf.Tensor], packs: Packs, host: str
    ) -> str | tf.Tensor:
        """Text that is alike on two replicas only if their launches will pair up.

        It is a Python string if the trace knows all the sizes that must agree.
        """
        rules = {position: pack.rule for pack in packs for position in pack.positions}
        pieces: list[Any] = [""]
        for position, tensor in enumerate(tensors):
            axis = rules[position].axis if rules[position].kind == "CONCAT" else None
            sizes = None if tensor.shape.rank is None else tensor.shape.as_list()
            if sizes is not None and axis is not None:
                sizes[axis] = -1
            if sizes is not None and None not in sizes:
                pieces[-1] += f"({', '.join(map(str, sizes))}) "
                continue
            with tf.device(self._devices[replica]):
                shape = tf.shape(tensor)
            with tf.device(host):
                if axis is not None:
                    shape = tf.where(tf.range(tf.size(shape)) == axis % tf.size(shape), -1, shape)
                pieces[-1] += "("
                pieces += [tf.strings.reduce_join(tf.as_string(shape), separator=", "), ") "]
        pieces[-1] += f"over {self._algorithm.hint} in packs of {[len(p.positions) for p in packs]}"
        pieces[-1] += "".join({f" as {p.compression.dtype.name}" for p in packs if p.compression})
        with tf.device(host):
            return pieces[0] if len(pieces) == 1 else tf.strings.join(pieces)

    def launch(self, replica: int, tensors: Sequence[tf.Tensor], packs: Packs) -> list[tf.Tensor]:
        """Adds this replica's side of the collectives to the graph."""
        results = dict[int, tf.Tensor]()
        with tf.device(self._devices[replica]):
            for rule, positions, compression in packs:
                members = [tensors[position] for position in positions]
                if rule == SUM:
                    combined = self._sum(replica, members, compression)
                elif rule.kind == "CONCAT":
                    combined = [self._concat(replica, members[0], rule.axis)]
                else:
                    combined = [self._by_rows(replica, rule, members[0])]
                results.update(zip(positions, combined, strict=True))
        return [results[position] for position in range(len(tensors))]

    def _sum(
        self, replica: int, members: Sequence[tf.Tensor], compression: HalfPrecision | None
    ) -> list[tf.Tensor]:
        def all_reduce(flat: tf.Tensor) -> tf.Tensor:
            return self._function(replica, SUM, flat.dtype)(flat)

        flats = [tf.reshape(tensor, [-1]) for tensor in members]
        sizes = [tf.size(flat) for flat in flats]
        if not any(tensor.shape.num_elements() for tensor in members):
            # An empty tensor has no buffer to give NCCL, so one zero stands in for it.
            sizes.append(tf.maximum(1 - tf.add_n(sizes), 0))
            flats.append(tf.zeros([sizes[-1]], members[0].dtype))
        flat = tf.concat(flats, 0)
        total = all_reduce(flat) if compression is None else compression.on_device(all_reduce, flat)
        parts = tf.split(total, tf.stack(sizes), num=len(sizes))
        totals = [tf.reshape(part, tf.shape(t)) for part, t in zip(parts, members, strict=False)]
        for total, tensor in zip(totals, members, strict=True):
            total.set_shape(tensor.shape)
        return totals

    def _run(self, replica: int, rule: Rule, rows: tf.Tensor) -> tf.Tensor:
        flat = self._function(replica, rule, rows.dtype)(tf.reshape(rows, [-1]))
        return tf.reshape(flat, tf.concat([[-1], tf.shape(rows)[1:]], 0))

    def _by_rows(self, replica: int, rule: Rule, tensor: tf.Tensor) -> tf.Tensor:
        # Only NCCL has a reduce-scatter. TensorFlow ignores that hint on CPUs, and loses it on the
        # way to the chief, which then refuses another worker's reduce-scatter.
        is_local_nccl = self._algorithm.hint == "nccl" and len(self._devices) == len(self._members)
        if rule == SCATTER and not (is_local_nccl and "GPU" in self._members[0]):
            own = self._members.index(self._devices[replica])
            return self._run(replica, SUM, tensor)[own : own + 1]
        if self._ranks == sorted(self._ranks):
            return self._run(replica, rule, tensor)
        if rule == SCATTER:
            return self._run(replica, SCATTER, tf.gather(tensor, np.argsort(self._ranks)))
        return tf.gather(self._run(replica, STACK, tensor), np.array(self._ranks))

    def _concat(self, replica: int, tensor: tf.Tensor, axis: int) -> tf.Tensor:
        """Pads each replica's part to the longest, gathers those, and leaves the padding out.

        All sizes are int32, which a GPU keeps on the host, so only the lengths are copied.
        """
        shape = tf.shape(tensor)
        axis = axis if axis >= 0 else axis + tf.rank(tensor)
        before, length, after = shape[:axis], shape[axis], shape[axis + 1 :]
        lengths = tf.cast(self._run(replica, STACK, tf.cast(length[None], tf.int64)), tf.int32)
        lengths = tf.unstack(lengths, len(self._members))
        width = tf.reduce_prod(tf.concat([before, after], 0))
        flat = tf.reshape(tf.cast(tensor, _GATHERED_AS[tensor.dtype]), [-1])
        # NCCL needs at least one element.
        longest = tf.maximum(functools.reduce(tf.maximum, lengths) * width, 1)
        rows = self._run(replica, STACK, tf.pad(flat, [[0, longest - tf.size(flat)]])[None])
        parts = [
            tf.reshape(
                rows[rank, : lengths[rank] * width],
                tf.concat([before, lengths[rank][None], after], 0),
            )
            for rank in self._ranks
        ]
        return tf.cast(tf.concat(parts, axis), tensor.dtype)

    def _function(self, replica: int, rule: Rule, dtype: tf.DType) -> Any:
        if (replica, rule, dtype) not in self._functions:
            identity = repr((sorted(self._members), self._algorithm.hint))
            kind = _KINDS.index((rule, dtype))
            name, operation = _OPERATIONS[rule]

            def collective(flat: tf.Tensor) -> tf.Tensor:
                with tf.device(self._devices[replica]):
                    return operation(
                        input=flat,
                        group_size=len(self._members),
                        group_key=zlib.crc32(identity.encode()) >> 2,
                        # A key is tied to one operation, dtype and shape for good.
                        instance_key=tf.size(flat) % _SIZES * len(_KINDS) + kind,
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
