"""Trains with Keras `fit` under Ray Train, through the loss of a worker and then of a node.

    pip install 'ray[train]>=2.61'
    python examples/ray_train.py

It starts a Ray of two nodes on this machine, and exits with an error unless the job goes on with
one worker and ends with the weights of plain Keras. In your own job, keep `fit`'s backup and the
trainer's arguments. The rest makes the faults.
"""

from __future__ import annotations  # Ray does not send the names that only annotations use.

import json
import os
import signal
import site
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np

KILL_AT_STEP, LOSE_NODE_AT_STEP = 13, 27


def fit(strategy: Any, callbacks: list[Any]) -> np.ndarray:
    import keras

    x = np.random.default_rng(0).normal(size=(256, 4)).astype("float32")
    y = x @ np.array([[1.0], [-2.0], [0.5], [3.0]], "float32")
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adam(0.05), "mse")
    model.fit(x, y, batch_size=32, epochs=5, verbose=0, callbacks=callbacks)
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


def train(config: dict) -> None:
    import keras
    import ray

    import strategies

    # Ray has written TF_CONFIG by now.
    strategy, folder = strategies.MultiWorkerMirroredStrategy(), Path(config["folder"])

    class Faults(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
            step = int(self.model.optimizer.iterations)
            if step == KILL_AT_STEP and strategy.is_chief and is_first(folder / "killed"):
                os.kill(os.getpid(), signal.SIGKILL)
            if step == LOSE_NODE_AT_STEP and strategy.num_workers == 2:
                (folder / "lose-node").touch()
                time.sleep(60 * (ray.get_runtime_context().get_node_id() == config["doomed"]))

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            if strategy.is_chief:
                with open(folder / "steps", "a") as file:
                    print(strategy.num_workers, file=file)

    # All nodes must see this folder.
    weights = fit(strategy, [keras.callbacks.BackupAndRestore(folder / "backup"), Faults()])
    if strategy.is_chief:
        (folder / "weights").write_text(json.dumps(weights.tolist()))


def is_first(path: Path) -> bool:
    existed = path.exists()
    path.touch()
    return not existed


def keep_ray_local(folder: Path) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Loopback only, on Linux too.
    # With no cluster file in its home, Ray asks the clouds' metadata servers, even with no stats.
    os.environ["PYTHONUSERBASE"], os.environ["HOME"] = site.getuserbase(), str(folder)
    (folder / "ray_bootstrap_config.yaml").write_text("max_workers: 1\n")


def run_under_ray(folder: Path) -> None:
    keep_ray_local(folder)
    import ray
    from ray.cluster_utils import Cluster
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.tensorflow import TensorflowTrainer

    small = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "object_store_memory": 100 << 20}
    cluster = Cluster()

    def lose(node: Any) -> None:
        while not (folder / "lose-node").exists():
            time.sleep(0.1)
        cluster.remove_node(node, allow_graceful=False)

    try:
        cluster.add_node(**small, include_dashboard=False)
        doomed = cluster.add_node(**small)
        threading.Thread(target=lose, args=[doomed], daemon=True).start()
        ray.init(address=cluster.address)
        TensorflowTrainer(
            train,
            train_loop_config={"folder": str(folder), "doomed": doomed.node_id},
            scaling_config=ScalingConfig(num_workers=(1, 2), elastic_resize_monitor_interval_s=5),
            run_config=RunConfig(
                storage_path=str(folder), failure_config=FailureConfig(max_failures=4)
            ),
        ).fit()
    finally:
        ray.shutdown()
        cluster.shutdown()


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        run_under_ray(folder := Path(name))
        weights = json.loads((folder / "weights").read_text())
        sizes = (folder / "steps").read_text().split()

    import tensorflow as tf

    gap = np.abs(weights - fit(tf.distribute.get_strategy(), [])).max()
    print(f"{sizes.count('2')} steps on two workers and {sizes.count('1')} on one, for 40 in all")
    print(f"The weights are within {gap:.1e} of an uninterrupted run's on one device")
    if "2" not in sizes or sizes[-1] != "1" or gap > 1e-5:
        sys.exit("The job did not go on as it should.")


if __name__ == "__main__":
    main()
