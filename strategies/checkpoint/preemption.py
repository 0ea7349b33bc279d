"""Refuses TensorFlow's `PreemptionCheckpointHandler` on several workers.

It agrees on a step through TensorFlow's coordination service, which these workers do not start, and
has each worker save in a folder of its own.
"""

import functools
from typing import Any

import tensorflow as tf

from strategies.runtime.patching import Patch, Wrapper
from strategies.transport import join


@functools.cache
def install() -> None:
    Patch(tf.distribute.experimental.PreemptionCheckpointHandler, "__init__", _refuse).apply()


def _refuse(original: Wrapper, *args: Any, **kwargs: Any) -> None:
    if join.has_peers():
        raise NotImplementedError(
            "PreemptionCheckpointHandler does not work with this strategy on several workers. For "
            "fit, pass keras.callbacks.BackupAndRestore(folder), which backs up at a SIGTERM. In "
            "your own loop, save and exit once strategy.stop_requested() is true."
        )
    original(*args, **kwargs)
