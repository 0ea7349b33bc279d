"""Makes a `CSVLogger` hold each epoch's row once, however often its `fit` is resumed."""

import os
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from strategies.checkpoint import atomic_writes


def loggers(callbacks: Sequence[Any]) -> list[keras.callbacks.CSVLogger]:
    return [callback for callback in callbacks if isinstance(callback, keras.callbacks.CSVLogger)]


def starts(callbacks: Sequence[Any]) -> dict[str, int]:
    """Returns the offset in each log at which the rows of a `fit` that starts now will begin."""
    return {
        logger.filename: tf.io.gfile.stat(logger.filename).length
        for logger in loggers(callbacks)
        if logger.append and tf.io.gfile.exists(logger.filename)
    }


def drop_rows(logger: keras.callbacks.CSVLogger, start: int, first_epoch: int) -> None:
    """Removes the rows that the stopped run wrote after its backup, as they will come again.

    Args:
        logger: A callback that has not opened its file yet.
        start: The offset in the file before which the rows are those of other runs.
        first_epoch: The epoch with which training resumes.
    """
    if not tf.io.gfile.exists(logger.filename):
        return
    with tf.io.gfile.GFile(logger.filename, "rb") as file:
        content = file.read()
    earlier, rows = content[:start], content[start:].splitlines(keepends=True)
    if rows and not rows[-1].endswith(b"\n"):  # The kill came in the middle of this one.
        rows.pop()
    while rows:
        epoch = rows[-1].partition(logger.sep.encode())[0].strip()
        if not epoch.isdigit() or int(epoch) < first_epoch:
            break
        rows.pop()
    if (kept := earlier + b"".join(rows)) == content:
        return
    if atomic_writes.is_local(logger.filename):
        os.truncate(logger.filename, len(kept))
    else:
        with tf.io.gfile.GFile(logger.filename, "wb") as file:
            file.write(kept)
