"""Ordinary programs in which the workers are not told quite the same thing.

None is about rows, so none has a short last batch, whose trace would double its time.
"""

import contextlib
import os
import shutil
import time
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from cases.keras_cases import (
    BATCH,
    batches,
    compiled,
    flat,
    mlp,
    own_path,
    prefixed,
    regression,
    sgd,
    train,
)
from partitioning.view_harness import warnings
from strategies.variables import agreement

Lambda = keras.callbacks.LambdaCallback


def place(strategy):
    """This worker's index, and the last one's."""
    return getattr(strategy, "worker_index", 0), getattr(strategy, "num_workers", 1) - 1


def on_chief(strategy, *callbacks):
    return list(callbacks) if place(strategy)[0] == 0 else []


def adam():
    return keras.optimizers.Adam(0.01)


def case_weights_set_by_the_chief(strategy):
    """Before each call, and between epochs. There is one warning, which names the first."""
    (index, last), (x, y) = place(strategy), regression(24)
    model = compiled(strategy, optimizer=adam)

    def shift(*_):
        if index == 0:
            model.set_weights([weight + 0.1 for weight in model.get_weights()])

    with warnings() as messages:
        shift()
        result = {"loss before": model.evaluate(x, y, verbose=0)}
        shift()
        result["guesses"] = model.predict(x, verbose=0)
        shift()
        result |= train(model, x, y, callbacks=[Lambda(on_epoch_end=shift)])
    assert len(messages) == (last > 0), messages
    assert all(repr(model.weights[0].path) in message for message in messages)
    return result


def case_rates_set_by_the_chief(strategy):
    result = {}
    for count in (1, 2):
        model = compiled(strategy, steps_per_execution=count)

        def by_step(step, logs, optimizer=model.optimizer):
            optimizer.learning_rate = optimizer.learning_rate * 0.8

        schedule = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate + 0.01)
        hooks = Lambda(on_train_batch_begin=by_step, on_train_batch_end=by_step)
        with warnings() as messages:
            logs = train(model, *regression(48), callbacks=on_chief(strategy, schedule, hooks))
        assert not messages, messages
        result |= prefixed(
            count, {"weights": logs["weights"], "rate": model.optimizer.learning_rate}
        )
    return result


def case_different_optimizers_are_refused(strategy):
    index, last = place(strategy)
    schedule = keras.optimizers.schedules.CosineDecay
    for make, name in (
        (lambda: sgd(clipnorm=1.0 + index), "clipnorm is 1.0 on worker 0 and 2.0 on worker 1"),
        (lambda: keras.optimizers.SGD(schedule(0.1, 9 + index)), "learning_rate.decay_steps"),
    ):
        with np.testing.assert_raises_regex(ValueError, name) if last else contextlib.nullcontext():
            train(compiled(strategy, optimizer=make), *regression(12), epochs=1)


def case_one_worker_stops_training(strategy):
    """In the middle of an epoch, at its last step, or between epochs. All may stop, too."""
    (index, last), data = place(strategy), regression(48)
    endless = batches(*data).repeat()
    result, models = {}, {n: compiled(strategy, steps_per_execution=n) for n in (1, 2)}
    for name, stop_at, count, everyone, given in (
        ("middle", 1, 1, False, {}),
        ("last step", 3, 1, False, {}),
        ("everyone", 1, 1, True, {}),
        ("several a call", 1, 2, False, {}),
        ("endless", 2, 1, False, {"steps_per_epoch": 5}),
    ):
        model, ends = models[count], []

        def stop(step, logs, model=model, ends=ends, stop_at=stop_at, everyone=everyone):
            ends.append(step)
            model.stop_training = step == stop_at and (everyone or index == last)

        logs = train(
            model,
            *([endless] if given else data),
            callbacks=[Lambda(on_train_batch_end=stop)],
            validation_data=data,
            **given,
        )
        result |= prefixed(name, {**logs, "ends": ends})
    return result


def case_early_stopping_on_the_chief(strategy):
    x, y = regression(24)
    stop = keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True)
    model, callbacks = compiled(strategy), on_chief(strategy, stop)
    result = train(model, x, y, epochs=6, validation_data=(x, -y), callbacks=callbacks)
    assert len(result["loss"]) < 6
    return {**result, "test": model.evaluate(x, y, verbose=0)}


def case_chief_predicts_and_evaluates_in_a_callback(strategy):
    """It does so just before a call that all workers make, and does not wait long."""
    (x, y), seen = regression(24), {}
    model = compiled(strategy, metrics=lambda: ["mae"])

    def alone(epoch, logs):
        seen[f"guesses {epoch}"] = model.predict(x[:5], verbose=0)
        seen[f"scores {epoch}"] = model.evaluate(batches(x, -y), verbose=0)

    def together(epoch, logs):
        seen[f"all {epoch}"] = model.predict(x, verbose=0)

    chiefs = on_chief(
        strategy, Lambda(on_train_begin=lambda logs: alone(-1, logs), on_epoch_end=alone)
    )
    start = time.monotonic()
    result = train(model, x, y, callbacks=[*chiefs, Lambda(on_epoch_end=together)])
    assert time.monotonic() - start < 60
    chiefs_view = strategy.broadcast_object(seen) if place(strategy)[1] else seen
    return {**result, **dict(sorted({**chiefs_view, **seen}.items()))}


def case_backups_of_different_steps(strategy):
    """Each worker has its own folder, and the last has got furthest in the same epoch."""
    (index, last), data = place(strategy), regression(60)
    folder, early = own_path("backup"), own_path("early")

    def fit(*extra):
        stack = lambda: keras.Sequential([mlp(), layers.Dense(1)])  # noqa: E731
        model = compiled(strategy, stack, lambda: sgd(gradient_accumulation_steps=3))
        backup = keras.callbacks.BackupAndRestore(folder, save_freq=2)
        return train(model, *data, callbacks=[backup, *extra])

    def interrupt(step, logs):
        if step == 1:
            shutil.copytree(folder, early)
        if step == 3:
            raise InterruptedError

    if strategy is tf.distribute.get_strategy():
        return fit()  # With a stop, plain Keras would train some batches twice.
    with contextlib.suppress(InterruptedError):
        fit(Lambda(on_train_batch_end=interrupt))
    if index != last:
        shutil.rmtree(folder)
        os.rename(early, folder)
    return fit()


def case_loaded_outside_compiled_inside(strategy):
    """With a new optimizer, or with the one that was loaded, which keeps its state."""
    data, path = regression(24), own_path("model.keras")
    plain = compiled(tf.distribute.get_strategy(), optimizer=adam)
    train(plain, *data, epochs=1)
    plain.save(path)
    result = {}
    for name in ("new", "loaded"):
        model = keras.saving.load_model(path)
        model.predict(data[0], verbose=0)
        with strategy.scope():
            model.compile(sgd() if name == "new" else model.optimizer, "mse")
        result |= prefixed(
            name, {**train(model, *data), "guesses": model.predict(data[0], verbose=0)}
        )
    return result


def case_weights_added_later(strategy):
    model = compiled(strategy)
    for layer in model.layers:
        layer.enable_lora(2)
    model.train_on_batch(*regression(BATCH))
    return train(model, *regression(24))


def case_optimizers_made_outside(strategy):
    if not hasattr(keras.optimizers, "MultiOptimizer"):
        return {}  # It is new in Keras 3.16.
    fast, slow = adam(), sgd()
    result = {}
    for name, choice in (
        ("map", keras.optimizers.OptimizerMap(sgd(momentum=0.5), {".*bias": adam()})),
        ("function", lambda variable: fast if "bias" in variable.path else slow),
    ):
        optimizer = keras.optimizers.MultiOptimizer(choice)
        model = compiled(strategy, optimizer=lambda optimizer=optimizer: optimizer)
        result |= prefixed(name, train(model, *regression(24)))
    return result


def case_folds_with_clear_session(strategy):
    x, y = regression(24)
    scores = []
    with strategy.scope():
        for held in np.array_split(np.arange(len(x)), 2):
            keras.backend.clear_session()
            keras.utils.set_random_seed(0)
            model = mlp()
            model.compile(sgd(), "mse")
            assert model.distribute_strategy is strategy
            train(model, np.delete(x, held, 0), np.delete(y, held, 0))
            scores.append(model.evaluate(x[held], y[held], verbose=0))
    assert not tf.distribute.has_strategy()
    return {"scores": scores}


def case_fit_outside_the_strategy_warns(strategy):
    from strategies.keras_support.fit import calls

    calls._warn_of_training_alone.cache_clear()
    with warnings() as messages:
        train(compiled(tf.distribute.get_strategy()), *regression(12), epochs=1)
        train(compiled(tf.distribute.get_strategy()), *regression(12), epochs=1)
    assert len(messages) == (place(strategy)[1] > 0), messages


def case_seeded_replicas_draw_different_numbers(strategy):
    count = strategy.num_replicas_in_sync

    def draws(mode, seed):
        keras.utils.set_random_seed(0)
        draw = lambda: tf.random.normal([4], seed=seed)  # noqa: E731
        return mode(lambda: strategy.gather(strategy.run(draw), 0))().numpy()

    for mode in (tf.function, lambda function: function):
        for seed in (None, 5):
            first = draws(mode, seed)
            assert len(set(first.tolist())) == 4 * count
            np.testing.assert_array_equal(first, draws(mode, seed))


def case_drift_in_a_custom_loop(strategy):
    """At the first step, or a little after it begins. A last digit that differs is corrected."""
    index, last = place(strategy)
    for mode, begins, change in (
        (tf.function, 0, 0.1),
        (tf.function, 5, 0.1),
        (lambda f: f, 0, 0.1),
        (tf.function, 0, 1e-6),
    ):
        with strategy.scope():
            weight, optimizer = keras.Variable(np.ones(3, "float32"), name="drifting"), sgd()

        def update(optimizer=optimizer, weight=weight):
            optimizer.apply([tf.zeros(3)], [weight])

        step = mode(lambda update=update: strategy.run(update))
        fails = last and change > 1e-3
        with (
            np.testing.assert_raises_regex(ValueError, "drifting' differs")
            if fails
            else contextlib.nullcontext()
        ):
            for number in range(begins * 20 + 1):
                if number == begins and index == last:
                    weight.assign_add(np.full(3, change, "float32"))
                step()
        if last:
            assert np.ptp(strategy.all_gather_object(flat([weight]))) == 0


def case_a_large_table_is_compared_only_after_other_code_has_used_it(strategy):
    def build():
        table = keras.layers.Embedding(1 << 20, 1)
        return keras.Sequential([keras.Input((1,), dtype="int32"), table, keras.layers.Flatten()])

    model, ids = compiled(strategy, build), np.arange(12)[:, None]
    table, passes = model.weights[0].value, []
    double = tf.function(lambda: table.assign(2 * table))
    double()

    def edit(epoch, logs):
        passes.append(sum(call.args[0] is table for call in digest.call_args_list))
        if getattr(strategy, "is_chief", True) and epoch in (2, 4):
            double() if epoch == 2 else table.assign_add(tf.ones(table.shape))

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=edit)]
    with (
        mock.patch("strategies.variables.agreement.digest", wraps=agreement.digest) as digest,
        mock.patch("strategies.variables.large.TIME_FOR_EACH_CHECK", 1e9),
    ):
        result = train(model, ids, ids / 12, epochs=6, callbacks=callbacks)
    if getattr(strategy, "num_workers", 1) > 1:
        assert passes[1] == passes[2] < passes[3], passes
    return result
