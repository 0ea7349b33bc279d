"""The update of a large model, a window of variables at a time. Only workers take that way."""

import contextlib
import os
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from cases import needs_workers
from cases.keras_cases import BATCH, WIDTH, batches, compiled, flat, prefixed, regression, train
from cases.shard_cases import adam, sharding
from cases.strategy_cases import ancestors
from strategies.optimization import windows


def uses_windows(strategy):
    workers = getattr(strategy, "num_workers", 1)
    return 1 < workers == strategy.num_replicas_in_sync and not os.environ.get("TFDIST_TEST_GPU")


@contextlib.contextmanager
def small_windows(strategy, threads=1, expected=True):
    """Makes each layer of a small model a window, and checks whether one was then used."""
    with (
        mock.patch.object(windows, "_limit", return_value=200),
        mock.patch.object(windows, "in_turn", wraps=windows.in_turn) as in_turn,
        mock.patch.dict(os.environ, TF_NUM_INTEROP_THREADS=str(threads)),
    ):
        yield
    has_windows = any(len(call.args[1]) > 1 for call in in_turn.call_args_list)
    assert has_windows == (expected and uses_windows(strategy))


def stack(*middle):
    first, second, last = layers.Dense(8, "tanh"), layers.Dense(8, "tanh"), layers.Dense(1)
    return keras.Sequential([keras.Input((WIDTH,)), first, *middle, second, last])


def case_window_waits_for_an_earlier_update(strategy):
    """With two threads, one window is computed while the one before it travels."""
    functions = (tf.sin, tf.cos, tf.tanh)

    def step_with(strategy, threads):
        with strategy.scope():
            weights = [tf.Variable(tf.ones(8 << 20)) for _ in functions]  # A window each.
            optimizer = keras.optimizers.SGD(0.1, momentum=0.5)

        def update():
            grads = [f(w) for f, w in zip(functions, weights, strict=True)]
            optimizer.apply([grad / strategy.num_replicas_in_sync for grad in grads], weights)

        step = tf.function(lambda: strategy.run(update))
        threads_given = mock.patch.dict(os.environ, TF_NUM_INTEROP_THREADS=str(threads))
        with threads_given:
            step()
        sums_before = {
            op.type: sum(
                each.type == "PyFunc" and "gradient" in each.name for each in ancestors(op)
            )
            for op in step.get_concrete_function().graph.get_operations()
            if op.type in ("Sin", "Cos", "Tanh")
        }
        lag = threads if uses_windows(strategy) else 3
        expected = {"Tanh": 0, "Cos": max(2 - lag, 0), "Sin": 3 - lag}
        assert sums_before == expected, sums_before
        return [weight.numpy()[[0, -1]] for weight in weights]

    return {"weights": [step_with(strategy, 1), step_with(sharding(strategy), 2)]}


def case_window_fit(strategy):
    """Metrics travel with the first window, and batch norm exchanges in the backward pass."""

    def fit(strategy, threads, rows):
        def build():
            return stack(layers.BatchNormalization(synchronized=True))

        with small_windows(strategy, threads):
            model = compiled(strategy, build, adam, metrics=lambda: ["mae"])
            return train(model, *regression(rows), epochs=1)

    return fit(strategy, 1, 29) | prefixed("sharded", fit(sharding(strategy), 2, 24))


def case_window_gives_way_to_the_chiefs_backup(strategy):
    """All workers trace the step again without windows, also those that were given no backup."""
    model = compiled(strategy, stack, adam)
    with small_windows(strategy):
        train(model, *regression(), epochs=1)
    windowed = model.train_function
    backup = keras.callbacks.BackupAndRestore(os.path.join(os.environ["CASE_DIR"], "backup"))
    callbacks = [backup] if getattr(strategy, "is_chief", True) else []
    with small_windows(strategy, expected=False):
        result = train(model, *regression(), epochs=1, callbacks=callbacks)
    assert model.train_function is not windowed or not uses_windows(strategy)
    return result


def fit_stack(strategy, optimizer, expected=True, **options):
    with small_windows(strategy, expected=expected):
        model = compiled(strategy, stack, optimizer, metrics=lambda: ["mae"], **options)
        return train(model, *regression(), epochs=1)


def case_window_under_xla(strategy):
    sharded = fit_stack(sharding(strategy), adam, jit_compile=True)
    return fit_stack(strategy, adam, jit_compile=True) | prefixed("sharded", sharded)


def case_window_settings(strategy):
    """Trains with settings that change the windows or rule them out. One process has none."""
    if strategy.num_replicas_in_sync > 1:
        needs_workers(strategy)

    def nadam(**settings):
        return lambda: keras.optimizers.Nadam(0.01, epsilon=1e-3, **settings)

    def scaled():
        return keras.optimizers.LossScaleOptimizer(adam())

    results = {
        "loop": fit_stack(strategy, nadam(use_ema=True), steps_per_execution=2),
        "accumulated": fit_stack(strategy, nadam(gradient_accumulation_steps=2)),
        "clipped": fit_stack(strategy, nadam(global_clipnorm=0.1), expected=False),
        "scaled": fit_stack(strategy, scaled, expected=False),
        "sharded scaled": fit_stack(sharding(strategy), scaled),
    }
    return {f"{name}/{key}": v for name, result in results.items() for key, v in result.items()}


def case_window_loop(strategy):
    """Sparse gradients, a backward pass that reads variables, and an update inside a branch."""
    rng = np.random.default_rng(0)
    data = batches(rng.integers(0, 20, (2 * BATCH, WIDTH)), regression(2 * BATCH)[1])

    def loop(strategy, in_branch):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            embed, optimizer = layers.Embedding(20, 4), adam()
            parts = [stack(), stack()]
            embed.build()
            variables = [v for part in (embed, *parts) for v in part.trainable_variables]
            optimizer.build(variables)

        def update(ids, y):
            with tf.GradientTape() as tape:
                x = tf.reduce_sum(embed(ids), 2)
                x = parts[1](x * tf.recompute_grad(parts[0].call)(x))
                loss = tf.nn.compute_average_loss(tf.square(x - y))
            grads = tape.gradient(loss, variables)
            if in_branch:
                tf.cond(optimizer.iterations >= 0, lambda: apply(grads), lambda: None)
            else:
                apply(grads)

        def apply(grads):
            optimizer.apply(grads, variables)

        step = tf.function(lambda batch: strategy.run(update, batch))
        with small_windows(strategy):
            for batch in strategy.experimental_distribute_dataset(data):
                step(batch)
        return flat(variables)

    return {
        "weights": [loop(strategy, True), loop(strategy, False), loop(sharding(strategy), False)]
    }


def case_window_ends_between_a_bias_and_its_kernel(strategy):
    """With oneDNN, one operation computes both gradients of a convolution."""

    def build():
        convolutions = [layers.Conv2D(8, 2, padding="same", activation="tanh") for _ in range(2)]
        image = [keras.Input((WIDTH,)), layers.Reshape((2, 3, 1))]
        return keras.Sequential([*image, *convolutions, layers.Flatten(), layers.Dense(1)])

    with small_windows(strategy):
        return train(compiled(strategy, build), *regression(), epochs=1)
