"""A process's place in its group of workers."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

TransportName = Literal["local", "collective", "mpi", "either"]


@dataclasses.dataclass(frozen=True)
class Membership:
    """Who the workers are, and which of them this process is. The default is a lone worker.

    Attributes:
        index: This worker's position in the group. The chief's is 0.
        size: The number of workers in the group.
        transport: What carries data between them. With "either", they decide when they meet.
        addresses: Every worker's `host:port` in group order. Empty where MPI finds the peers.
        source: Where all this was learnt, worded for messages.
        jobs: The cluster as the user wrote it, including tasks outside the group.
        task_type: This process's job in `jobs`.
        task_id: Its position in that job.
        size_is_known: False if `size` is only a lower bound until MPI has started.
        sign_of_peers: A variable, as NAME=value, to warn about if this worker ends up alone.
        job_id: What the launcher calls this job, if another could have the same addresses.
        token: A secret that only this job's workers know, if they were given one.
    """

    index: int = 0
    size: int = 1
    transport: TransportName = "local"
    addresses: tuple[str, ...] = ()
    source: str = "no cluster"
    jobs: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict, hash=False)
    task_type: str | None = None
    task_id: int = 0
    size_is_known: bool = True
    sign_of_peers: str = ""
    job_id: str = ""
    token: str = dataclasses.field(default="", repr=False)

    @classmethod
    def of_workers(cls, addresses: tuple[str, ...], index: int, source: str) -> "Membership":
        """Returns a place in a cluster whose only job is "worker"."""
        jobs = {"worker": addresses}
        return cls(index, len(addresses), "either", addresses, source, jobs, "worker", index)
