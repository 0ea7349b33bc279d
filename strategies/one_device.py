"""Running a distributed program on a single device."""

import tensorflow as tf

from strategies.cluster.devices import Device
from strategies.mirrored import MirroredStrategy


class OneDeviceStrategy(MirroredStrategy):
    """Puts every variable and every step on one device, to try a program before distributing it.

    It is a `MirroredStrategy` of one replica, so its variables are distributed ones with a single
    component, and follow the same rules as they will on several devices.

    Args:
        device: A name such as `"GPU:0"`.

    Raises:
        ValueError: If `device` is not the name of one device.

    Examples:
        >>> strategy = OneDeviceStrategy("CPU:0")
        >>> strategy.num_replicas_in_sync, strategy.run(lambda: tf.ones([])).device[-5:]
        (1, 'CPU:0')
    """

    def __init__(self, device: Device) -> None:
        if not isinstance(device, str | tf.config.LogicalDevice):
            raise ValueError(
                f"device must be one name such as 'GPU:0', not {device!r}. For several devices, "
                "use MirroredStrategy."
            )
        super().__init__([device])
