"""Has `tf.train.Checkpoint` write and read sharded weights piece by piece.

Each piece is stored as a slice of the variable. That is TensorFlow's own format for a partitioned
variable, which it restores into a plain one by itself.
"""

import contextlib
import os
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.checkpoint import atomic_writes
from strategies.runtime.patching import Patch, Wrapper, setting
from strategies.runtime.unwrapping import unwrapped
from strategies.variables.sharded_weight import ShardedWeight
from tfdist_values import _tf


def install() -> None:
    """Patches TensorFlow's saver. It acts as ever on a checkpoint with no sharded weight."""
    Patch(_tf.functional_saver.MultiDeviceSaver, "save", _save).apply()
    Patch(_tf.functional_saver.MultiDeviceSaver, "restore", _restore).apply()


def _save(original: Wrapper, saver: Any, file_prefix: Any, *args: Any, **kwargs: Any) -> Any:
    if not (weights := _sharded_weights(saver)):
        return original(saver, file_prefix, *args, **kwargs)
    prefix, reader = _path(file_prefix), next(iter(weights.values())).reader
    with atomic_writes.staging(prefix) as (draft, publish):
        parts = [f"{draft}_rest"]
        # Every worker saves the rest, because reading a sync-on-read variable takes them all.
        with _without(saver, weights), atomic_writes.writing():
            original(saver, tf.constant(os.fsencode(parts[0])), *args, **kwargs)

        def write() -> None:
            for key, weight in weights.items():
                for start, stop in weight.pieces():
                    parts.append(f"{draft}_part_{len(parts)}")
                    tf.raw_ops.SaveV2(
                        prefix=os.fsencode(parts[-1]),
                        tensor_names=[key],
                        shape_and_slices=[_slice_spec(weight, start, stop)],
                        tensors=[tf.constant(reader.read(weight, start, stop))],
                    )
            tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=list(map(os.fsencode, parts)),
                destination_prefix=os.fsencode(draft),
                delete_old_dirs=False,
            )
            publish()

        reader.write_once(prefix, write, witness=f"{prefix}.index")
    return None


def _restore(original: Wrapper, saver: Any, file_prefix: Any, *args: Any, **kwargs: Any) -> Any:
    if not (weights := _sharded_weights(saver)):
        return original(saver, file_prefix, *args, **kwargs)
    prefix = _path(file_prefix)
    # This has a line for each tensor that is stored in one piece, which starts with its key.
    listing = b"\n" + tf.train.load_checkpoint(prefix).debug_string()
    for key, weight in weights.items():
        stored = _Stored(prefix, key, weight, is_sliced=f"\n{key} (".encode() not in listing)
        weight.assign_pieces(stored, file=stored)
    with _without(saver, weights):
        return original(saver, file_prefix, *args, **kwargs)


class _Stored:
    """Yields the slices of a variable in a checkpoint, in order."""

    def __init__(self, prefix: str, key: str, weight: ShardedWeight, is_sliced: bool) -> None:
        self._prefix, self._key = prefix, key
        self._weight: Any = weakref.proxy(weight)  # It keeps this object.
        self._is_sliced = is_sliced
        self._whole: Any = None

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self._is_sliced:
            return self._read(rows.start, rows.stop)
        # TensorFlow would read all of such a variable for each slice, so it is kept until the last.
        length = self._weight.shape[0]
        whole = self._read(0, length) if rows.start == 0 else self._whole
        self._whole = whole if rows.stop < length else None
        return whole[rows]

    def _read(self, start: int, stop: int) -> np.ndarray:
        with tf.device("CPU:0"):
            (piece,) = tf.raw_ops.RestoreV2(
                prefix=os.fsencode(self._prefix),
                tensor_names=[self._key],
                shape_and_slices=[_slice_spec(self._weight, start, stop)],
                dtypes=[self._weight.dtype],
            )
        return piece._numpy()


def _path(file_prefix: Any) -> str:
    return os.fsdecode(tf.constant(file_prefix).numpy())


def _slice_spec(weight: ShardedWeight, start: int, stop: int) -> str:
    extents = [f"{start},{stop - start}", *["-"] * (weight.shape.rank - 1)]
    return f"{' '.join(map(str, weight.shape))} {':'.join(extents)}"


def _sharded_weights(saver: Any) -> dict[str, ShardedWeight]:
    """Returns them by their keys. A saver that is traced reads them whole."""
    entries = (entry for task in saver._shardable_tensors_by_task.values() for entry in task)
    found = {e.checkpoint_key: _variable(e.trackable) for e in entries if tf.executing_eagerly()}
    return {key: value for key, value in found.items() if isinstance(value, ShardedWeight)}


def _variable(trackable: Any) -> Any:
    """To restore a variable, TensorFlow wraps it twice: in a saveable, and that in a converter."""
    saveable = getattr(trackable, "obj", None)
    return unwrapped(getattr(saveable, "_trackable", trackable))


@contextlib.contextmanager
def _without(saver: Any, keys: dict[str, Any]) -> Iterator[None]:
    by_task = saver._shardable_tensors_by_task.items()
    rest = {task: [e for e in each if e.checkpoint_key not in keys] for task, each in by_task}
    with setting(saver, _shardable_tensors_by_task={t: each for t, each in rest.items() if each}):
        yield
