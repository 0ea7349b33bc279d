"""Helpers for programs that run one process for each rank and use no strategy.

Read `ranks.py` first, and then `adam.py`.
"""

from strategies.mpi.adam import MpiAdamOptimizer
from strategies.mpi.flat import assign_params_from_flat, flat_concat
from strategies.mpi.moments import mpi_mean, mpi_moments
from strategies.mpi.sync import sync_all_params, sync_params

__all__ = [
    "MpiAdamOptimizer",
    "assign_params_from_flat",
    "flat_concat",
    "mpi_mean",
    "mpi_moments",
    "sync_all_params",
    "sync_params",
]
