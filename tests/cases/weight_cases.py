"""`shard_weights=True`, with every variable sharded however small it is.

Few of these cases have a short last batch, as its trace doubles their time.
"""

import os
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from cases import needs_workers
from cases.keras_cases import WIDTH, compiled, flat, prefixed, regression, train
from cases.shard_cases import adam, path, state
from strategies.placement.dealt import Dealt

WORDS = 23


def sharding(strategy):
    """A strategy on the same devices that shards. One device stays as it is."""
    if strategy.num_replicas_in_sync == 1:
        return strategy
    with mock.patch.dict(os.environ, TFDIST_SHARD_FROM="0"):
        return type(strategy)(devices=strategy.extended.worker_devices, shard_weights=True)


def small_pieces():
    return mock.patch("strategies.variables.sharded_weight._PIECE_BYTES", 64)


def penalised():
    return layers.Dense(7, "tanh", kernel_regularizer="l2", kernel_constraint="max_norm")


def network():
    middle = [layers.BatchNormalization(), layers.Dropout(0.2)]
    return keras.Sequential([keras.Input((WIDTH,)), penalised(), *middle, layers.Dense(1)])


def words(rows=24):
    """Skewed ids, and a number for each row."""
    return np.random.default_rng(0).zipf(1.3, (rows, 3)) % WORDS, regression(rows)[1]


def table():
    ids = keras.Input((3,), dtype="int32")
    return keras.Model(ids, layers.Dense(1)(layers.Flatten()(layers.Embedding(WORDS, 4)(ids))))


class Tied(keras.Model):
    def __init__(self):
        super().__init__()
        self.words, self.frozen = layers.Embedding(WORDS, 4), layers.Dense(4, trainable=False)
        self.adapted = layers.Dense(4, lora_rank=2)

    def call(self, ids):
        hidden = self.adapted(self.frozen(keras.ops.mean(self.words(ids), 1)))
        return keras.ops.matmul(hidden, keras.ops.transpose(self.words.embeddings))[:, :1]


def case_layers_with_clipping_and_averages(strategy):
    def optimizer():
        return keras.optimizers.AdamW(0.01, epsilon=1e-3, global_clipnorm=0.5, use_ema=True)

    model, (x, y) = compiled(sharding(strategy), network, optimizer), regression(29)
    result = train(model, x, y)
    if strategy.num_replicas_in_sync > 1:
        for variable in (model.weights[0], model.optimizer.variables[2]):
            held = [np.size(part.value()) for part in variable.value.shards.values]
            assert max(held) <= 1.125 * -(-WIDTH * 7 // int(strategy.num_replicas_in_sync)), held
    return {**result, "state": state(model), "guess": model.predict(x, verbose=0)}


def case_a_rule_that_needs_whole_variables(strategy):
    def optimizer():
        inner = keras.optimizers.Lamb(0.01, clipnorm=0.5, gradient_accumulation_steps=2)
        return keras.optimizers.LossScaleOptimizer(inner)

    def build():
        return keras.Sequential(
            [keras.Input((WIDTH,)), penalised(), layers.Dense(1, use_bias=False)]
        )

    return train(compiled(sharding(strategy), build, optimizer), *regression(24))


def case_a_table_is_never_gathered(strategy):
    model = compiled(sharding(strategy), table, lambda: keras.optimizers.Adagrad(0.1))
    with mock.patch.object(Dealt, "gather_any", autospec=True, side_effect=Dealt.gather_any) as spy:
        result = train(model, *words(29))
    assert (WORDS, 4) not in {call.args[0].layout.shape for call in spy.call_args_list}
    assert spy.called == (strategy.num_replicas_in_sync > 1)
    return result


def case_the_first_and_last_kernels_are_gathered_once(strategy):
    def build():
        dense = [layers.Dense(units, "tanh", use_bias=False) for units in (5, 6, 1)]
        return keras.Sequential([keras.Input((WIDTH,)), *dense])

    model = compiled(sharding(strategy), build)
    with mock.patch.object(Dealt, "gather_any", autospec=True, side_effect=Dealt.gather_any) as spy:
        model.train_on_batch(*regression(12))
    if strategy.num_replicas_in_sync > 1:
        gathers = [call.args[0] for call in spy.call_args_list]
        assert [each.layout.shape[1] for each in gathers if not each.replica.index] == [5, 6, 1, 6]
    return {"weights": flat(model.get_weights())}


def case_tied_frozen_and_adapted_weights(strategy):
    def build():
        model = Tied()
        model(words(2)[0])
        return model

    return train(compiled(sharding(strategy), build, adam), *words())


def case_initial_values_come_in_pieces(strategy):
    keras.utils.set_random_seed(0)
    names = ("glorot_uniform", "he_normal", "random_normal", "ones", "orthogonal")
    with sharding(strategy).scope(), small_pieces():
        made = [
            keras.Variable(keras.initializers.get(name), (WORDS, 3), dtype)
            for name in names
            for dtype in ("float32", "float64")
        ]
        return {"values": flat(made)}


def case_files_are_plain_and_load_in_pieces(strategy):
    sharded = sharding(strategy)
    model = compiled(sharded, table, adam)
    result = train(model, *words(), epochs=1)
    with small_pieces():
        model.save(path("model.keras"))
        model.save_weights(path("model.weights.h5"))
        tf.train.Checkpoint(model).write(path("checkpoint"))
        with sharded.scope():
            result["loaded"] = state(keras.saving.load_model(path("model.keras")))
        for name, each in (("plain", tf.distribute.get_strategy()), ("sharded", sharded)):
            fresh = compiled(each, table, adam)
            fresh.optimizer.build(fresh.trainable_variables)
            tf.train.Checkpoint(fresh).read(path("checkpoint")).assert_existing_objects_matched()
            result[f"{name} checkpoint"] = state(fresh)
            fresh.set_weights([0 * weight for weight in fresh.get_weights()])
            fresh.load_weights(path("model.weights.h5"))
            result[f"{name} weights"] = state(fresh)
    result["plain"] = state(keras.saving.load_model(path("model.keras")))
    return result | prefixed("on", train(fresh, *words(), epochs=1))


def case_a_fit_resumes_from_its_backup(strategy):
    def fit(stops):
        def stop(epoch, logs):
            assert not (stops and epoch == 2), "stopped"

        backup = keras.callbacks.BackupAndRestore(path("backup"))
        callbacks = [backup, keras.callbacks.LambdaCallback(on_epoch_begin=stop)]
        model = compiled(sharding(strategy), table, adam)
        return train(model, *words(), epochs=3, callbacks=callbacks)

    with pytest.raises(AssertionError, match="stopped"):
        fit(stops=True)
    return fit(stops=False)


def case_backups_go_by_the_clock(strategy):
    if strategy.num_replicas_in_sync == 1:
        return
    needs_workers(strategy)
    seen = []

    def look(batch, logs):
        seen.append(os.path.exists(path("backup/latest.weights.h5")))

    callbacks = [
        keras.callbacks.BackupAndRestore(path("backup")),
        keras.callbacks.LambdaCallback(on_train_batch_begin=look),
    ]
    model = compiled(sharding(strategy), table, adam)
    with mock.patch("strategies.keras_support.resume.clock._SHARE", 1):
        train(model, *words(120), epochs=1, callbacks=callbacks)
    assert seen[-1] and not seen[0], seen


def case_a_lone_read_or_save_is_refused(strategy):
    if strategy.num_replicas_in_sync == 1:
        return
    needs_workers(strategy)
    model = compiled(sharding(strategy), table, adam)
    for alone in (model.get_weights, lambda: model.save(path("lone.keras"))):
        if strategy.is_chief:
            with pytest.raises(RuntimeError, match="Make this call on every worker"):
                alone()
        strategy.barrier()
    assert not os.listdir(os.environ["CASE_DIR"])


def case_a_penalty_on_the_gradients_of_a_table_and_a_kernel(strategy):
    sharded = sharding(strategy)
    with sharded.scope():
        weights = [
            tf.Variable(tf.sin(tf.reshape(tf.range(n * 4.0), [n, 4]))) for n in (WORDS, 4, 3)
        ]

    def step(ids):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                loss = tf.reduce_sum(tf.sin(tf.gather(weights[0], ids) @ weights[1]))
            slopes = inner.gradient(loss, weights, unconnected_gradients="zero")
            penalty = tf.add_n([tf.reduce_sum(tf.sin(tf.convert_to_tensor(g))) for g in slopes])
        return list(map(tf.convert_to_tensor, outer.gradient(penalty, weights[:2])))

    return {"gradients": flat(getattr(sharded, "function", tf.function)(step)(words(7)[0]))}


def case_averages_that_a_callback_swaps_in(strategy):
    def optimizer():
        return keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.5)

    model, (x, y) = compiled(sharding(strategy), optimizer=optimizer), regression(24)
    swap = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)
    return train(model, x, y, validation_data=(x, y), callbacks=[swap])


def case_eager_steps_between_traced_ones(strategy):
    """An eager step leaves the optimizer's state whole, and a traced one works on its shards."""
    sharded, (x, y) = sharding(strategy), regression(12)
    model = compiled(sharded, optimizer=adam)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)

    step = getattr(sharded, "function", tf.function)(step)
    for eagerly in (False, True, False, False):
        tf.config.run_functions_eagerly(eagerly)
        try:
            step(x, y)
        finally:
            tf.config.run_functions_eagerly(False)
    return {"state": state(model)}


def case_a_layer_that_is_computed_again(strategy):
    class Recomputed(layers.Dense):
        def call(self, x):
            return keras.remat(super().call)(x)

    def build():
        return keras.Sequential([keras.Input((WIDTH,)), Recomputed(4, "tanh"), layers.Dense(1)])

    return train(compiled(sharding(strategy), build), *regression(12))


def case_convolutions_with_biases(strategy):
    """oneDNN joins each with its bias, whose exchange lies between the two."""

    def build():
        image = [keras.Input((WIDTH,)), layers.Reshape((2, 3, 1))]
        convolutions = [layers.Conv2D(4, 1, activation="tanh"), layers.Conv2D(1, (2, 3))]
        return keras.Sequential([*image, *convolutions, layers.Flatten()])

    return train(compiled(sharding(strategy), build), *regression(14), epochs=1)


def case_float8_scales(strategy):
    def build():
        dense = layers.Dense(1, use_bias=False, dtype="float8_from_float32")
        return keras.Sequential([keras.Input((WIDTH,)), dense])

    return train(compiled(sharding(strategy), build), *regression(12))


def case_a_table_under_xla(strategy):
    return train(compiled(sharding(strategy), table, adam, jit_compile=True), *words(24))


def case_tensorflows_moving_average(strategy):
    with sharding(strategy).scope():
        weight, averages = tf.Variable(tf.range(7.0)), tf.train.ExponentialMovingAverage(0.5)
        for _ in range(2):
            averages.apply([weight])
            weight.assign(weight * 3)
    return {"average": averages.average(weight).numpy()}


def case_a_lookup_that_is_placed_with_its_table(strategy):
    """On a GPU, the exchanges of `tf.nn.embedding_lookup` must still reach the host."""
    sharded = sharding(strategy)
    with sharded.scope():
        weight = tf.Variable(tf.sin(tf.reshape(tf.range(WORDS * 2.0), [WORDS, 2])))
    look_up = getattr(sharded, "function", tf.function)(
        lambda ids: tf.nn.embedding_lookup(weight, ids, max_norm=0.5)
    )
    return {"rows": look_up(words(7)[0])}


def case_a_lone_write_is_refused(strategy):
    if strategy.num_replicas_in_sync == 1:
        return
    needs_workers(strategy)
    for method in ("assign", "assign_add"):
        model = compiled(sharding(strategy), table, adam)
        if strategy.is_chief:
            getattr(model.weights[0].value, method)(tf.ones([WORDS, 4]))
        with pytest.raises(ValueError, match="load or assign it on every worker"):
            train(model, *words())
        with pytest.raises(ValueError, match="load or assign it on every worker"):
            model.get_weights()
        with pytest.raises((ValueError, tf.errors.AbortedError), match="assigned different values"):
            model.save(path("mixed.keras"))


def case_the_chief_loads_alone(strategy):
    def loaded(load):
        model = compiled(sharding(strategy), table, adam)
        if getattr(strategy, "is_chief", True):
            load(model)
        return model

    def load_weights(model):
        model.load_weights(path("start.weights.h5"))

    start = compiled(sharding(strategy), table, adam)
    start.set_weights([np.cos(weight) for weight in start.get_weights()])
    with small_pieces():
        start.save_weights(path("start.weights.h5"))
        prefix = tf.train.Checkpoint(w=start.weights[0].value).write(path("start"))
        loaded(load_weights).save(path("again.keras"))
        restored = loaded(lambda m: tf.train.Checkpoint(w=m.weights[0].value).read(prefix))
        model = loaded(load_weights)
        first = train(model, *words(), epochs=1)
        if getattr(strategy, "is_chief", True):
            tf.train.Checkpoint(w=model.weights[0].value).read(prefix)
        return {
            **first,
            "again": flat(model.get_weights()),
            "saved": flat(keras.saving.load_model(path("again.keras")).get_weights()),
            "restored": flat(restored.get_weights()),
            "guesses": loaded(load_weights).predict(words(5)[0], verbose=0),
        }


def case_a_lone_load_from_a_file_that_has_gone_is_refused(strategy):
    if strategy.num_replicas_in_sync == 1:
        return
    needs_workers(strategy)
    model = compiled(sharding(strategy), table, adam)
    model.save_weights(path("start.weights.h5"))
    train(model, *words(), epochs=1)
    if strategy.is_chief:
        model.load_weights(path("start.weights.h5"))
        os.remove(path("start.weights.h5"))
    with pytest.raises(ValueError, match="load or assign it on every worker"):
        model.evaluate(*words(), verbose=0)


def case_a_checkpoint_is_read_in_pieces_and_only_once(strategy):
    sharded, start, result = sharding(strategy), tf.sin(tf.range(WORDS * 4.0)), {}
    for name, each, most in (("sliced", sharded, 16), ("whole", tf.distribute.get_strategy(), 92)):
        with each.scope():
            saved = tf.Variable(start)
        with sharded.scope():
            fresh = tf.Variable(0 * start)
        with small_pieces():
            own = name if each is sharded else f"{name}-{os.getpid()}"
            prefix = tf.train.Checkpoint(weight=saved).write(path(own))
            with mock.patch.object(tf.raw_ops, "RestoreV2", wraps=tf.raw_ops.RestoreV2) as read:
                tf.train.Checkpoint(weight=fresh).read(prefix).assert_consumed()
        lengths = [int(c.kwargs["shape_and_slices"][0].split(",")[1]) for c in read.call_args_list]
        assert sharded is strategy or (sum(lengths) == 92 and most - 4 < max(lengths) <= most)
        result[name] = fresh.numpy()
    return result
