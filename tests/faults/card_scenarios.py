"""Workers whose virtual CPUs stand in for cards: `card_scenarios.py NAME JSON_ARGUMENTS`."""

import json
import os
import signal
import sys
import time

import keras
import numpy as np
import tensorflow as tf
from fault_scenarios import ME, make_step, mark_fault, must_raise, publish, use_cpus

import strategies


def join(cards, **options):
    os.environ["TFDIST_CPUS_AS_GPUS"] = "1"
    use_cpus(1 + cards)
    return strategies.MultiWorkerMirroredStrategy(**options)


def divides(cards):
    strategy = join(cards[ME])
    make_step(strategy, traced=True)
    again = strategies.MultiWorkerMirroredStrategy()
    assert strategy.extended._communicator.has_device_collectives
    assert again.extended.worker_devices == strategy.extended.worker_devices
    publish(f"cards-{ME}", [name[-5:] for name in strategy.extended.worker_devices])


def lost_in_a_device_collective(fault, seconds=None):
    """Worker 1 passes the comparison of shapes, and is lost while worker 0 waits on its card."""
    patient = join(2)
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


def compressed():
    """Each worker's gradient is beyond float16's range, and needs more bits than it has."""
    strategy = join(2, compression="fp16")
    exact = np.float32([3e6, 1e6 + 1, -2.5e5])
    with strategy.scope():
        weight, optimizer = keras.Variable(np.zeros(3, "float32")), keras.optimizers.SGD(1.0)
        optimizer.build([weight])
    arguments = [tf.constant(exact)], [weight]
    tf.function(lambda: strategy.run(optimizer.apply, arguments), autograph=False)()
    launched = strategy.extended._communicator._ring._functions
    assert tf.float16 in [dtype for _, _, dtype in launched]
    np.testing.assert_allclose(weight.numpy(), -2 * exact, rtol=1e-3)
    assert weight.numpy()[1] != -2 * exact[1]


def fits():
    """The unseeded shuffle makes worker 1 drop what it has prefetched, for the chief's batch."""
    strategy = join(2)
    x = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")
    rows = tf.data.Dataset.from_tensor_slices((x, x[:, :1]))
    feeds = [rows.batch(10), rows.take(31).batch(16), rows.shuffle(32).batch(32)]
    results = []
    for each in (strategy, tf.distribute.get_strategy()):
        with each.scope():
            layer = keras.layers.Dense(1, kernel_initializer="ones")
            model = keras.Sequential([keras.Input((3,)), layer])
            model.compile("sgd", "mse")
        for feed in feeds:
            model.fit(feed, epochs=2, verbose=0, shuffle=False)
        results.append(model.predict(x, batch_size=10, verbose=0))
    np.testing.assert_allclose(*results, atol=1e-5)
    numbers = strategy.experimental_distribute_dataset(tf.data.Dataset.range(9).shuffle(9).batch(4))
    seen = [strategy.gather(batch, 0) for batch in numbers.prefetch_to_devices()]
    assert sorted(np.concatenate(seen)) == list(range(9))


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
