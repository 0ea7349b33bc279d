"""The one safe way to read the stack of another thread."""

import gc
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

_T = TypeVar("_T")
_lock = threading.Lock()


def read(thread: threading.Thread, reader: Callable[[FrameType], _T]) -> _T | None:
    """Returns what `reader` makes of a thread's innermost frame, or None if it has no frame.

    Before Python 3.12, `f_back` and `f_locals` may start the garbage collector. If a finalizer
    then lets the frame's thread return, the interpreter uses freed memory. So this pauses the
    collector. That is a setting of the whole process, so do not poll with this function.
    """
    with _lock:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            frame = sys._current_frames().get(thread.ident or 0)
            return None if frame is None else reader(frame)
        finally:
            if was_enabled:
                gc.enable()
