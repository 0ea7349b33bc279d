"""Divides the cards that several workers of one machine all see, before TensorFlow takes them."""

import contextlib
import hashlib
import socket
import time

import numpy as np

from strategies.cluster import devices
from strategies.cluster.addresses import on_one_host
from strategies.cluster.membership import Membership
from strategies.runtime.logs import logger, name_all
from strategies.transport import join

# Containers may have one address and yet not see each other's sockets, so this wait must be short.
_SECONDS_FOR_NEIGHBOURS = 60
_announcements: list[socket.socket] = []


def own_cards(membership: Membership, seconds: float, wanted: bool) -> list[str] | None:
    """Hides the other workers' cards from TensorFlow. Every worker must call it.

    Args:
        membership: This worker's place in the job.
        seconds: How long to wait for the other workers.
        wanted: False if the program has named this worker's devices.

    Returns:
        This worker's devices if the others could not be hidden, and else None.
    """
    cards = devices.visible_cards()
    digest = _digest(socket.gethostname(), cards, wanted)
    if membership.addresses:
        place = _place_by_address(membership, digest, seconds if cards and wanted else 0)
    else:
        place = _place_over_mpi(membership, digest, seconds)
    slot, count = place
    if not wanted or not cards or count == 1:
        return None
    each, spare = divmod(len(cards), count)
    if each and spare and slot == 0:
        logger.warning(
            "%d workers cannot divide %d GPUs equally, so each takes %d. To use all, change the "
            "number of workers on this machine.",
            *(count, len(cards), each),
        )
    first = slot * each if each else slot % len(cards)
    return devices.keep_cards(slice(first, first + max(each, 1)))


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(ascii(parts).encode()).digest()[:16]


def _place_over_mpi(membership: Membership, digest: bytes, seconds: float) -> tuple[int, int]:
    """Returns this worker's position among those with the same digest, and their number."""
    group = join.mpi_group(membership, seconds)
    if group is None:
        return 0, 1
    with group.exchange("start-up", seconds) as transport:
        rows = transport.gather(np.frombuffer(digest, np.uint8))
    alike = [worker for worker, row in enumerate(rows) if row.tobytes() == digest]
    return alike.index(group.transport.index), len(alike)


def _place_by_address(membership: Membership, digest: bytes, seconds: float) -> tuple[int, int]:
    """Does the same with no transport, as starting TensorFlow's server would take the cards.

    Each worker binds names in Linux's abstract socket namespace, which end with its process.
    """
    addresses, index = membership.addresses, membership.index
    neighbours = [w for w, other in enumerate(addresses) if on_one_host([addresses[index], other])]

    def name(worker: int, text: bytes = b"") -> bytes:
        return b"\0tfdist-" + _digest(addresses, worker, text)

    for announcement in (name(index, digest), name(index)):
        _announcements.append(holder := socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        with contextlib.suppress(OSError):  # An earlier strategy has bound it.
            holder.bind(announcement)
    end = time.monotonic() + min(seconds, _SECONDS_FOR_NEIGHBOURS)
    while not all(_is_bound(name(worker)) for worker in neighbours) and time.monotonic() < end:
        time.sleep(0.05)
    late = [worker for worker in neighbours if worker != index and not _is_bound(name(worker))]
    if late and seconds:
        logger.warning(
            "%s of this machine did not say in time which GPUs it sees, and is taken to see this "
            "worker's. To choose them yourself, pass devices= to the strategy.",
            name_all("worker", late),
        )
    alike = [w for w in neighbours if w in (index, *late) or _is_bound(name(w, digest))]
    return alike.index(index), len(alike)


def _is_bound(name: bytes) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(name) == 0
