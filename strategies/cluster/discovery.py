"""Finds out, from how this process was started, who the other workers are."""

import dataclasses
import importlib.util
import os
from collections.abc import Mapping
from typing import Any

from strategies.cluster import kubeflow, other_launchers, slurm, tf_config
from strategies.cluster.environment import read_count
from strategies.cluster.membership import Membership

# A copy of the TF_CONFIG that `tfdist run` writes for MPI's ranks. Any other one selects gRPC.
MPI_TF_CONFIG = "TFDIST_MPI_TF_CONFIG"
MPI_INSTALL_HINT = (
    "Run `pip install mpi4py mpich` (the mpich extra) to get an MPI with it, or "
    "`pip install mpi4py` (the mpi extra) to use an MPI that is already installed."
)


def discover(
    cluster_resolver: Any = None,
    transport: str | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Membership:
    """Returns this process's membership, without touching the network, MPI or TensorFlow.

    Args:
        cluster_resolver: Asked first. After it come TF_CONFIG, mpiexec, Slurm and the rest.
        transport: "mpi" or "collective" to force one. With None, a group of one is "local".
        environ: The variables to read.

    Raises:
        ValueError: The transport is unknown, or the cluster's description is faulty.
        ImportError: MPI is forced or chosen, and mpi4py is not installed.
    """
    if transport not in (None, "mpi", "collective"):
        raise ValueError(f'transport must be "mpi", "collective" or None, got {transport!r}.')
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


def require_mpi4py() -> None:
    """Raises ImportError if mpi4py is not installed. Does not start MPI."""
    if importlib.util.find_spec("mpi4py") is None:
        raise ImportError(
            f"Running over MPI needs mpi4py, which is not installed. {MPI_INSTALL_HINT}",
            name="mpi4py",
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
    has_other_mpi_launcher = "PMI_SIZE" in environ or "PMIX_RANK" in environ
    if described and described.size > 1 and not has_other_mpi_launcher:
        raise ValueError(
            f'transport="mpi" was asked for, but mpiexec did not start this process, so each of '
            f"the {described.size} workers in {described.source} would train alone. Start the job "
            "with mpiexec or `tfdist run --transport mpi`, or leave the transport out."
        )
    return Membership(transport="mpi", sign_of_peers=other_launchers.sign_of_peers(environ))
