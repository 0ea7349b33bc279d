"""The one thread that looks after every wait in this process.

A thread blocked inside TensorFlow can neither keep time nor see Ctrl-C, so this one does both.
"""

import os
import select
import signal
import threading
import time
import weakref
from typing import Protocol

from strategies.runtime.logs import logger

_TICK_SECONDS = 0.2


class Watched(Protocol):
    def tick(self, elapsed: float, interrupted: bool) -> None:
        """Called a few times a second. `interrupted` holds shortly after a Ctrl-C."""


_watched: weakref.WeakSet[Watched] = weakref.WeakSet()
_lock = threading.Lock()
_thread: threading.Thread | None = None


def watch(subject: Watched) -> None:
    """Ticks `subject` for as long as it lives. The first call starts the thread."""
    global _thread
    with _lock:
        _watched.add(subject)
        if _thread is None:
            _thread = threading.Thread(
                target=_run, args=(_signal_pipe(),), name="tfdist-watchdog", daemon=True
            )
            _thread.start()


def unwatch(subject: Watched) -> None:
    with _lock:
        _watched.discard(subject)


def raise_if_ctrl_c(error: BaseException) -> None:
    """Raises the Ctrl-C that TensorFlow made a RuntimeError of, while it built another error."""
    if type(error) is RuntimeError and "KeyboardInterrupt" in str(error):
        raise KeyboardInterrupt from None


def _signal_pipe() -> int:
    """Returns a descriptor that receives signal numbers, unless an event loop already does."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    if threading.current_thread() is threading.main_thread():
        previous = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        if previous != -1:
            signal.set_wakeup_fd(previous)
    return reader


def _run(signals: int) -> None:
    last, interrupt = time.monotonic(), float("-inf")
    waiting = select.poll()  # `select` takes no descriptor above 1,023.
    waiting.register(signals, select.POLLIN)
    while True:
        if waiting.poll(1000 * _TICK_SECONDS):
            received = os.read(signals, 64)
            # A program with its own handler means to carry on, so leave its collectives alone.
            default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
            if signal.SIGINT in received and default:
                interrupt = time.monotonic()
        now = time.monotonic()
        # The cap keeps a pause of this process itself from counting against the others.
        _tick_all(min(now - last, 1.0), 0.5 < now - interrupt < 2.0)
        last = now


def _tick_all(elapsed: float, interrupted: bool) -> None:
    with _lock:
        subjects = list(_watched)
    for subject in subjects:
        try:
            subject.tick(elapsed, interrupted)
        except Exception:
            logger.exception("The watchdog could not check %r.", subject)
