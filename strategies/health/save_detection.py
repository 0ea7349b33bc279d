"""Tells whether this worker is saving, for which the others wait longer than the timeout."""

import sys
import threading

# The starts of their names. Support for a library that saves adds its own.
modules = ["tensorflow.python.checkpoint.", "tensorflow.python.saved_model.save"]


def main_thread_is_saving() -> bool:
    """Looks at the stack, since a save may spend its time long before it writes a file."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(tuple(modules)):
            return True
        frame = frame.f_back
    return False
