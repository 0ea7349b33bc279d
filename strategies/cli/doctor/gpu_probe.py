"""The script behind `tfdist doctor --gpu`. It prints its findings as one line of JSON."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import strategies
from strategies.cluster.devices import STAND_INS

_TOLERANCE = 1e-4
_Finding = tuple[str, str, bool]  # Its topic, its text, and whether it failed.


class _Check(NamedTuple):
    row: tuple[int, ...]
    hidden: Callable[[], list[layers.Layer]]
    loss: str = "mse"
    sharded: bool = False


_CHECKS = {
    "Conv3D": _Check((4, 4, 4, 1), lambda: [layers.Conv3D(2, 2), layers.MaxPool3D()]),
    "LSTM": _Check((3, 2), lambda: [layers.LSTM(4)]),
    "batch norm": _Check((3,), lambda: [layers.BatchNormalization(synchronized=True)]),
    "embedding": _Check((3,), lambda: [layers.Embedding(4, 2)]),
    "Dice loss": _Check((3,), list, loss="dice"),
    "sharded": _Check((3,), lambda: [layers.Dense(8, "tanh")], sharded=True),
}


def choose_gpus() -> tuple[list[str], str]:
    """Returns two or more devices, and says what they are."""
    gpus = tf.config.list_physical_devices("GPU")
    if not gpus:
        os.environ[STAND_INS] = "1"
        return ["CPU:1", "CPU:2"], "none, so two virtual CPUs stand in. This tests no hardware."
    if len(gpus) == 1:
        halves = [tf.config.LogicalDeviceConfiguration(memory_limit=1024)] * 2
        tf.config.set_logical_device_configuration(gpus[0], halves)
    tf.config.list_logical_devices()  # A plug-in's devices have no details until they have started.
    names = [tf.config.experimental.get_device_details(gpu).get("device_name") for gpu in gpus]
    build = tf.sysconfig.get_build_info()
    text = f"{names}, CUDA {build.get('cuda_version')}, cuDNN {build.get('cudnn_version')}"
    if len(gpus) == 1:
        text += ". One GPU is divided in two, so this does not test NCCL."
    return [f"GPU:{index}" for index in range(max(len(gpus), 2))], text


def trained(strategy: tf.distribute.Strategy, check: _Check, batch: int) -> np.ndarray:
    """Returns the weights and the loss after a full batch and a last one of a single row."""
    keras.utils.set_random_seed(0)
    x = 4 * np.random.random((batch + 1, *check.row)).astype("float32")
    y = np.random.random((batch + 1, 1)).astype("float32")
    with strategy.scope():
        head = [layers.Flatten(), layers.Dense(1, "sigmoid")]
        model = keras.Sequential([keras.Input(check.row), *check.hidden(), *head])
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), check.loss, jit_compile=False)
    losses = model.fit(x, y, batch, shuffle=False, verbose=0).history["loss"]
    return np.concatenate([np.ravel(array) for array in (*model.get_weights(), losses)])


def compare(gpu_names: list[str], check: _Check) -> tuple[str, bool]:
    strategy = strategies.MirroredStrategy(gpu_names, shard_optimizer=check.sharded)
    batch = 2 * len(gpu_names) + 1
    alone = trained(tf.distribute.get_strategy(), check, batch)
    gap = float(np.abs(trained(strategy, check, batch) - alone).max())
    return f"differs from one GPU by {gap:.1e} at most", not gap <= _TOLERANCE


def milliseconds_a_step(strategy: tf.distribute.Strategy) -> float:
    batch, ends = 64 * int(strategy.num_replicas_in_sync), []
    with strategy.scope():
        model = keras.Sequential([keras.Input((512,)), *(layers.Dense(512) for _ in range(3))])
        model.compile("adam", "mse", jit_compile=False)
    rows = tf.random.uniform([batch, 512])
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: ends.append((float(logs["loss"]), time.perf_counter()))
    )
    model.fit(tf.data.Dataset.from_tensors((rows, rows)).repeat(40), callbacks=[clock], verbose=0)
    return 1000 * statistics.median(np.diff([end for _, end in ends[10:]]))


def time_steps(gpu_names: list[str]) -> tuple[str, bool]:
    ours = milliseconds_a_step(strategies.MirroredStrategy(gpu_names))
    stock = milliseconds_a_step(tf.distribute.MirroredStrategy(gpu_names))
    return f"{ours:.1f} ms a step of fit; tf.distribute.MirroredStrategy: {stock:.1f} ms", False


def _tried(topic: str, test: Callable[..., tuple[str, bool]], *arguments: Any) -> _Finding:
    print(f"tfdist: the GPU check got as far as: {topic}", file=sys.stderr, flush=True)
    try:
        return topic, *test(*arguments)
    except Exception as error:  # The other checks still tell something.
        return topic, f"{type(error).__name__}: {str(error).strip()[-1000:]}", True


def examine() -> Iterator[_Finding]:
    gpu_names, text = choose_gpus()
    tf.config.experimental.enable_tensor_float_32_execution(False)  # It rounds to ten bits.
    yield "GPUs", text, False
    hint = strategies.MirroredStrategy(gpu_names).extended._communicator.algorithm.hint
    yield (
        "sums",
        "over NCCL" if hint == "nccl" and "GPU" in gpu_names[0] else "over the ring",
        False,
    )
    for topic, check in _CHECKS.items():
        yield _tried(topic, compare, gpu_names, check)
    yield _tried("speed", time_steps, gpu_names)


if __name__ == "__main__":
    print(json.dumps(list(examine())))
