"""`shard_optimizer=True`, and the collectives that leave each replica a part."""

import os
import pickle
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from cases import needs_workers
from cases.keras_cases import WIDTH, compiled, flat, prefixed, regression, train
from cases.strategy_cases import ancestors, context, eager_and_traced, local, replica_id


def sharding(strategy):
    """A strategy on the same devices that shards. One device stays as it is."""
    if strategy.num_replicas_in_sync == 1:
        return strategy
    return type(strategy)(devices=strategy.extended.worker_devices, shard_optimizer=True)


def wide():
    """Its second kernel is exchanged by itself, and no number of replicas divides it."""
    sizes = (521, 509, 1)
    return keras.Sequential([keras.Input((WIDTH,)), *(keras.layers.Dense(n) for n in sizes)])


def adam():
    return keras.optimizers.AdamW(1e-3, epsilon=1e-3)


def state(model):
    return flat([*model.weights, *model.optimizer.variables])


def path(name):
    return os.path.join(os.environ["CASE_DIR"], name)


def case_sharded_fit_saves_whole_files(strategy):
    sharded, data = sharding(strategy), regression(24)
    model = compiled(sharded, wide, adam)
    result = train(model, *regression(29))
    model.save(path("model.keras"))
    model.save_weights(path("model.weights.h5"))
    tf.train.Checkpoint(optimizer=model.optimizer).write(path("optimizer"))
    result["plain"] = state(keras.saving.load_model(path("model.keras")))
    result["pickled"] = flat(pickle.loads(pickle.dumps(model.optimizer.variables[2].value)))

    with sharded.scope():
        loaded = keras.saving.load_model(path("model.keras"))
    result |= prefixed("loaded", train(loaded, *data, epochs=1))
    unsharded = compiled(strategy, wide, adam)
    unsharded.optimizer.build(unsharded.trainable_variables)
    unsharded.load_weights(path("model.weights.h5"))
    result["unsharded"] = state(unsharded)
    tf.train.Checkpoint(optimizer=loaded.optimizer).read(path("optimizer")).assert_consumed()
    return {**result, "restored": flat(loaded.optimizer.variables)}


def case_sharded_callbacks_save(strategy):
    model = compiled(sharding(strategy), optimizer=adam)
    callbacks = [
        keras.callbacks.ModelCheckpoint(path("{epoch}.keras")),
        keras.callbacks.BackupAndRestore(path("backup"), save_freq=3),
    ]
    result = train(model, *regression(), callbacks=callbacks)
    return {**result, "first": state(keras.saving.load_model(path("1.keras")))}


def case_one_thread_computes_before_it_exchanges(strategy):
    """With two, the first bucket leaves while the second is computed."""

    def step_with(strategy, threads):
        with strategy.scope():
            weights = [tf.Variable(tf.ones(2 << 20)) for _ in range(2)]  # A bucket each.
            optimizer = keras.optimizers.SGD(0.1, momentum=0.5)

        def update():
            grads = [f(w) for f, w in zip((tf.sin, tf.cos), weights, strict=True)]
            optimizer.apply([grad / strategy.num_replicas_in_sync for grad in grads], weights)

        step = tf.function(lambda: strategy.run(update))
        with mock.patch.dict(os.environ, TF_NUM_INTEROP_THREADS=str(threads)):
            step()
        ops = step.get_concrete_function().graph.get_operations()
        exchanges = [op for op in ops if op.type == "PyFunc" and "gradient" in op.name]
        if getattr(strategy, "num_workers", 1) > 1 and "CPU" in weights[0].device:
            assert ("Sin" in {op.type for op in ancestors(exchanges[0])}) == (threads == 1)
        return [weight.numpy()[[0, -1]] for weight in weights]

    strategies = (strategy, sharding(strategy))
    return {"weights": [step_with(each, threads) for each in strategies for threads in (1, 2)]}


def case_a_lone_save_of_shards_is_refused(strategy):
    if strategy.num_replicas_in_sync == 1:
        return
    needs_workers(strategy)
    model = compiled(sharding(strategy), optimizer=adam)
    model.optimizer.build(model.trainable_variables)
    if strategy.is_chief:
        with pytest.raises(RuntimeError, match="Save on every worker"):
            model.save(path("lone.keras"))
    strategy.barrier()
    assert not os.listdir(os.environ["CASE_DIR"])


def case_reduce_scatter_and_all_to_all(strategy):
    count = int(strategy.num_replicas_in_sync)
    if count == 1:
        return
    values = np.random.default_rng(0).normal(size=(count, 3, 2 * count + 1)).astype("float32")
    parts = np.array_split(np.arange(values.shape[2]), count)
    owner = np.concatenate([np.full(len(part), index) for index, part in enumerate(parts)])

    def step():
        x = tf.constant(values[replica_id()])
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            results = [context().reduce_scatter("MEAN", x, 1), context().all_to_all(x, 1, 0)]
            losses = [(replica_id() + 1.0) * tf.reduce_sum(result) for result in results]
        greatest = context().reduce_scatter("MAX", x, -1)
        return tf.constant(replica_id()), greatest, results, [tape.gradient(y, x) for y in losses]

    for outcome in eager_and_traced(lambda: local(strategy, strategy.run(step))):
        for index, greatest, (mean, received), (of_mean, of_received) in outcome:
            own = values[:, :, parts[index]]
            assert_allclose(greatest, own.max(0))
            assert_allclose(mean, own.mean(0), atol=1e-6)
            assert_allclose(received, np.concatenate(own))
            assert_allclose(of_mean, np.tile((owner + 1) / count, (3, 1)), 1e-6)
            assert_allclose(of_received, np.tile(owner + 1, (3, 1)))
