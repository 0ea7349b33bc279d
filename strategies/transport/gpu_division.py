"""Divides the GPUs that several workers of one machine all see, before TensorFlow takes them."""

import secrets
import socket

from strategies.cluster import devices
from strategies.cluster.membership import Membership
from strategies.runtime.logs import logger
from strategies.transport import join


def own_gpus(membership: Membership, seconds: float, wanted: bool) -> list[str] | None:
    """Hides the other workers' GPUs from TensorFlow. Every worker must call it.

    Args:
        membership: This worker's place in the job.
        seconds: How long to wait for the other workers.
        wanted: False if the program has named this worker's devices.

    Returns:
        This worker's devices if the others could not be hidden, and else None.
    """
    gpus = devices.visible_gpus()
    view = [socket.gethostname(), gpus, wanted]
    me = secrets.token_hex(8)  # Some launchers give a rank no index until MPI has started.
    views = join.gather_at_start(membership, seconds, [me, view])
    sharers = [worker for worker, theirs in views if theirs == view]
    slot, count = sharers.index(me), len(sharers)
    if not wanted or not gpus or count == 1:
        return None
    each, spare = divmod(len(gpus), count)
    if each and spare and slot == 0:
        logger.warning(
            "%d workers cannot divide %d GPUs equally, so each takes %d. To use all, change the "
            "number of workers on this machine.",
            *(count, len(gpus), each),
        )
    first = slot * each if each else slot % len(gpus)
    return devices.keep_gpus(slice(first, first + max(each, 1)))
