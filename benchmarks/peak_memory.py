"""Prints the worst worker's peak memory beyond start-up, through building, `fit` and a save.

tfdist run -n 4 benchmarks/peak_memory.py layers|table [shard_optimizer|shard_weights]
"""

import resource
import sys
import tempfile

import keras
import numpy as np
from keras import layers

import strategies

WEIGHTS_MIB, IDS, ROWS = 512, 1 << 19, 24


def dense_layers() -> tuple[keras.Model, np.ndarray]:
    stack = [layers.Dense(2048, "tanh") for _ in range(32)]
    model = keras.Sequential([keras.Input((2048,)), *stack])
    model.compile(keras.optimizers.AdamW(global_clipnorm=1.0), "mse")
    return model, np.ones((ROWS, 2048), "float32")


def tables() -> tuple[keras.Model, np.ndarray]:
    ids = keras.Input((4,), dtype="int32")
    found = layers.Concatenate()([layers.Embedding(IDS, 64)(ids[:, i]) for i in range(4)])
    model = keras.Model(ids, layers.Dense(1)(found))
    model.compile("adagrad", "mse")
    return model, np.random.default_rng(0).integers(0, IDS, (ROWS, 4))


def peak_mib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def main(kind: str, *options: str) -> None:
    strategy = strategies.MultiWorkerMirroredStrategy(**dict.fromkeys(options, True))
    before = peak_mib()
    with strategy.scope():
        model, x = {"layers": dense_layers, "table": tables}[kind]()
    model.fit(x, np.zeros((ROWS, 1), "float32"), batch_size=8, verbose=0)
    with tempfile.TemporaryDirectory() as folder:
        path = strategy.broadcast_object(f"{folder}/model.weights.h5")
        model.save_weights(path)
        model.load_weights(path)
        worst = max(strategy.all_gather_object(peak_mib() - before))
    if strategy.is_chief:
        print(f"{kind}: {worst} MiB, {worst / WEIGHTS_MIB:.2f} times the weights")


if __name__ == "__main__":
    main(*sys.argv[1:])
