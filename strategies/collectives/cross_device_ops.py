"""The public cross-device ops, and the algorithm that each one selects."""

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import tensorflow as tf

from strategies.cluster.devices import Destinations, copy_to, devices_of
from strategies.collectives import request
from strategies.collectives.rules import SUM
from strategies.runtime.logs import logger
from tfdist_values import Mirrored

ReduceOp: TypeAlias = tf.distribute.ReduceOp | str
Options: TypeAlias = tf.distribute.experimental.CommunicationOptions | None


class _CrossDeviceOps(tf.distribute.CrossDeviceOps):
    """The methods that work with no strategy. They act within this process, on one device."""

    def reduce(
        self,
        reduce_op: ReduceOp,
        per_replica_value: Any,
        destinations: Destinations,
        options: Options = None,
    ) -> Mirrored:
        """Reduces the parts of a value on one device, and copies the result to `destinations`.

        This reaches no other worker, and uses no NCCL or ring. `strategy.extended.reduce_to` does.

        Args:
            reduce_op: SUM, MEAN, MIN, MAX or PRODUCT, as a name or a `tf.distribute.ReduceOp`.
            per_replica_value: A distributed value of tensors or `tf.IndexedSlices`. A plain
                tensor counts as a single part.
            destinations: A device name, or a tensor, variable or distributed value whose devices
                are meant.
            options: Unused, since nothing travels between workers.

        Examples:
            >>> parts = tfdist_values.PerReplica([tf.constant(1.0), tf.constant(3.0)])
            >>> float(ReductionToOneDevice().reduce("MEAN", parts, "CPU:0"))
            2.0
        """
        is_distributed = isinstance(per_replica_value, tf.distribute.DistributedValues)
        parts = per_replica_value.values if is_distributed else [per_replica_value]
        op, choice = request.reduce_op_name(reduce_op), self._on_one_device()
        add = choice.accumulation_fn or SUM.on_tensors
        requests = [request.reduction(op, [part], len(parts), "reduce") for part in parts]
        by_tensor = zip(requests[0].rules, *(each.tensors for each in requests), strict=True)
        with tf.device(choice.reduce_to_device or requests[0].tensors[0].device):
            combined = [(add if rule == SUM else rule.on_tensors)(row) for rule, *row in by_tensor]
            (result,) = requests[0].open(combined)
        return self.broadcast(result, destinations)

    def batch_reduce(
        self,
        reduce_op: ReduceOp,
        value_destination_pairs: Sequence[tuple[Any, Destinations]],
        options: Options = None,
    ) -> list[Mirrored]:
        """Does `reduce` for each pair of a value and its destinations.

        Examples:
            >>> parts = tfdist_values.PerReplica([tf.constant(1), tf.constant(3)])
            >>> [int(total) for total in NcclAllReduce().batch_reduce("SUM", [(parts, parts)])]
            [4]
        """
        return [self.reduce(reduce_op, *pair, options) for pair in value_destination_pairs]

    def broadcast(self, tensor: Any, destinations: Destinations) -> Mirrored:
        """Returns a copy of `tensor` on each of `destinations`, which are as for `reduce`.

        Examples:
            >>> ReductionToOneDevice().broadcast(tf.constant(2), "CPU:0").device[-5:]
            'CPU:0'
        """
        if destinations is None:
            raise ValueError("destinations must name a device, or be a value that is on some.")
        if not isinstance(tensor, tf.IndexedSlices | tf.RaggedTensor | tf.SparseTensor):
            tensor = tf.convert_to_tensor(tensor)
        return Mirrored([copy_to(device, tensor) for device in devices_of(destinations, [""])])

    def _on_one_device(self) -> "ReductionToOneDevice":
        return self if isinstance(self, ReductionToOneDevice) else ReductionToOneDevice()


@dataclasses.dataclass(frozen=True)
class ReductionToOneDevice(_CrossDeviceOps):
    """Copies the replicas' values to one device, adds them there and copies the sum back.

    Args:
        reduce_to_device: Where to add. By default, the first replica's device.
        accumulation_fn: Adds a list of tensors. By default, `tf.add_n`.

    Examples:
        >>> on_second = ReductionToOneDevice("CPU:1")
        >>> strategy = strategies.MirroredStrategy(["CPU:0", "CPU:1"], on_second)
        >>> float(strategy.reduce("SUM", strategy.run(lambda: tf.ones([]))))
        2.0
    """

    reduce_to_device: str | None = None
    accumulation_fn: Callable[[Sequence[tf.Tensor]], tf.Tensor] | None = None


@dataclasses.dataclass(frozen=True)
class _Packed(_CrossDeviceOps):
    num_packs: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.num_packs, numbers.Integral) or self.num_packs < 0:
            raise ValueError(f"num_packs must be an integer, 0 or more, not {self.num_packs!r}.")


class NcclAllReduce(_Packed):
    """Makes a strategy sum dense floating-point tensors over NCCL.

    NCCL needs a GPU of its own for every replica. Without that, the strategy warns and sums in
    another way.

    Args:
        num_packs: The least number of packs to join the tensors into, or 0 to send each alone.

    Examples:
        >>> NcclAllReduce(num_packs=2).num_packs
        2
    """


class HierarchicalCopyAllReduce(_Packed):
    """Makes a strategy sum dense floating-point tensors on TensorFlow's ring, with no NCCL.

    Args:
        num_packs: As for `NcclAllReduce`.

    Examples:
        >>> strategy = strategies.MirroredStrategy(["CPU:0", "CPU:1"], HierarchicalCopyAllReduce())
        >>> float(strategy.reduce("SUM", strategy.run(lambda: tf.ones([]))))
        2.0
    """


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """How dense floating-point sums are made. Everything else is combined in one place.

    Attributes:
        hint: The device collective to use, or None to add on one device and send from the host.
    """

    hint: Literal["nccl", "ring"] | None = None
    num_packs: int = 1
    one_device: ReductionToOneDevice = ReductionToOneDevice()


def choose_algorithm(
    cross_device_ops: tf.distribute.CrossDeviceOps | None,
    implementation: str,
    all_gpus: bool,
    shared_gpu: bool,
) -> Algorithm:
    """Returns how a strategy sums, given the user's choice and the devices of all workers.

    `shared_gpu` says that two replicas of the job are on one GPU, which NCCL refuses.
    """
    choice = _as_ours(cross_device_ops)
    if isinstance(choice, ReductionToOneDevice):
        return Algorithm(one_device=choice)
    if isinstance(choice, HierarchicalCopyAllReduce):
        return Algorithm("ring", choice.num_packs)
    num_packs = choice.num_packs if choice else 1
    if all_gpus and not shared_gpu and implementation != "RING":
        return Algorithm("nccl", num_packs)
    if all_gpus and implementation != "RING":
        logger.warning(
            "Two replicas share one GPU, which NCCL refuses, so TensorFlow's slower ring will sum "
            "instead. To use NCCL, give each replica a GPU of its own, as `tfdist run` does."
        )
    elif choice is not None or implementation == "NCCL":
        logger.warning("NCCL needs a GPU of its own for every replica, so it will not be used.")
    return Algorithm("ring" if all_gpus else None, num_packs)


def _as_ours(ops: tf.distribute.CrossDeviceOps | None) -> ReductionToOneDevice | _Packed | None:
    if ops is None or isinstance(ops, (ReductionToOneDevice, _Packed)):
        return ops
    if isinstance(ops, tf.distribute.ReductionToOneDevice):
        return ReductionToOneDevice(ops.reduce_to_device, ops.accumulation_fn)
    if isinstance(ops, tf.distribute.NcclAllReduce):
        return NcclAllReduce(ops._num_packs)
    if isinstance(ops, tf.distribute.HierarchicalCopyAllReduce):
        return HierarchicalCopyAllReduce(ops._num_packs)
    raise TypeError(
        "cross_device_ops must be a ReductionToOneDevice, NcclAllReduce or "
        f"HierarchicalCopyAllReduce, from strategies or tf.distribute, not {ops!r}."
    )
