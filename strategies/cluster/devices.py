"""Which devices a worker uses."""

import os
import socket
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from strategies.cluster import gpus
from tfdist_values import _tf


def resolve_devices(devices: Sequence[Any] | None) -> tuple[str, ...]:
    """Returns full names. The default is every visible GPU, or else the first CPU."""
    host = _tf.context.context().host_address_space()
    available = [
        name
        for device in tf.config.list_logical_devices()
        if (name := _in_full(device.name, host)).startswith(f"{host}/")
    ]
    if devices is None:
        return tuple(name for name in available if is_gpu(name)) or (f"{host}/device:CPU:0",)
    listed = list(devices) if isinstance(devices, Iterable) and not isinstance(devices, str) else []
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
                "CPUs, call tf.config.set_logical_device_configuration first."
            )
        if name in names:
            raise ValueError(f"devices has a repeated device, {device!r}. Name each one once.")
        names.append(name)
    return tuple(names)


def is_gpu(device: Any) -> bool:
    return "GPU" in str(getattr(device, "name", device)).upper()


def cards(devices: Sequence[str]) -> list[str | None]:
    """Identifies the card behind each GPU, across hosts. Virtual GPUs share their card's."""
    if not any(map(is_gpu, devices)):
        return [None] * len(devices)
    visible, reachable = os.environ.get("CUDA_VISIBLE_DEVICES"), gpus.uuids()
    by_logical_index = []
    for gpu in tf.config.get_visible_devices("GPU"):
        index = gpu.name.rpartition(":")[2]
        name = visible.split(",")[int(index)].strip() if visible else index
        parts = len(tf.config.get_logical_device_configuration(gpu) or [None])
        by_logical_index += [gpus.identity(name, reachable, socket.gethostname())] * parts
    return [by_logical_index[int(d.rpartition(":")[2])] if is_gpu(d) else None for d in devices]


def _in_full(name: str, host: str) -> str:
    spec = tf.DeviceSpec.from_string(name)
    if spec.device_type is None:
        return ""
    spec = spec.replace(device_type=spec.device_type.upper(), device_index=spec.device_index or 0)
    return str(tf.DeviceSpec.from_string(host).make_merged_spec(spec).to_string())
