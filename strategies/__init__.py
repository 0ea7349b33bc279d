"""Distribution strategies that give the one-device result."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from strategies import mpi
    from strategies.cli.launch import launch
    from strategies.collectives.cross_device_ops import (
        HierarchicalCopyAllReduce,
        NcclAllReduce,
        ReductionToOneDevice,
    )
    from strategies.mirrored import MirroredStrategy
    from strategies.multi_worker import MultiWorkerMirroredStrategy
    from strategies.one_device import OneDeviceStrategy
    from strategies.partitioning.wrappers import per_replica, whole_batch
    from strategies.replicas.moments import moments
    from strategies.tpu import TPUStrategy

__all__ = [
    "HierarchicalCopyAllReduce",
    "MirroredStrategy",
    "MultiWorkerMirroredStrategy",
    "NcclAllReduce",
    "OneDeviceStrategy",
    "ReductionToOneDevice",
    "TPUStrategy",
    "launch",
    "moments",
    "mpi",
    "per_replica",
    "whole_batch",
]

# Loaded on first use, so that the `tfdist` command starts without TensorFlow.
_MODULES = {
    "HierarchicalCopyAllReduce": "collectives.cross_device_ops",
    "MirroredStrategy": "mirrored",
    "MultiWorkerMirroredStrategy": "multi_worker",
    "NcclAllReduce": "collectives.cross_device_ops",
    "OneDeviceStrategy": "one_device",
    "ReductionToOneDevice": "collectives.cross_device_ops",
    "TPUStrategy": "tpu",
    "launch": "cli.launch",
    "moments": "replicas.moments",
    "per_replica": "partitioning.wrappers",
    "whole_batch": "partitioning.wrappers",
}


def __getattr__(name: str) -> Any:
    if name == "mpi":
        return importlib.import_module("strategies.mpi")
    if name not in _MODULES:
        raise AttributeError(f"module 'strategies' has no attribute {name!r}")
    return getattr(importlib.import_module(f"strategies.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
