"""Keras 2 programs. Importing `tf_keras` changes TensorFlow, so they get processes of their own."""

import copy
import functools
import os
from unittest import mock

import numpy as np
import tensorflow as tf
import tf_keras as keras
from tf_keras import layers

X = np.random.default_rng(0).normal(size=(29, 6)).astype("float32")
Y = (X @ np.linspace(-1, 1, 6)[:, None]).astype("float32")


def build(strategy, optimizer=None, middle=list, kind=keras.Sequential, loss="mse", **options):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = kind([keras.Input((6,)), layers.Dense(8, "tanh"), *middle(), layers.Dense(1)])
        optimizer = optimizer() if optimizer else keras.optimizers.SGD(0.05)
        model.compile(optimizer, loss, metrics=["mae"], **options)
    return model


def fit(model, *data, epochs=2, **options):
    if isinstance(data[0], np.ndarray):
        options["batch_size"] = 12
    history = model.fit(*data, epochs=epochs, shuffle=False, verbose=0, **options).history
    return {"weights": np.concatenate([w.ravel() for w in model.get_weights()]), **history}


def is_chief(strategy):
    return getattr(strategy, "is_chief", True)


def is_last(strategy):
    return getattr(strategy, "worker_index", 0) == getattr(strategy, "num_workers", 1) - 1


def case_fit_evaluate_and_predict_uneven(strategy):
    model, steps = build(strategy), []
    record = keras.callbacks.LambdaCallback(on_batch_end=lambda _, logs: steps.append(logs["loss"]))
    return {
        **fit(model, X, Y, validation_data=(X[:13], Y[:13]), callbacks=[record]),
        "steps": steps,
        "evaluated": model.evaluate(X, Y, batch_size=12, verbose=0),
        "predicted": model.predict(X[:25], batch_size=12, verbose=0),
        "on a batch": model.train_on_batch(X[:5], Y[:5]),
    }


def case_masks_weights_penalties_and_an_empty_replica(strategy):
    tokens = np.random.default_rng(1).integers(0, 4, (13, 5))
    tokens[:3, 1:], tokens[:, 0] = 0, 1
    keras.utils.set_random_seed(0)
    with strategy.scope():
        inputs = keras.Input((5,))
        embedded = layers.Embedding(4, 3, mask_zero=True)(inputs)
        words = layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l2")(embedded)
        pooled = layers.GlobalAveragePooling1D()(embedded)
        model = keras.Model(inputs, [words, layers.Dense(1)(pooled), layers.Dense(1)(pooled)])
        losses = [
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            keras.losses.Huber(reduction="sum"),
            lambda y, p: tf.reduce_mean(tf.square(y - p)),
        ]
        model.compile(keras.optimizers.legacy.Adam(0.01), losses, loss_weights=[1.0, 0.1, 0.5])
    weights = [np.abs(X[:13, :5]), np.abs(X[:13, 0]), None]
    result = fit(model, tokens, [tokens, Y[:13], Y[:13]], sample_weight=weights)
    return {key: result[key] for key in ("weights", "loss")}


def case_mixed_float16(strategy):
    """Rounding differs with the split, so this compares with float32 within half precision."""
    expected = fit(build(strategy), X, Y)["weights"]
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        for eagerly in (False, True):
            model = build(strategy, run_eagerly=eagerly)
            model.optimizer._loss_scale.current_loss_scale.assign(128.0)
            np.testing.assert_allclose(fit(model, X, Y)["weights"], expected, atol=5e-3)
        path = os.path.join(os.environ["CASE_DIR"], "mixed")
        model.save_weights(path)
        loaded = build(strategy)
        loaded.load_weights(path).expect_partial()
        np.testing.assert_array_equal(loaded(X), model(X))
    finally:
        keras.mixed_precision.set_global_policy("float32")
    return {}


def case_checkpoints_and_resuming_from_a_backup(strategy):
    folder = os.environ["CASE_DIR"]

    def callbacks():
        return [
            keras.callbacks.ModelCheckpoint(f"{folder}/ckpt", save_weights_only=True),
            keras.callbacks.ModelCheckpoint(f"{folder}/model.keras"),
            # As on machines that have no disk in common.
            keras.callbacks.BackupAndRestore(f"{folder}/backup-{is_chief(strategy)}"),
        ]

    def interrupt(epoch, logs):
        if epoch == 1:
            raise InterruptedError

    model = build(strategy, keras.optimizers.Adam)
    stop = keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)
    with np.testing.assert_raises(InterruptedError):
        fit(model, X, Y, callbacks=[*callbacks(), stop])
    result = fit(build(strategy, keras.optimizers.Adam), X, Y, epochs=3, callbacks=callbacks())
    assert len(result["loss"]) == 2
    return {**result, "saved": keras.models.load_model(f"{folder}/model.keras")(X)}


def case_custom_loop(strategy):
    model = build(strategy, keras.optimizers.Adam)
    with strategy.scope():
        mean = keras.metrics.Mean()

    def step(x, y):
        with tf.GradientTape() as tape:
            errors = keras.losses.mse(y, model(x))
            loss = tf.nn.compute_average_loss(errors, global_batch_size=12)
        model.optimizer.minimize(loss, model.trainable_variables, tape=tape)
        mean.update_state(errors)

    run = tf.function(lambda batch: strategy.run(step, batch))
    rows = tf.data.Dataset.from_tensor_slices((X, Y)).batch(12)
    for batch in strategy.experimental_distribute_dataset(rows):
        run(batch)
    copied = copy.deepcopy(mean)
    return {"weights": model.get_weights()[0], "mean": mean.result(), "copy": copied.result()}


def case_logs_of_a_custom_step(strategy):
    """Logs cover the whole batch, or ReduceLROnPlateau would act on some workers only."""

    class Model(keras.Sequential):
        @tf.function
        def train_step(self, data):
            return {**super().train_step(data), "extra": 0.0, "rows": tf.shape(data[0])[0]}

    plateau = keras.callbacks.ReduceLROnPlateau("mae", patience=1, min_delta=0.25)
    targets = Y[:24] * np.tile([[1]] * 6 + [[4]] * 6, (2, 1)).astype("float32")
    rows = tf.data.Dataset.from_tensor_slices((X[:24], targets)).batch(12)
    return fit(build(strategy, kind=Model), rows, epochs=4, callbacks=[plateau])


def case_compiled_steps_with_synchronized_norm(strategy):
    def middle():
        return [layers.BatchNormalization(synchronized=True)]

    model = build(strategy, middle=middle, jit_compile=True, steps_per_execution=2)
    return fit(model, X, Y)


def case_own_loss_batch_norm_and_dropout(strategy):
    def middle():
        images = [layers.Reshape((2, 2, 2)), layers.BatchNormalization(), layers.Reshape((4, 2))]
        rest = [layers.LSTM(3, dropout=0.2), layers.BatchNormalization(), layers.Dropout(0.3)]
        return images + rest

    def loss(truth, guess):
        return tf.sqrt(keras.losses.MeanSquaredError()(truth, guess - tf.reduce_mean(guess) / 2))

    return fit(build(strategy, middle=middle, loss=loss), X[:27], Y[:27])


def case_retrieval_of_tensorflow_recommenders(strategy):
    """Its negatives are the batch's other rows."""
    import tensorflow_recommenders as tfrs

    class Towers(tfrs.Model):
        def __init__(self):
            super().__init__()
            self.users, self.items = layers.Embedding(7, 4), layers.Embedding(9, 4)
            self.task = tfrs.tasks.Retrieval()

        def compute_loss(self, batch, training=False):
            return self.task(self.users(batch[0]), self.items(batch[1]))

    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = Towers()
        model.compile(keras.optimizers.Adagrad(0.1))
    ids = np.arange(29)
    return fit(model, tf.data.Dataset.from_tensor_slices((ids % 7, ids % 9)).batch(12))


def case_a_sharded_optimizer_is_refused(strategy):
    if strategy.num_replicas_in_sync > 1:
        with (
            mock.patch.object(strategy, "_shard_optimizer", True),
            np.testing.assert_raises_regex(ValueError, "shard_optimizer=True.* do not work"),
        ):
            fit(build(strategy), X, Y)
    return {}


def case_callbacks_of_one_worker(strategy):
    model = build(strategy)
    if is_chief(strategy):
        model.set_weights([weight / 2 for weight in model.get_weights()])

    def set_rate(batch, logs):
        model.optimizer.learning_rate.assign(0.1 / (1 + batch))

    def stop(batch, logs):
        model.stop_training = int(model.optimizer.iterations) == 4

    callbacks = []
    if is_chief(strategy):
        callbacks.append(keras.callbacks.LambdaCallback(on_batch_begin=set_rate))
    if is_last(strategy):
        callbacks.append(keras.callbacks.LambdaCallback(on_batch_end=stop))
    return fit(model, X, Y, epochs=3, callbacks=callbacks)


def case_different_optimizers_are_refused(strategy):
    model = build(strategy, lambda: keras.optimizers.SGD(momentum=0.5 * is_chief(strategy)))
    if getattr(strategy, "num_workers", 1) > 1:
        with np.testing.assert_raises_regex(ValueError, "momentum is 0.5 on worker 0 and 0.0"):
            fit(model, X, Y)
        with strategy.scope():  # As in a GAN, a second of its class must not hide the first.
            model.second_optimizer = keras.optimizers.SGD()
        with np.testing.assert_raises_regex(ValueError, "momentum is 0.5 on worker 0 and 0.0"):
            fit(model, X, Y)
        rate = keras.optimizers.schedules.PiecewiseConstantDecay([1 + is_chief(strategy)], [1, 0.1])
        for kind in (keras.optimizers.SGD, keras.optimizers.legacy.SGD):
            with np.testing.assert_raises_regex(ValueError, "learning_rate.boundaries is"):
                fit(build(strategy, functools.partial(kind, rate)), X, Y)
    return {}
