"""Training on several devices of one machine."""

from collections.abc import Sequence
from typing import Any

from strategies.base import SynchronousStrategy
from strategies.collectives.host import Workers
from strategies.health.timeout import resolve_timeout


class MirroredStrategy(SynchronousStrategy):
    """Keeps a copy of every variable on each device, and gives the result of one device.

    Args:
        devices: Names such as `["GPU:0", "GPU:1"]`. By default every GPU, or else one CPU.
        cross_device_ops: How to sum. By default NCCL between GPUs, and else on one device.
        sync_batch_norm: Whether every batch normalisation uses the whole batch's statistics.
        shard_optimizer: Whether each replica keeps and updates only its part of an optimizer's
            state. The result and the saved files are the same.
    """

    def __init__(
        self,
        devices: Sequence[Any] | None = None,
        cross_device_ops: Any = None,
        *,
        sync_batch_norm: bool = False,
        shard_optimizer: bool = False,
    ) -> None:
        workers = Workers(None, resolve_timeout())
        super().__init__(
            workers,
            devices,
            cross_device_ops,
            sync_batch_norm=sync_batch_norm,
            shard_optimizer=shard_optimizer,
        )
