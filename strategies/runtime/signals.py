"""Keeps signals working around calls into native code."""

import contextlib
import ctypes
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def ctrl_c_kills() -> Iterator[None]:
    """Lets Ctrl-C end a call that never returns to Python to raise KeyboardInterrupt."""
    main = threading.current_thread() is threading.main_thread()
    if not main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@contextlib.contextmanager
def restored(number: signal.Signals) -> Iterator[None]:
    """Puts back the signal's handler if native code replaces it, unknown to Python.

    Unlike `signal.signal`, this works on any thread, and for a native handler too.
    """
    sigaction = ctypes.CDLL(None).sigaction
    saved = ctypes.create_string_buffer(512)  # More than any system's `struct sigaction`.
    sigaction(number, None, saved)
    try:
        yield
    finally:
        sigaction(number, saved, None)
