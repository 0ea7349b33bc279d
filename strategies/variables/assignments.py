"""Makes sure that all workers have assigned the same value to a sharded weight.

Each keeps only its own rows of what it assigns, so different values would leave a mixture. The
chief can still send its value to the others if it came from a file, by reading that again.
"""

import zlib
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.collectives.host import Workers


class DifferentValuesError(ValueError):
    """The workers have assigned different values to a sharded variable."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"The workers have assigned different values to {name!r}. It is sharded, and each "
            "keeps only a part of it, so load or assign it on every worker."
        )


def agree(workers: Workers, weight: Any) -> None:
    """Gives all workers the chief's value of a weight, if they have assigned different ones."""
    digests = workers.gather_json("the comparison of a sharded variable", weight.assigned_digest)
    if len(set(digests)) > 1:
        take_from(workers, weight, 0)


def take_from(workers: Workers, weight: Any, root: int) -> None:
    """Gives all workers their rows of the value that `root` has loaded from a file.

    Raises:
        DifferentValuesError: On all workers, if `root` cannot read that value again.
    """
    can_send = workers.index == root and _is_as_in_file(weight, workers.index)
    if not workers.gather_json("whether a sharded variable can be sent", can_send)[root]:
        raise DifferentValuesError(weight.name)
    weight.assign_pieces(_Broadcast(workers, weight, root))


def _is_as_in_file(weight: Any, worker: int) -> bool:
    """Returns whether a weight was loaded from a file, and neither has changed since."""
    if weight.file is None:
        return False
    digest, layout = 0, weight.layout
    for start, stop in weight.pieces():
        try:
            piece = np.ascontiguousarray(weight.file[start:stop], weight.dtype.as_numpy_dtype)
        except (OSError, KeyError, tf.errors.OpError):
            return False
        digest = zlib.crc32(piece.view(np.uint8).data, digest)
        shards = weight.own_pieces(start, stop)
        for replica, shard in enumerate(shards, worker * len(shards)):
            rows = piece.reshape(-1, *layout.row_shape)[replica :: layout.count]
            if rows.tobytes() != shard[: len(rows)].tobytes():
                return False
    return digest == weight.assigned_digest


class _Broadcast:
    """Yields slices of the value in `root`'s file, on all workers."""

    def __init__(self, workers: Workers, weight: Any, root: int) -> None:
        self._workers, self._root = workers, root
        self._file, self._dtype = weight.file, weight.dtype.as_numpy_dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        own = self._file[rows] if self._workers.index == self._root else []
        name, given = "a piece of a sharded variable", [np.asarray(own, self._dtype)]
        return self._workers.broadcast_arrays(name, given, self._root)[0]
