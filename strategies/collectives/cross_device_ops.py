"""The public cross-device ops, and the algorithm that each one selects."""

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Literal

import tensorflow as tf

from strategies.runtime.logs import logger


@dataclasses.dataclass(frozen=True)
class ReductionToOneDevice:
    """Copies the replicas' values to one device, adds them there and copies the sum back.

    Attributes:
        reduce_to_device: Where to add. By default, the first replica's device.
        accumulation_fn: Adds a list of tensors. By default, `tf.add_n`.
    """

    reduce_to_device: str | None = None
    accumulation_fn: Callable[[Sequence[tf.Tensor]], tf.Tensor] | None = None


@dataclasses.dataclass(frozen=True)
class _Packed:
    num_packs: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.num_packs, numbers.Integral) or self.num_packs < 0:
            raise ValueError(f"num_packs must be an integer, 0 or more, not {self.num_packs!r}.")


class NcclAllReduce(_Packed):
    """Sums over NCCL, in at least `num_packs` packs, or tensor by tensor if that is 0."""


class HierarchicalCopyAllReduce(_Packed):
    """Sums on TensorFlow's ring, with no NCCL. `num_packs` is as for `NcclAllReduce`."""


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
    cross_device_ops: Any, implementation: str, all_gpus: bool, shared_card: bool
) -> Algorithm:
    """`shared_card` says that two replicas of the job are on one GPU, which NCCL refuses."""
    choice = _as_ours(cross_device_ops)
    if isinstance(choice, ReductionToOneDevice):
        return Algorithm(one_device=choice)
    if isinstance(choice, HierarchicalCopyAllReduce):
        return Algorithm("ring", choice.num_packs)
    num_packs = choice.num_packs if choice else 1
    if all_gpus and not shared_card and implementation != "RING":
        return Algorithm("nccl", num_packs)
    if all_gpus and implementation != "RING":
        logger.warning(
            "Two replicas share one GPU, which NCCL refuses, so TensorFlow's slower ring will sum "
            "instead. To use NCCL, give each replica a card of its own, as `tfdist run` does."
        )
    elif choice is not None or implementation == "NCCL":
        logger.warning("NCCL needs a GPU of its own for every replica, so it will not be used.")
    return Algorithm("ring" if all_gpus else None, num_packs)


def _as_ours(ops: Any) -> ReductionToOneDevice | _Packed | None:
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
