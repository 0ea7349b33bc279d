"""Values and variables that have one component for each replica."""

from tfdist_values import _autograph
from tfdist_values._containers import Mirrored, MirroredSpec, PerReplica, PerReplicaSpec
from tfdist_values._mirrored_variable import MirroredVariable, MirroredVariableSpec
from tfdist_values._structure import regroup, select_replica
from tfdist_values._sync_on_read_variable import SyncOnReadVariable, SyncOnReadVariableSpec
from tfdist_values._variable import DistributedVariable, DistributedVariableSpec

__all__ = [
    "DistributedVariable",
    "DistributedVariableSpec",
    "Mirrored",
    "MirroredSpec",
    "MirroredVariable",
    "MirroredVariableSpec",
    "PerReplica",
    "PerReplicaSpec",
    "SyncOnReadVariable",
    "SyncOnReadVariableSpec",
    "regroup",
    "select_replica",
]

# `strategies` imports no TensorFlow until it is used, and then it imports this package.
_autograph.exclude("tfdist_values", "strategies")
