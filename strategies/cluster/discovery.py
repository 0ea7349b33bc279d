"""Finds out, from how this process was started, who the other workers are."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any

from strategies.cluster import kubeflow, other_launchers, slurm, tf_config
from strategies.cluster.environment import read_count
from strategies.cluster.membership import Membership
from strategies.cluster.mpi_library import require_mpi4py
from strategies.runtime.logs import logger

# A copy of the TF_CONFIG that `tfdist run` writes for MPI's ranks. Any other one is the user's.
MPI_TF_CONFIG = "TFDIST_MPI_TF_CONFIG"
TRANSPORT = "TFDIST_TRANSPORT"
TOKEN = "TFDIST_TOKEN"


def discover(
    cluster_resolver: Any = None,
    transport: str | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Membership:
    """Returns this process's membership, without touching the network, MPI or TensorFlow.

    Args:
        cluster_resolver: Asked first. After it come TF_CONFIG, mpiexec, Slurm and the rest.
        transport: "mpi" or "collective" to force one. With None, TFDIST_TRANSPORT may. If neither
            does, a group of one is "local".
        environ: The variables to read.

    Raises:
        ValueError: The transport is unknown, or the cluster's description is faulty.
        ImportError: MPI is forced or chosen, and mpi4py is not installed.
    """
    if transport not in (None, "mpi", "collective"):
        raise ValueError(f'transport must be "mpi", "collective" or None, got {transport!r}.')
    if (chosen := environ.get(TRANSPORT, "").strip()) not in ("", "mpi", "collective"):
        raise ValueError(f"{TRANSPORT} must be mpi or collective, but is {chosen[:80]!r}.")
    transport = transport or chosen or None
    found = _find(cluster_resolver, transport, environ)
    if found.transport == "either":
        settled: Any = transport or ("collective" if _has_fixed_ports(environ) else "either")
        token = environ.get(TOKEN, "").strip()  # One that was read from a file ends with a newline.
        return dataclasses.replace(found, transport=settled, token=token)
    return found


def _has_fixed_ports(environ: Mapping[str, str]) -> bool:
    """Whether the user has said that only the cluster's ports are safe, with the old variable."""
    if environ.get("TFDIST_DIRECT", "").strip() in ("", "1"):
        return False
    _warn_of_old_variable()
    return True


@functools.cache
def _warn_of_old_variable() -> None:
    logger.warning(
        "Data stays on the cluster's ports. Replace TFDIST_DIRECT=0 by %s=collective.", TRANSPORT
    )


def _find(cluster_resolver: Any, transport: str | None, environ: Mapping[str, str]) -> Membership:
    resolved = None if cluster_resolver is None else tf_config.from_resolver(cluster_resolver)
    described = resolved or tf_config.from_tf_config(environ.get("TF_CONFIG", ""))
    described = _described_rank(described, environ) or described
    if transport == "mpi":
        return _forced_mpi(described, environ)
    found = described or _from_launcher(environ)
    if found.size == 1 and found.size_is_known and found.task_type != "evaluator":
        # Each rank would be the chief of its own job. `tfdist run -n 1` does mean one worker.
        if described and not resolved and "TFDIST_REPORT_DIR" not in environ:
            ranked = from_mpiexec(environ) or other_launchers.from_rank(environ)
            if ranked and (ranked.size > 1 or not ranked.size_is_known):
                found = ranked
        found = dataclasses.replace(found, sign_of_peers=other_launchers.sign_of_peers(environ))
    if found.size == 1 and found.size_is_known and (transport is None or found.transport == "mpi"):
        return dataclasses.replace(found, transport="local", addresses=())
    if found.transport == "mpi":
        require_mpi4py()  # Even TensorFlow's collectives need it here, to find the peers.
        if transport == "collective":
            return dataclasses.replace(found, transport="collective")
    return found


def _described_rank(described: Membership | None, environ: Mapping[str, str]) -> Membership | None:
    """Returns an MPI rank's membership, if `described` is only what `tfdist run` says of it."""
    launchers = tf_config.from_tf_config(environ.get(MPI_TF_CONFIG, ""))
    if described is None or launchers is None or described.jobs != launchers.jobs:
        return None
    ranked = from_mpiexec(environ)
    return ranked and dataclasses.replace(ranked, jobs=described.jobs)


def _from_launcher(environ: Mapping[str, str]) -> Membership:
    return (
        from_mpiexec(environ)
        or slurm.from_slurm(environ)
        or other_launchers.from_rank(environ)
        or kubeflow.from_trainer(environ)
        or Membership()
    )


def from_mpiexec(environ: Mapping[str, str]) -> Membership | None:
    """Returns the membership that MPICH's or Open MPI's mpiexec gave this process, if any."""
    if "OMPI_COMM_WORLD_SIZE" in environ:
        rank, size = "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"
    # srun sets PMI_SIZE too on some sites, even where mpi4py's MPI cannot talk to Slurm.
    elif "PMI_SIZE" in environ and ("MPI_LOCALNRANKS" in environ or not slurm.in_job_step(environ)):
        rank, size = "PMI_RANK", "PMI_SIZE"
    else:
        return None
    index, count = read_count(environ, rank), read_count(environ, size)
    return Membership(index, count, "mpi", source="mpiexec", task_type="worker", task_id=index)


def _forced_mpi(described: Membership | None, environ: Mapping[str, str]) -> Membership:
    require_mpi4py()
    if described and described.transport == "mpi":
        return described
    if ranked := from_mpiexec(environ) or other_launchers.from_rank(environ):
        return ranked
    if "PMI_SIZE" not in environ and "PMIX_RANK" not in environ:
        found = described or _from_launcher(environ)
        if found.size > 1:
            return found  # These workers start MPICH by themselves.
    return Membership(transport="mpi", sign_of_peers=other_launchers.sign_of_peers(environ))
