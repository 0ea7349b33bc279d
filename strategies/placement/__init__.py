"""Placements: how a tensor or a variable is spread over the replicas, and how to change that.

Read `placements.py` first. `redistribute.py` converts between placements, and `partition.py` says
which rows each replica holds of a sharded tensor.
"""

from strategies.placement.partition import Partition
from strategies.placement.placements import Partial, Placement, Replicate, Shard
from strategies.placement.redistribute import redistribute

__all__ = ["Partial", "Partition", "Placement", "Replicate", "Shard", "redistribute"]
