"""The data of the whole jobs, which their Keras and PyTorch workers share."""

import json
import os
from collections.abc import Sequence

import numpy as np

BATCH = {"photos": 64, "text": 32, "clicks": 1024}  # For both workers together.
STEPS, EPOCHS, SIDE, WORDS, IDS = 12, 4, 48, 4000, 1_000_000


def arrays(job: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the inputs and the labels of text or clicks."""
    rng, rows = np.random.default_rng(0), STEPS * BATCH[job]
    if job == "text":
        words = rng.integers(0, WORDS, (rows, 33))
        return words[:, :-1], words[:, 1:]
    return rng.zipf(1.1, (rows, 16)) % IDS, rng.integers(0, 2, rows)


def write_photos(folder: str) -> None:
    """Writes all photos, and each worker's half again, in a folder for each class."""
    import tensorflow as tf

    rng = np.random.default_rng(0)
    for row in range(STEPS * BATCH["photos"]):
        pixels = tf.image.resize(rng.uniform(0, 255, (48, 48, 3)), (375, 500))
        data = tf.io.encode_jpeg(tf.cast(pixels, tf.uint8), quality=90)
        for part in ("all", row % 2):
            tf.io.write_file(f"{folder}/{part}/{row // 2 % 2}/{row}.jpg", data)


def report(ends: Sequence[float]) -> None:
    """Prints the milliseconds of a step in the best epoch, given when each epoch ended."""
    os.write(1, f"\nRESULT {json.dumps({'ms': np.diff(ends).min() / STEPS * 1e3})}\n".encode())
