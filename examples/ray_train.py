"""Trains with Keras `fit` on two Ray Train workers of a local Ray.

    pip install 'ray[train]'
    python examples/ray_train.py

Exits with an error unless the workers were two replicas in sync.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np

WORKERS = 2


def train(config: dict) -> None:
    import keras

    import strategies

    # Ray has written TF_CONFIG by now.
    strategy = strategies.MultiWorkerMirroredStrategy()

    x = np.random.default_rng(0).normal(size=(256, 4)).astype("float32")
    y = x @ np.array([[1.0], [-2.0], [0.5], [3.0]], "float32")
    with strategy.scope():
        # With no seed, workers that trained alone would end with different weights.
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.05), "mse")
    history = model.fit(x, y, batch_size=32, epochs=4, verbose=2 if strategy.is_chief else 0)

    np.savez(
        Path(config["folder"], f"worker-{strategy.worker_index}.npz"),
        replicas=strategy.num_replicas_in_sync,
        weights=np.concatenate([weight.ravel() for weight in model.get_weights()]),
        losses=history.history["loss"],
    )


def main() -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.tensorflow import TensorflowTrainer

    with tempfile.TemporaryDirectory() as folder:
        ray.init(address="local", num_cpus=WORKERS + 1, include_dashboard=False)
        try:
            TensorflowTrainer(
                train,
                train_loop_config={"folder": folder},
                scaling_config=ScalingConfig(num_workers=WORKERS),
                run_config=RunConfig(storage_path=folder),
            ).fit()
        finally:
            ray.shutdown()
        reports = [dict(np.load(file)) for file in Path(folder).glob("worker-*.npz")]

    replicas = [int(report["replicas"]) for report in reports]
    if replicas != [WORKERS] * WORKERS:
        sys.exit(f"Expected {WORKERS} workers with {WORKERS} replicas in all, but saw {replicas}.")
    if any(not np.array_equal(report["weights"], reports[0]["weights"]) for report in reports):
        sys.exit("The workers ended with different weights.")
    first, *_, last = reports[0]["losses"]
    if not last < first:
        sys.exit(f"The loss did not fall: it went from {first} to {last}.")
    print(f"{WORKERS} replicas in sync; the loss fell from {first:.3f} to {last:.3f}")


if __name__ == "__main__":
    main()
