"""Which devices a worker uses, and which ones a value is on."""

import contextlib
import os
import socket
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from strategies.cluster import gpus
from strategies.runtime import cores
from strategies.runtime.unwrapping import unwrapped
from tfdist_values import _tf

Device: TypeAlias = str | tf.config.LogicalDevice
Destinations: TypeAlias = str | tf.Tensor | tf.Variable | tf.distribute.DistributedValues | None

# A higher index is taken for a mistake, as each device costs threads and memory.
_MOST_VIRTUAL_CPUS = 256
STAND_INS = "TFDIST_CPUS_AS_GPUS"


def make_virtual_cpus(devices: Iterable[Device] | None) -> None:
    """Divides the CPU into as many devices as `devices` needs, if that can still be done.

    It cannot once TensorFlow has started, and a division that the program has made is kept.
    """
    count = 0
    for device in devices if isinstance(devices, Iterable) else ():
        with contextlib.suppress(ValueError, AttributeError, TypeError):  # Reported later.
            spec = tf.DeviceSpec.from_string(getattr(device, "name", device))
            if spec.device_type.upper() == "CPU":
                count = max(count, (spec.device_index or 0) + 1)
    if not 1 < count <= _MOST_VIRTUAL_CPUS:
        return
    cpu = tf.config.list_physical_devices("CPU")[0]
    if tf.config.get_logical_device_configuration(cpu) is None:
        with contextlib.suppress(RuntimeError):
            parts = [tf.config.LogicalDeviceConfiguration()] * count
            tf.config.set_logical_device_configuration(cpu, parts)


def resolve_devices(devices: Iterable[Device] | None) -> tuple[str, ...]:
    """Returns full names. The default is every visible GPU, or else the first CPU."""
    listed = list(devices) if isinstance(devices, Iterable) and not isinstance(devices, str) else []
    make_virtual_cpus(listed)
    host = _tf.context.context().host_address_space()
    available = [
        name
        for device in tf.config.list_logical_devices()
        if (name := _in_full(device.name, host)).startswith(f"{host}/")
    ]
    if devices is None:
        return tuple(name for name in available if is_gpu(name)) or (f"{host}/device:CPU:0",)
    if not listed:
        raise ValueError(
            f"devices must be a non-empty list such as ['GPU:0', 'GPU:1'], not {devices!r}. "
            "Leave it out to use every GPU."
        )
    names: list[str] = []
    for device in listed:
        try:
            name = _in_full(getattr(device, "name", device), host)
        except (ValueError, AttributeError, TypeError):
            name = ""
        if name not in available:
            known = [name.partition("device:")[2] for name in available]
            raise ValueError(
                f"devices names {device!r}, which is unknown: this process has {known}. For more "
                "CPUs, make the strategy before TensorFlow's first operation, or call "
                "tf.config.set_logical_device_configuration before that."
            )
        if name in names:
            raise ValueError(f"devices has a repeated device, {device!r}. Name each one once.")
        names.append(name)
    return tuple(names)


def is_gpu(device: Device) -> bool:
    """Whether a device is a GPU, or stands in for one.

    With TFDIST_CPUS_AS_GPUS=1, every CPU but the first does, so that the code for GPUs can run
    where there are none.
    """
    name = str(getattr(device, "name", device)).upper()
    stands_in = os.environ.get(STAND_INS) == "1" and not name.endswith(("CPU", "CPU:0"))
    return "GPU" in name or stands_in


def visible_gpus() -> list[str]:
    """Identifies each GPU that TensorFlow may use, across hosts. This does not start it."""
    physical = tf.config.get_visible_devices("GPU")
    if not physical:
        return _stand_ins()
    visible, reachable = os.environ.get("CUDA_VISIBLE_DEVICES"), gpus.uuids()
    indices = [gpu.name.rpartition(":")[2] for gpu in physical]
    names = [visible.split(",")[int(index)].strip() if visible else index for index in indices]
    return [gpus.identity(name, reachable, socket.gethostname()) for name in names]


def keep_gpus(kept: slice) -> list[str] | None:
    """Hides the other `visible_gpus`. If it is too late, returns the kept ones' devices."""
    physical = tf.config.get_visible_devices("GPU")
    if not physical:
        return _stand_ins()[kept]
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices(physical[kept], "GPU")
        return None
    positions = range(len(physical))[kept]
    return [f"GPU:{i}" for i, position in enumerate(_gpu_positions()) if position in positions]


def gpu_identities(devices: Sequence[str]) -> list[str | None]:
    """Identifies the GPU behind each GPU, across hosts. Virtual GPUs have their GPU's."""
    if not any("GPU" in device for device in devices):
        return [f"{socket.gethostname()}/{os.getpid()}{d}" if is_gpu(d) else None for d in devices]
    visible = visible_gpus()
    by_logical_index = [visible[position] for position in _gpu_positions()]
    return [by_logical_index[int(d.rpartition(":")[2])] if is_gpu(d) else None for d in devices]


def _gpu_positions() -> list[int]:
    """Returns the position of each logical GPU's GPU among the visible ones."""
    physical = enumerate(tf.config.get_visible_devices("GPU"))
    return [i for i, gpu in physical for _ in range(_count_parts(gpu))]


def _stand_ins() -> list[str]:
    count = _count_parts(tf.config.list_physical_devices("CPU")[0])
    return [name for index in range(count) if is_gpu(name := f"CPU:{index}")]


def _count_parts(device: tf.config.PhysicalDevice) -> int:
    return len(tf.config.get_logical_device_configuration(device) or [None])


def devices_of(destinations: Destinations, default: Sequence[str]) -> Sequence[str]:
    """Returns the devices that `destinations` names or is on, with `default` for unknown ones."""
    destinations = unwrapped(destinations)
    if destinations is None:
        return default
    if isinstance(destinations, str):
        return (destinations,)
    if isinstance(destinations, tf.distribute.DistributedValues):
        # A symbolic tensor often has no device yet.
        found = [getattr(part, "device", None) for part in destinations.values]
        return [device or default[i % len(default)] for i, device in enumerate(found)]
    if hasattr(destinations, "device"):
        return (destinations.device or default[0],)
    raise ValueError(
        "destinations must be a device name, a tensor, a variable or a distributed value, "
        f"not {destinations!r}."
    )


def copy_to(device: str, value: Any) -> Any:
    """Returns a nest of tensors, or a variable's value, on `device`."""
    with tf.device(device):
        return tf.nest.map_structure(
            lambda part: None if part is None else tf.identity(part),
            tf.convert_to_tensor(value) if isinstance(value, tf.Variable) else value,
            expand_composites=True,
        )


def _in_full(name: str, host: str) -> str:
    spec = tf.DeviceSpec.from_string(name)
    if spec.device_type is None:
        return ""
    spec = spec.replace(device_type=spec.device_type.upper(), device_index=spec.device_index or 0)
    return str(tf.DeviceSpec.from_string(host).make_merged_spec(spec).to_string())


def has_one_thread(device: str) -> bool:
    """Returns whether a device runs one operation at a time, and so computes in no exchange."""
    asked = tf.config.threading.get_inter_op_parallelism_threads()
    return not is_gpu(device) and _threads(asked, "TF_NUM_INTEROP_THREADS") == 1


def has_one_core(device: str) -> bool:
    """Returns whether a device has been given no more than one core's time to compute in."""
    asked = tf.config.threading.get_intra_op_parallelism_threads()
    is_one = not is_gpu(device) and _threads(asked, "TF_NUM_INTRAOP_THREADS") == 1
    return is_one or has_one_thread(device)


def _threads(asked: int, variable: str) -> int:
    value = os.environ.get(variable, "")
    return asked or (value.isdigit() and int(value)) or len(cores.usable())
