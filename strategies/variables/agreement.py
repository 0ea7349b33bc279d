"""Finds mirrored variables whose values differ between workers, and corrects or reports them."""

import time
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.collectives.host import Workers
from strategies.variables import assignments, large
from strategies.variables.sharded import ShardedVariable
from strategies.variables.sharded_weight import ShardedWeight
from tfdist_values import MirroredVariable, _tf

COMPARED = (MirroredVariable, ShardedVariable)
_SHARDED = (ShardedVariable, ShardedWeight)
# Processors of different makes round an update differently, which is corrected without a word.
_ROUNDING = 1e-5
_SMALL_BYTES = 64 << 10
_CALLS_BETWEEN_VOTES = 64
_SKIPPED = -1


def _array(variable: MirroredVariable) -> np.ndarray:
    value = variable.values[0].read_value()._numpy()
    return np.asarray(value, object if isinstance(value, bytes) else None)


def digest(variable: MirroredVariable) -> int:
    """Returns 32 bits that stand for the variable's value."""
    if isinstance(variable, _SHARDED):
        return variable.assigned_digest
    # It may be asked for at every step, and `read_value` takes four times as long.
    value = tf.raw_ops.ReadVariableOp(resource=variable.values[0].handle, dtype=variable.dtype)
    array = value._numpy()
    if variable.dtype != tf.string and array.nbytes < _SMALL_BYTES:
        return zlib.crc32(array.tobytes())
    # Several times as fast for each byte, and as slow to start.
    return zlib.crc32(tf.fingerprint(tf.reshape(value, [1, -1]))._numpy())


def take_from(workers: Workers, variables: Sequence[MirroredVariable], root: int = 0) -> list[bool]:
    """Gives all workers `root`'s values. Returns whether each of its own was further off."""
    differed = []
    for variable in variables:
        if isinstance(variable, ShardedVariable):
            raise assignments.DifferentValuesError(variable.name)
        if isinstance(variable, ShardedWeight):
            differed.append(workers.index != root)
            assignments.take_from(workers, variable, root)
            continue
        own = _array(variable)
        (theirs,) = workers.broadcast_arrays("a variable", [own], root)
        differed.append(not _within_rounding(own, theirs))
        for component in variable.values if workers.index != root else ():
            with tf.device(component.device):
                component.assign(tf.constant(theirs, variable.dtype), read_value=False)
    return differed


def _within_rounding(own: np.ndarray, theirs: np.ndarray) -> bool:
    if own.shape != theirs.shape or own.dtype.kind != "f" or not np.isfinite(theirs).all():
        return own.shape == theirs.shape and own.tolist() == theirs.tolist()
    return bool((np.abs(own - theirs) <= _ROUNDING * np.abs(theirs).max(initial=0)).all())


def synchronize(
    workers: Workers, variables: Sequence[MirroredVariable], root: int = 0
) -> list[tuple[int, int]]:
    """Compares digests, and gives all workers `root`'s value of each variable that differs.

    Returns:
        The position of each that differed by more than rounding, and a worker where it did.
    """
    with _tf.record.stop_recording():
        digests = _digests(workers, variables, list(map(large.is_unchanged, variables)))
        is_skipped = digests == _SKIPPED
        if (is_skipped != is_skipped[0]).any():  # Only some of the workers have used one.
            digests = _digests(workers, variables, is_skipped.all(axis=0).tolist())
        different = np.flatnonzero((digests != digests[root]).any(axis=0)).tolist()
        if not different:
            return []
        mine = bytes(take_from(workers, [variables[position] for position in different], root))
    by_worker = np.array(list(map(list, workers.gather_bytes("the different variables", mine))))
    return [(p, int(c.argmax())) for p, c in zip(different, by_worker.T, strict=True) if c.any()]


def _digests(workers: Workers, variables: Sequence[Any], skipped: Sequence[bool]) -> np.ndarray:
    """Returns a row of digests for each worker."""
    pairs = zip(variables, skipped, strict=True)
    own = np.array(
        [_SKIPPED if skips else large.watched(v, digest) for v, skips in pairs], np.int64
    )
    rows = workers.gather_bytes("the comparison of variables", own.tobytes())
    if len(set(map(len, rows))) > 1:
        counts = ", ".join(f"worker {w} has {len(row) // 8}" for w, row in enumerate(rows))
        raise ValueError(
            f"The workers have different numbers of variables: {counts}. Every worker must "
            "build the same model and the same optimizer."
        )
    return np.array([np.frombuffer(row, np.int64) for row in rows])


class DriftCheck:
    """Checks an optimizer's variables before a custom loop's first step, and then now and again.

    It counts calls in Python, so a step's graph is as it would be without it.
    """

    def __init__(self, workers: Workers, named: Sequence[tuple[str, Any]]) -> None:
        self._workers = workers
        self._variables = [pair for pair in named if isinstance(pair[1], COMPARED)]
        self._calls = self._checks = 0
        self._due = 0.0

    def before_step(self, function: Any = None) -> None:
        """Every worker calls this as often. Only its first replica does anything."""
        replica = tf.distribute.get_replica_context()
        if not tf.executing_eagerly() or getattr(replica, "index", 0) > 0:
            return
        self._calls += 1
        if self._calls % _CALLS_BETWEEN_VOTES != 1:
            return
        # The first check pays for starting its kernels, so it says little about the next.
        if self._checks > 1:
            is_due = time.monotonic() >= self._due
            if not self._workers.gather_json("whether to compare variables", is_due)[0]:
                return
        self._checks += 1
        names, variables = zip(*self._variables, strict=True)
        start = time.monotonic()
        different = synchronize(self._workers, variables)
        self._due = start + large.TIME_FOR_EACH_CHECK * (time.monotonic() - start)
        if different:
            position, worker = different[0]
            raise ValueError(
                f"Variable {names[position]!r} differs between worker 0 and worker {worker}, so "
                "they would train different models. Load or set it on every worker alike, or send "
                "the chief's value with strategy.broadcast_object."
            )
