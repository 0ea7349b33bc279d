"""Finds a component by a device name that may be partial, such as "CPU:1"."""

import functools
from collections.abc import Iterable

import tensorflow as tf

from tfdist_values import _tf


@functools.lru_cache(maxsize=4096)
def _same_device(left: str, right: str) -> bool:
    a, b = tf.DeviceSpec.from_string(left), tf.DeviceSpec.from_string(right)
    if a.device_type is None or a.device_type != b.device_type:
        return False
    hosts = ((a.job, b.job), (a.replica, b.replica), (a.task, b.task))
    same_host = all(x is None or y is None or x == y for x, y in hosts)
    return same_host and (a.device_index or 0) == (b.device_index or 0)


def index_of_device(devices: Iterable[str | None], wanted: str) -> int | None:
    """The position of the first of `devices` that `wanted` names, or None."""
    for index, device in enumerate(devices):
        if device and _same_device(device, wanted):
            return index
    return None


def index_of_current_device(devices: Iterable[str | None]) -> int:
    """The position of the enclosing `tf.device` among `devices`, else 0."""
    current = _tf.device_util.current()
    return (index_of_device(devices, current) or 0) if current else 0


def without_host(device: str) -> str:
    """A name for the same device that is valid in another process."""
    return tf.DeviceSpec.from_string(device).replace(job=None, replica=None, task=None).to_string()
