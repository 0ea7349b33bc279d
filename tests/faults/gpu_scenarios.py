"""Workers on the stand-in GPU: `gpu_scenarios.py NAME JSON_ARGUMENTS`."""

import json
import os
import signal
import sys
import time

import keras
import numpy as np
import tensorflow as tf
from fault_scenarios import ME, make_step, mark_fault, must_raise, publish

import strategies


def join(gpus, **options):
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus
    return strategies.MultiWorkerMirroredStrategy(**options)


def divides(gpus):
    strategy = join(gpus[ME])
    make_step(strategy, traced=True)
    again = strategies.MultiWorkerMirroredStrategy()
    assert strategy.extended._communicator.algorithm.hint == "nccl"
    assert again.extended.worker_devices == strategy.extended.worker_devices
    publish(f"gpus-{ME}", [gpu.name[-5:] for gpu in tf.config.get_visible_devices("GPU")])


def lost_while_nccl_starts():
    if ME == 1:
        os.environ["STAND_IN_DIES_IN_NCCL_START"] = "1"
        mark_fault()
    join("0,1")
    print("UNREACHABLE")


def lost_in_a_device_collective(fault, seconds=None):
    """Worker 1 passes the comparison of shapes, and is lost while worker 0 waits on its GPU."""
    patient = join("0,1")
    patient.barrier()
    strategy = strategies.MultiWorkerMirroredStrategy(timeout=seconds)

    def fail(is_time):
        if is_time and ME == 1:
            time.sleep(1)
            mark_fault()
            signal.raise_signal(getattr(signal, fault))  # It stops this thread before any other.
        return np.ones(3, "float32")

    def on_replica(is_time):
        context = tf.distribute.get_replica_context()
        first = context.all_reduce("SUM", tf.ones([3]))
        with tf.control_dependencies([first]):
            late = tf.numpy_function(fail, [is_time], tf.float32, stateful=False)
        return context.all_reduce("SUM", tf.ensure_shape(late, [3]))

    step = tf.function(lambda is_time: strategy.run(on_replica, (is_time,)), autograph=False)
    step.get_concrete_function(tf.constant(False))
    patient.barrier()
    np.testing.assert_array_equal(step(tf.constant(False)), [2, 2, 2])
    with must_raise():
        step(tf.constant(True))


def fits():
    """The unseeded shuffle makes worker 1 drop what it has prefetched, for the chief's batch."""
    strategy = join("0,1")
    x = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")
    rows = tf.data.Dataset.from_tensor_slices((x, x[:, :1]))
    feeds = [rows.batch(10), rows.take(31).batch(16), rows.shuffle(32).batch(32)]
    results = []
    for each in (strategy, tf.distribute.get_strategy()):
        with each.scope():
            layer = keras.layers.Dense(1, kernel_initializer="ones")
            model = keras.Sequential([keras.Input((3,)), layer])
            model.compile("sgd", "mse", jit_compile=False)
        for feed in feeds:
            model.fit(feed, epochs=2, verbose=0, shuffle=False)
        results.append(model.predict(x, batch_size=10, verbose=0))
    np.testing.assert_allclose(*results, atol=1e-5)
    numbers = strategy.experimental_distribute_dataset(tf.data.Dataset.range(9).shuffle(9).batch(4))
    seen = [strategy.gather(batch, 0) for batch in numbers.prefetch_to_devices()]
    assert sorted(np.concatenate(seen)) == list(range(9))


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
