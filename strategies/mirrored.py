"""Training on several devices of one machine."""

from collections.abc import Iterable

import tensorflow as tf

from strategies.base import SynchronousStrategy
from strategies.cluster.devices import Device
from strategies.collectives.host import Workers
from strategies.health.timeout import resolve_timeout


class MirroredStrategy(SynchronousStrategy):
    """Keeps a copy of every variable on each device, and gives the result of one device.

    That holds for Keras's `fit`, `evaluate` and `predict`, and for `function`. A function that is
    given to `run` sees one replica's rows.

    Args:
        devices: Names such as `["GPU:0", "GPU:1"]`. By default every GPU, or else one CPU.
            Naming `CPU:1` or higher makes virtual CPUs, if TensorFlow has run nothing yet.
        cross_device_ops: How to sum. By default NCCL between GPUs, and else on one device.
        sync_batch_norm: Whether batch normalisation uses the whole batch's statistics. False saves
            two exchanges a step for each such layer, and gives up the one-device result.
        shard_optimizer: Whether each replica keeps and updates only its part of an optimizer's
            state. The result and the saved files are the same.
        shard_weights: Whether each replica keeps only its part of every large variable, of its
            gradient and of its optimizer state.
        bytes_per_pack: The size of the buckets in which gradients are summed while the backward
            pass goes on. By default 8 MiB.

    Raises:
        ValueError: If `devices` is empty, repeats a device or names an unknown one.

    Examples:
        >>> strategy = MirroredStrategy(["CPU:0", "CPU:1"])
        >>> with strategy.scope():
        ...     weight = tf.Variable(1.0)
        >>> [device[-5:] for device in weight.devices]
        ['CPU:0', 'CPU:1']
    """

    def __init__(
        self,
        devices: Iterable[Device] | None = None,
        cross_device_ops: tf.distribute.CrossDeviceOps | None = None,
        *,
        sync_batch_norm: bool = True,
        shard_optimizer: bool = False,
        shard_weights: bool = False,
        bytes_per_pack: int = 0,
    ) -> None:
        workers = Workers(None, resolve_timeout())
        super().__init__(
            workers,
            devices,
            cross_device_ops,
            tf.distribute.experimental.CommunicationOptions(bytes_per_pack),
            sync_batch_norm=sync_batch_norm,
            shard_optimizer=shard_optimizer,
            shard_weights=shard_weights,
        )
