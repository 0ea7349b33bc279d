"""Finds the workers behind a `comm` argument, and connects to them once."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from strategies.cluster.discovery import discover
from strategies.collectives.host import Workers
from strategies.health.timeout import resolve_timeout
from strategies.runtime import logs, patches
from strategies.transport import join
from strategies.transport.process_group import ProcessGroup


def ranks_of(comm: Any, caller: str) -> Workers:
    """Returns the ranks of an mpi4py communicator, or of the whole job for None."""
    if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
        raise RuntimeError(
            f"{caller} acts once for each process, so it cannot be called inside strategy.run. "
            "Use strategies.moments or the replica context's all_reduce there."
        )
    patches.install()
    seconds = resolve_timeout()
    with tf.init_scope():
        process_group = _job_group(seconds) if comm is None else _communicator_group(comm, seconds)
    return _workers(process_group, seconds)


def raise_problems(caller: str, problems: Sequence[str | None]) -> None:
    """Given what each rank found wrong with its own input, raises the same error on all."""
    first = next(filter(None, problems), None)
    if first is not None:
        ranks = [rank for rank, problem in enumerate(problems) if problem == first]
        raise ValueError(f"{caller} on {logs.name_all('rank', ranks)}: {first}")


@functools.cache
def _workers(process_group: ProcessGroup | None, seconds: float) -> Workers:
    """Kept, because they remember how each exchange is packed."""
    return Workers(process_group, seconds)


@functools.cache
def _job_group(seconds: float) -> ProcessGroup | None:
    return join.join(discover(), seconds)


def _communicator_group(comm: Any, seconds: float) -> ProcessGroup | None:
    if not hasattr(comm, "Is_inter") or not comm or comm.Is_inter():
        raise ValueError(
            "comm must be None or an mpi4py intracommunicator that this rank belongs to, not "
            f"{comm!r}. A rank that Split left out gets COMM_NULL, and must skip the call."
        )
    from mpi4py import MPI

    if comm.size == 1:
        return None
    if comm == MPI.COMM_WORLD:
        return join.join(discover(transport="mpi"), seconds)
    # Several Python objects can stand for one communicator, so MPI itself keeps the link.
    if comm.Get_attr(_group_key()) is None:
        process_group = join.join_communicator(discover(transport="mpi"), seconds, comm)
        comm.Set_attr(_group_key(), process_group)
    return comm.Get_attr(_group_key())


@functools.cache
def _group_key() -> int:
    from mpi4py import MPI

    return MPI.Comm.Create_keyval()
