"""Reads a cluster from the variables that Kubeflow Trainer v2 gives each pod of a TrainJob."""

import re
from collections.abc import Mapping

from strategies.cluster.addresses import check_addresses, check_worker_count, is_loopback
from strategies.cluster.environment import read_count
from strategies.cluster.membership import Membership

_NEEDED = ("PET_NNODES", "PET_NODE_RANK", "PET_MASTER_ADDR", "PET_MASTER_PORT")
# A JobSet's pods are called JOBSET-JOB-0-INDEX.SUBDOMAIN, and the master has index 0.
_FIRST_POD = re.compile(r"([\w-]+-0-)0(\.[\w.-]+)")


def from_trainer(environ: Mapping[str, str]) -> Membership | None:
    """Returns this pod's membership, or None if the variables do not say where its peers are."""
    # torchrun starts several processes in a pod, which would all take the pod's place.
    if not all(map(environ.get, _NEEDED)) or "LOCAL_RANK" in environ:
        return None
    if not environ["PET_NNODES"].strip().isdecimal():  # An elastic job gives a range.
        return None
    size, index = read_count(environ, "PET_NNODES"), read_count(environ, "PET_NODE_RANK")
    master, port = environ["PET_MASTER_ADDR"], read_count(environ, "PET_MASTER_PORT")
    if size < 2:
        return None
    check_worker_count(size, "PET_NNODES")
    if index >= size:
        raise ValueError(f"PET_NODE_RANK is {index}, but must be below PET_NNODES, {size}.")
    if pod := _FIRST_POD.fullmatch(master):
        addresses = tuple(f"{pod[1]}{node}{pod[2]}:{port}" for node in range(size))
    elif ":" not in master and is_loopback(f"{master}:{port}"):
        addresses = tuple(f"{master}:{port + node}" for node in range(size))
    else:
        return None
    check_addresses(addresses)
    return Membership.of_workers(addresses, index, "PET_MASTER_ADDR")
