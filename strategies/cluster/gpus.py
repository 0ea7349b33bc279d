"""Asks the driver's tool which GPUs this process can reach, without starting CUDA."""

import subprocess


def uuids() -> list[str]:
    """Returns nothing where there is no answer."""
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return []
    return [name for name in listing.stdout.split() if name.startswith("GPU-")]


def identity(name: str, reachable: list[str], host: str) -> str:
    """Returns the same for all workers on one card, given its name in CUDA_VISIBLE_DEVICES.

    Slurm and containers hide other tasks' cards, so that each task calls its own card 0.
    """
    if name.isdecimal():
        return reachable[int(name)] if int(name) < len(reachable) else f"{host}/{name}"
    return next((uuid for uuid in reachable if uuid.startswith(name)), name)
