"""Recognises launchers that give a process its rank, but do not describe the whole job."""

import importlib.util
from collections.abc import Mapping

from strategies.cluster.environment import read_count
from strategies.cluster.membership import Membership

# A rank's variable, and the start of the name of one that lets MPI reach the launcher.
_RANKS = (("PMI_ID", "PMI_PORT"), ("PALS_RANKID", "PALS_APID"), ("PMIX_RANK", "PMIX_SERVER_URI"))
_SIZES = (
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "SLURM_STEP_NUM_TASKS",
    "MV2_COMM_WORLD_SIZE",
    "PET_NNODES",
    "WORLD_SIZE",
)
_MPI_SIZES = _SIZES[:3]


def from_rank(environ: Mapping[str, str]) -> Membership | None:
    """Returns a membership whose size MPI must supply, if it can be asked."""
    if any(map(environ.get, _MPI_SIZES)) or importlib.util.find_spec("mpi4py") is None:
        return None
    for rank, contact in _RANKS:
        if environ.get(rank) and any(name.startswith(contact) for name in environ):
            index = read_count(environ, rank)
            on_host = max(read_count(environ, n, 1) for n in ("MPI_LOCALNRANKS", "PALS_LOCAL_SIZE"))
            return Membership(
                index=index,
                size=max(index + 1, on_host),
                transport="mpi",
                source=rank,
                size_is_known=False,
                sign_of_peers=f"{rank}={index}",
            )
    return None


def sign_of_peers(environ: Mapping[str, str]) -> str:
    """Returns a variable, as NAME=value, which suggests that this is one of several processes."""
    names = [name for name in _SIZES if environ.get(name, "").strip() not in ("", "0", "1", "1:1")]
    if not any(map(environ.get, _MPI_SIZES)):
        names += [rank for rank, _ in _RANKS if environ.get(rank)]
    return f"{names[0]}={environ[names[0]]}" if names else ""
