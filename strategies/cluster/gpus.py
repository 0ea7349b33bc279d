"""Asks NVIDIA's driver which GPUs this process can reach, without starting CUDA."""

import contextlib

import pynvml


def uuids() -> list[str]:
    """Returns each GPU's UUID, in the driver's order. Returns nothing where there is no driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    found = []
    try:
        for index in range(pynvml.nvmlDeviceGetCount()):
            # The driver counts the GPUs that a cgroup hides, but gives no access to them.
            with contextlib.suppress(pynvml.NVMLError):
                found.append(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)))
    finally:
        pynvml.nvmlShutdown()
    return found


def identity(name: str, reachable: list[str], host: str) -> str:
    """Returns the same for all workers on one GPU, given its name in CUDA_VISIBLE_DEVICES.

    Slurm and containers hide other tasks' GPUs, so that each task calls its own GPU 0.
    """
    if name.isdecimal():
        return reachable[int(name)] if int(name) < len(reachable) else f"{host}/{name}"
    return next((uuid for uuid in reachable if uuid.startswith(name)), name)
