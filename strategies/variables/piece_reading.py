"""Reads sharded weights piece by piece: on all workers together, or for one that writes a file."""

import contextlib
import itertools
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.checkpoint import atomic_writes
from strategies.collectives.host import Workers
from strategies.health import long_work
from strategies.health.messages import describe
from strategies.runtime import graphs
from strategies.runtime.patching import setting
from strategies.transport import buffers
from strategies.variables import assignments

_REQUEST = "the request for a piece of a sharded variable"


class PieceReader:
    """Knows the sharded weights of one set of workers, by numbers that are the same on all."""

    def __init__(self, workers: Workers) -> None:
        self.workers, self._serials = workers, itertools.count()
        self._weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._is_writer = False

    def register(self, weight: Any) -> int:
        self._weights[serial := next(self._serials)] = weight
        return serial

    def read(self, weight: Any, start: int, stop: int) -> np.ndarray:
        """Returns a run of a weight's first axis, which must consist of whole `pieces`.

        Raises:
            RuntimeError: The other workers neither read it too, nor wait in `write_once`.
        """
        if not self._is_writer:
            self.require_all(f"the read of {weight.shards.label}", weight)
        result = np.empty((stop - start, *weight.shape[1:]), weight.dtype.as_numpy_dtype)
        for begin, end in (piece for piece in weight.pieces() if start <= piece[0] < stop):
            if self._is_writer:
                self._tell([weight.serial, begin, end], self.workers.index)
            root = self.workers.index if self._is_writer else None
            rows = result[begin - start : end - start].reshape(-1, *weight.layout.row_shape)
            for replica, part in enumerate(self._collect(weight, begin, end, root)):
                own = rows[replica :: weight.layout.count]
                own[:] = part[: len(own)]
        return result

    def write_once(self, path: str, write: Callable[[], object], witness: str = "") -> None:
        """Is `atomic_writes.write_once`, for a `write` that reads sharded weights.

        The first worker that names a file writes it, and the others send it the pieces.
        """
        workers = self.workers
        if self._is_writer or workers.process_group is None:
            with atomic_writes.writing():
                write()
            return
        self.require_all("saving sharded variables", None)
        buffers.release()  # The pieces take the place of the last step's.
        name = os.path.realpath(path) if atomic_writes.is_local(path) else path
        waiting = list(range(workers.size))
        while waiting:
            root = waiting[0]
            if workers.index == root:
                self._write(write)
            else:
                self._serve(root, path)
            files = workers.gather_json("saving", [name, atomic_writes.stamp(witness or path)])
            waiting = [worker for worker in waiting if files[worker] != files[root]]

    def alone_error(self, weight: Any) -> RuntimeError:
        what = "saves sharded variables" if weight is None else f"uses {weight.name!r}"
        return RuntimeError(
            f"Worker {self.workers.index} {what} alone, but with shard_weights=True each worker "
            "keeps only a part of a large variable. Make this call on every worker. They may all "
            "save to one path."
        )

    def require_all(self, name: str, weight: Any) -> None:
        """Raises `alone_error` unless every worker makes the call of this name."""
        for pending in list(graphs.before_execution):  # Another worker may wait for initial values.
            pending.flush()
        group = self.workers.process_group
        if group is not None and not group.election.all_request(name, self.workers.timeout):
            raise self.alone_error(weight)

    def _write(self, write: Callable[[], object]) -> None:
        assert self.workers.process_group is not None
        try:
            with (
                setting(self, _is_writer=True),
                atomic_writes.writing(),
                long_work.in_progress(),
            ):
                write()
        except Exception as error:
            self._tell(describe(error), self.workers.index)
            raise
        self._tell(None, self.workers.index)

    def _serve(self, root: int, path: str) -> None:
        while (asked := self._tell(None, root)) is not None:
            if isinstance(asked, str):
                message = f"worker {root} raised {asked} while writing {path}."
                raise tf.errors.AbortedError(None, None, message)
            with contextlib.suppress(assignments.DifferentValuesError):  # The writer passes it on.
                self._collect(self._weights[asked[0]], asked[1], asked[2], root)

    def _tell(self, message: Any, root: int) -> Any:
        return self.workers.gather_json(_REQUEST, message)[root]

    def _collect(self, weight: Any, start: int, stop: int, root: int | None) -> list[np.ndarray]:
        """Returns every replica's rows of a piece, on `root` or else on all workers."""
        if start == 0:
            assignments.agree(self.workers, weight)
        own, name = np.stack(weight.own_pieces(start, stop)), f"a piece of {weight.shards.label}"
        if root is None:
            by_worker = self.workers.gather_arrays(name, [own])
        else:
            parts = [[own] if worker == root else [] for worker in range(self.workers.size)]
            by_worker = self.workers.all_to_all_arrays(name, parts, [own.dtype])
        return [part for arrays in by_worker for stacked in arrays for part in stacked]


def reader_of(workers: Workers) -> PieceReader:
    """Returns the reader that all strategies over the workers' process group share."""
    group = workers.process_group
    return (
        group.attachment(PieceReader, lambda: PieceReader(workers))
        if group
        else PieceReader(workers)
    )
