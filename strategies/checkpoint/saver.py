"""Lets all workers give `tf.train.Checkpoint` and `tf.saved_model.save` one path."""

import functools
import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from strategies.checkpoint import atomic_writes
from strategies.collectives.host import Workers
from strategies.health.timeout import Deadline, resolve_timeout
from strategies.runtime.patching import Patch, Wrapper
from tfdist_values import _tf


@functools.cache
def install(workers_of: Callable[[object], Workers | None]) -> None:
    """Patches TensorFlow's saver. `workers_of` gives the workers that a saved object spans."""

    def staged(save: Wrapper, saver: Any, file_prefix: Any, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly() or atomic_writes.is_writing():
            return save(saver, file_prefix, *args, **kwargs)
        prefix = os.fsdecode(tf.constant(file_prefix).numpy())
        saved = (t.trackable for task in saver._shardable_tensors_by_task.values() for t in task)
        workers = next(filter(None, map(workers_of, saved)), None)
        # Every worker runs the save, because reading a sync-on-read variable takes them all.
        with atomic_writes.staging(prefix) as (draft, publish):
            result = save(saver, tf.constant(os.fsencode(draft)), *args, **kwargs)
            if workers:
                atomic_writes.write_once(workers, prefix, publish, witness=f"{prefix}.index")
            elif draft != prefix:  # It holds nothing of a strategy's, so no peer is asked.
                _publish_alone(prefix, publish)
        return result

    Patch(_tf.functional_saver.MultiDeviceSaver, "save", staged).apply()


def _publish_alone(prefix: str, publish: Callable[[], None]) -> None:
    """Keeps one worker's index from landing beside another's data."""
    folder, seconds = os.path.dirname(os.path.realpath(prefix)), resolve_timeout()
    with atomic_writes.locked(folder, seconds) as is_free:
        if not is_free:
            message = Deadline(f"writing {prefix}", seconds).message(
                f"another process that is writing a checkpoint in {folder}, and may be frozen"
            )
            raise tf.errors.DeadlineExceededError(None, None, message)
        publish()
