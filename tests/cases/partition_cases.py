"""Ordinary Keras programs that need more than dividing rows: draws, sparse gradients, branches."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import strategies
from cases.keras_cases import WIDTH, compiled, mlp, regression, train
from cases.view_cases import descend


def adam():
    return keras.optimizers.Adam(0.01)


def stack(shape, *makers):
    return lambda: keras.Sequential([keras.Input(shape), *(make() for make in makers)])


def tokens(rows=14):
    rng = np.random.default_rng(0)
    x = rng.integers(1, 9, (rows, 5)) * (np.arange(5) < rng.integers(1, 6, (rows, 1)))
    return x.astype("int32"), (x.sum(axis=1, keepdims=True) / 30).astype("float32")


def stepped(strategy, step):
    """Trains a small model whose `train_step` is `step(model, x, y)`."""

    class Stepped(keras.Sequential):
        def train_step(self, batch):
            return step(self, *batch) or {}

    model = compiled(strategy, lambda: Stepped(mlp().layers), loss=None)
    model.build((None, WIDTH))
    return train(model, *regression(14))


class Noise(layers.Layer):
    def call(self, x):
        return x + 0.3 * tf.random.normal(tf.shape(x))


def case_random_layers_in_fit_evaluate_and_predict(strategy):
    x = np.random.default_rng(0).normal(size=(14, 5, 3)).astype("float32")

    def lstm():
        return layers.LSTM(5, dropout=0.2, recurrent_dropout=0.2)

    build = stack((5, 3), Noise, lstm, layers.BatchNormalization, lambda: layers.Dropout(0.3))
    model, y = compiled(strategy, build), x[:, :, 0]
    result = train(model, x, y, validation_data=(x[:5], y[:5]))
    return {**result, "guesses": model.predict(x, batch_size=12, verbose=0)}


def case_eager_draws(strategy):
    build = stack((WIDTH,), Noise, lambda: layers.Dropout(0.3), lambda: layers.Dense(1))
    return train(compiled(strategy, build, run_eagerly=True), *regression(14))


def case_draws_in_what_per_replica_wraps(strategy):
    build = stack((WIDTH,), lambda: strategies.per_replica(Noise()), lambda: layers.Dense(1))
    return train(compiled(strategy, build), *regression(14))


def case_sparse_input_with_adam(strategy):
    x, y = regression(14)
    data = tf.data.Dataset.from_tensor_slices((tf.sparse.from_dense(x * (x > 0)), y)).batch(12)

    def build():
        return keras.Sequential([keras.Input((WIDTH,), sparse=True), layers.Dense(1)])

    return train(compiled(strategy, build, adam), data)


def case_lookups_that_run_whole_with_adam(strategy):
    class Lookups(keras.Model):
        def __init__(self):
            super().__init__()
            self.tables = [self.add_weight((9, 1)) for _ in range(3)]

        def call(self, x):
            first, second, third = (table.value for table in self.tables)
            found = tf.cond(
                tf.reduce_max(x) > 0, lambda: tf.gather(first, x), lambda: first[:1, None] * 0
            )
            found += tf.gather_nd(second, x[..., None]) + tf.gather(third, tf.range(5))
            return tf.reduce_mean(found, 1)

    return train(compiled(strategy, Lookups, adam), *tokens())


def case_masks_that_attention_clears(strategy):
    def build():
        ids = keras.Input((5,), dtype="int32")
        h = layers.Embedding(9, 4, "glorot_normal", mask_zero=True)(ids)
        for wrap in (lambda same: same, strategies.per_replica):
            h = layers.Add()([h, wrap(layers.MultiHeadAttention(2, 2))(h, h)])
        return keras.Model(ids, layers.Dense(1)(layers.GlobalAveragePooling1D()(h)))

    return {"guesses": compiled(strategy, build).predict(tokens()[0], 12, verbose=0)}


def case_output_gradients_made_under_the_tape(strategy):
    def step(model, x, y):
        with tf.GradientTape() as tape:
            guess = model(x)
            error = (guess - y) / 12
        grads = tape.gradient(guess, model.trainable_weights, output_gradients=error)
        model.optimizer.apply(grads, model.trainable_weights)

    return stepped(strategy, step)


def case_second_derivative_through_a_loop_and_a_shared_counter(strategy):
    large = tf.Variable(0)

    def step(model, x, y):
        with tf.GradientTape() as tape:
            with tf.GradientTape() as inner:
                inner.watch(x)
                loop = (lambda i, _: i < 2), (lambda i, s: (i + 1, tf.sin(s)))
                score = tf.while_loop(*loop, (0, model(x)))[1]
            loss = tf.reduce_mean((score - y) ** 2) + tf.reduce_mean(inner.gradient(score, x) ** 2)
        seen = tf.cond(loss > 0.1, lambda: large.assign_add(1), lambda: tf.identity(large))
        descend(model, tape, loss)
        return {
            "seen": seen,
            "billions": tf.cast(tf.shape(x, tf.int64)[0] * 10**9, "float32") / 1e9,
        }

    return {**stepped(strategy, step), "large": large.numpy()}


def case_regulariser_under_time_distributed(strategy):
    def penalty(activity):
        return 10 * ops.sum(ops.square(ops.mean(activity, axis=0) - 0.1))

    def encoder():
        inner = layers.Dense(2, "sigmoid", activity_regularizer=penalty)
        return layers.TimeDistributed(keras.Sequential([inner]))

    x, y = regression(14)
    build = stack((2, 3), encoder, layers.Flatten, lambda: layers.Dense(1))
    return train(compiled(strategy, build), x.reshape(-1, 2, 3), y)


def case_metrics_made_after_compile(strategy):
    class Tracked(keras.Sequential):
        def compile(self, *args, **kwargs):
            super().compile(*args, **kwargs)
            self.tracker = keras.metrics.Mean(name="error")

        @property
        def metrics(self):
            return [self.tracker]

        def test_step(self, batch):
            return {"error": self.tracker(ops.abs(self(batch[0]) - batch[1]))}

    model = compiled(strategy, lambda: Tracked([keras.Input((WIDTH,)), layers.Dense(1)]))
    return model.evaluate(*regression(14), batch_size=12, verbose=0, return_dict=True)


def case_hyperparameters_in_variables_and_arrays_on_float64_weights(strategy):
    def optimizer():
        decay = keras.Variable(0.1, trainable=False)
        return keras.optimizers.AdamW(0.05, weight_decay=decay, beta_1=np.array(0.8))

    build = stack((WIDTH,), lambda: layers.Dense(1, dtype="float64"))
    return train(compiled(strategy, build, optimizer), *regression(14))


def case_weights_in_half_precision(strategy):
    """Sums in another order round differently, so only the fall of the loss is checked."""
    for dtype in ("bfloat16", "float16"):
        build = stack((WIDTH,), lambda dtype=dtype: layers.Dense(1, dtype=dtype))
        model = compiled(strategy, build, lambda: keras.optimizers.SGD(0.05, momentum=0.5))
        first, second = train(model, *regression(24))["loss"]
        assert second < first
    return {}
