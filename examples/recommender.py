"""Trains a two-tower recommender whose tables do not fit in the memory that a process may use.

    tfdist run -n 4 examples/recommender.py
    python examples/recommender.py    # Runs out of memory.

Its tables and their Adagrad state take 1 GiB, and each process may grow by 700 MiB. The clicks are
made up: a user likes the item whose id is the same in its last three digits.
"""

import argparse
import os
import sys
import threading
import time

import keras
import numpy as np
import psutil
from keras import layers, ops

import strategies

IDS, WIDTH = 1 << 20, 64


def limit_memory(mebibytes: int) -> None:
    """Ends this process once its resident memory has grown by that much, as a container would."""
    process = psutil.Process()
    most = process.memory_info().rss + (mebibytes << 20)

    def watch() -> None:
        while process.memory_info().rss <= most:
            time.sleep(0.005)
        print(f"Out of memory: this process grew by more than {mebibytes} MiB.", file=sys.stderr)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def in_batch_loss(_: object, towers: keras.KerasTensor) -> keras.KerasTensor:
    """Scores each user's item against the other items of the global batch."""
    scores = ops.matmul(towers[:, 0], ops.transpose(towers[:, 1]))
    return ops.sparse_categorical_crossentropy(ops.arange(ops.shape(scores)[0]), scores, True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a recommender under a memory limit.")
    parser.add_argument("--limit", type=int, default=700, help="MiB for each process")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()

    strategy = strategies.MultiWorkerMirroredStrategy(shard_weights=True)
    limit_memory(args.limit)

    users = np.random.default_rng(0).zipf(1.1, 8192) % IDS
    clicks = np.stack([users, users % 1000], axis=1)

    keras.utils.set_random_seed(0)
    with strategy.scope():
        ids = keras.Input((2,), dtype="int32")
        towers = [layers.Embedding(IDS, WIDTH)(ids[:, column]) for column in range(2)]
        model = keras.Model(ids, ops.stack(towers, axis=1))
        model.compile(keras.optimizers.Adagrad(5.0), in_batch_loss)

    history = model.fit(clicks, users, batch_size=256, epochs=args.epochs, verbose=0)
    if strategy.is_chief:
        print("loss:", *(f"{loss:.3f}" for loss in history.history["loss"]))


if __name__ == "__main__":
    main()
