"""Tells whether this worker is saving, for which the others wait longer than the timeout."""

import sys
import threading

from strategies.runtime import frameworks

_TENSORFLOW = ("tensorflow.python.checkpoint.", "tensorflow.python.saved_model.save")


def main_thread_is_saving() -> bool:
    """Looks for a module that saves on the main thread's stack.

    A save may spend its time long before it writes a file, and has no hook at its start. The only
    other way is to patch every function that saves, for the whole process.
    """
    modules = sum((each.saving_modules for each in frameworks.supported), _TENSORFLOW)
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(modules):
            return True
        frame = frame.f_back
    return False
