"""Closes tf.data pipelines on another thread.

Their autotuner can miss the call to stop, mostly on one core. Closing then waits out its sleep,
which may be as long as the epoch was, or a minute. Every other worker would wait as well.
"""

import atexit
import threading
from typing import Any

_NAME = "tfdist-closing"
_USUAL_SECONDS = 0.005
_LAST_CALL_SECONDS = 1.0  # For the call of a map that an unfinished pipeline is in.


def drop(last_references: dict[str, Any], has_ended: bool) -> None:
    if threading.main_thread().is_alive():  # No thread can start while Python exits.
        # A daemon, or it would hold up the exit handler that tells the peers of an error.
        closing = threading.Thread(target=last_references.clear, name=_NAME, daemon=True)
        closing.start()
        closing.join(_USUAL_SECONDS if has_ended else _LAST_CALL_SECONDS)


@atexit.register
def _finish() -> None:
    """A thread that is still inside TensorFlow when Python ends can crash the process."""
    for thread in threading.enumerate():
        if thread.name == _NAME:
            thread.join()
