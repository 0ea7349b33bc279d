"""Times two workers that talk over TCP between network namespaces, as two hosts would.

It needs root and iproute2. `compare.py` calls it.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence

import systems

ADDRESSES = ("10.213.0.1", "10.213.0.2")
# Hydra's ranks reach it through an inherited socket, so each can enter a namespace of its own.
OVER_TCP = {"MPIR_CVAR_NOLOCAL": "1", "FI_PROVIDER": "tcp", "MPIR_CVAR_CH4_NETMOD": "ofi"}


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


@contextlib.contextmanager
def namespaces(rate: str | None) -> Iterator[list[str]]:
    """Yields two namespaces on a network of that rate, such as "1gbit", or of any."""
    names = [f"tfdist-bench-{os.getpid()}-{side}" for side in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                ip("-n", name, "link", "set", device, "up")
            if rate is not None:
                shape = ["tbf", "rate", rate, "burst", "128k", "latency", "100ms"]
                ip("netns", "exec", name, "tc", "qdisc", "add", "dev", "eth0", "root", *shape)
        yield names


def run(names: Sequence[str], jobs: Sequence[str], *options: str) -> dict:
    worker = [sys.executable, systems.WORKER, "ours", *jobs, *options]
    first, second = (["-n", "1", "ip", "netns", "exec", name, *worker] for name in names)
    settings = {**OVER_TCP, "FI_TCP_IFACE": "eth0", "TF_NUM_INTEROP_THREADS": "2"}
    return systems.collect([([systems.MPIEXEC, *first, ":", *second], settings)])


def run_with_tf_config(
    names: Sequence[str], system: str, jobs: Sequence[str], **variables: str
) -> dict:
    worker = [sys.executable, systems.WORKER, system, *jobs]
    settings = systems.cluster([f"{address}:2222" for address in ADDRESSES])
    variables["no_grpc_proxy"] = ",".join(ADDRESSES)  # For tf.distribute.
    return systems.collect(
        [
            (["ip", "netns", "exec", name, *worker], own | variables)
            for name, own in zip(names, settings, strict=True)
        ]
    )
