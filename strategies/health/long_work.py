"""Keeps track of work that this worker does alone, such as a save.

The others may wait for such work for longer than their timeout.
"""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

from strategies.runtime.patching import Patch, Wrapper
from tfdist_values import _tf

_running: set[object] = set()
_last_end: float | None = None


@contextlib.contextmanager
def in_progress() -> Iterator[None]:
    """Marks a block as long work, which the other workers' timeouts do not count."""
    global _last_end
    work = object()
    _running.add(work)
    try:
        yield
    finally:
        _last_end = time.monotonic()
        _running.remove(work)


def seconds_since() -> float | None:
    """Returns how long ago long work ended: 0 if some is in progress, None if there was none."""
    if _running:
        return 0.0
    return None if _last_end is None else time.monotonic() - _last_end


@functools.cache
def count_tensorflows_saves() -> None:
    """Makes each save of a checkpoint or a SavedModel count as long work."""
    Patch(_tf.checkpoint.TrackableSaver, "save", _call).apply()
    Patch(_tf.saved_model_save, "save_and_return_nodes", _call).apply()


def _call(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
    with in_progress():
        return original(*args, **kwargs)
