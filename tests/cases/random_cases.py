"""Programs that a seed composes from layers, losses and steps, many of which mix rows."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from cases.keras_cases import WIDTH, compiled, train


def rows(value):
    return tf.cast(tf.shape(value)[0], tf.float32)


# Each keeps the shape [rows, WIDTH].
TRANSFORMS = (
    tf.tanh,
    ops.silu,
    lambda h: tf.nn.softmax(h),
    lambda h: tf.reshape(tf.transpose(tf.reshape(h, [-1, 2, 3]), [0, 2, 1]), tf.shape(h)),
    lambda h: tf.reshape(tf.cumsum(tf.reshape(h, [-1, 3]), 1), [-1, WIDTH]) / 2,
    lambda h: tf.transpose(tf.sin(tf.transpose(h))),
    lambda h: h - tf.reduce_mean(h, 0) / 2,
    lambda h: h / tf.sqrt(1 + tf.reduce_mean(h**2)),
    lambda h: h + tf.roll(h, 1, 0) / 2,
    lambda h: tf.nn.softmax(h, 0) + h,
    lambda h: tf.nn.softmax(h @ tf.transpose(h)) @ h,
    lambda h: h @ (tf.transpose(h) @ h) / (4 * rows(h)),
    lambda h: tf.cumsum(h) / rows(h),
    lambda h: h * tf.range(1, rows(h) + 1)[:, None] / rows(h),
    lambda h: h - tf.reduce_max(h, 0) / 3,
    lambda h: tf.cond(tf.reduce_sum(h) > 0, lambda: h[::-1], lambda: h / 2),
    lambda h: tf.concat([h[1:], h[:1] * 2], 0),
    tf.function(lambda h: h + tf.math.reduce_variance(h, 0)),
)
# Each makes a scalar of [rows, WIDTH].
REDUCTIONS = (
    lambda e: tf.reduce_mean(e**2),
    lambda e: tf.reduce_sum(e**2) / 50,
    lambda e: tf.reduce_sum(tf.reduce_mean(e, 0) ** 2),
    lambda e: tf.sqrt(tf.reduce_mean(e**2) + 0.1),
    lambda e: tf.reduce_max(e),
    lambda e: tf.reduce_logsumexp(e) / 3,
    lambda e: tf.reduce_sum(e**2 * tf.sigmoid(e)) / tf.reduce_sum(tf.sigmoid(e)),
    lambda e: tf.reduce_mean(tf.sort(e[:, 0])[-2:]),
    lambda e: tf.reduce_mean(tf.nn.softplus(e[:, :1] - e[:, 1])),
    lambda e: tf.nn.compute_average_loss(tf.reduce_sum(e**2, 1)) / 6,
    lambda e: keras.losses.Huber()(tf.zeros_like(e), e),
    lambda e: keras.losses.Dice()(tf.sigmoid(e[:, 0]), tf.sigmoid(e[:, 1])),
)
COMBINATIONS = (
    lambda a, b: a + b / 2,
    lambda a, b: a * tf.tanh(b),
    lambda a, b: a / (1 + b**2),
    lambda a, b: tf.maximum(a, b),
    lambda a, b: tf.math.log(1 + a**2) - b / 4,
)
GRADIENT_CHANGES = (
    lambda grads: grads,
    lambda grads: tf.clip_by_global_norm(grads, 0.5)[0],
    lambda grads: [tf.clip_by_value(g, -0.1, 0.1) for g in grads],
    lambda grads: [0.5 * g - 0.1 * tf.reduce_mean(g) for g in grads],
)


class Grammar:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def maybe(self, chance=0.4):
        return self.rng.uniform() < chance

    def transform(self):
        first, second = self.pick(TRANSFORMS), self.pick(TRANSFORMS)
        return self.pick([first, lambda h: second(first(h)), lambda h: first(h) * second(h)])

    def scalar(self):
        change, a, b = self.transform(), self.pick(REDUCTIONS), self.pick(REDUCTIONS)
        combine = self.pick(COMBINATIONS)
        return self.pick([a, lambda e: a(change(e)), lambda e: combine(a(e), b(change(e)))])

    def layer(self):
        change, penalty = self.transform(), self.scalar() if self.maybe() else None
        remembers = self.maybe()

        class Random(layers.Layer):
            def build(self, shape):
                self.scale = self.add_weight((WIDTH,), "ones")
                self.memory = self.add_weight((WIDTH,), "zeros", trainable=False)

            def compute_output_shape(self, shape):
                return shape

            def call(self, h, training=False):
                if penalty:
                    self.add_loss(penalty(h) / 10)
                if remembers and training:
                    self.memory.assign((self.memory + tf.reduce_mean(tf.abs(h), 0)) / 2)
                return tf.ensure_shape(change(h * self.scale), h.shape) - self.memory

        return Random()

    def model_class(self):
        if self.maybe():
            return keras.Sequential
        mix, change, logged = self.transform(), self.pick(GRADIENT_CHANGES), self.scalar()
        slope_penalty, twice = self.scalar() if self.maybe() else None, self.maybe(0.2)

        class Stepping(keras.Sequential):
            def train_step(self, data):
                x, y = data
                for _ in range(1 + twice):
                    with tf.GradientTape() as tape:
                        with tf.GradientTape() as inner:
                            inner.watch(mixed := tf.ensure_shape(mix(x), x.shape))
                            guess = self(mixed, training=True)
                        loss = self.compute_loss(x, y, guess)
                        if slope_penalty:
                            loss += slope_penalty(inner.gradient(guess, mixed)) / 10
                    grads = change(tape.gradient(loss, self.trainable_weights))
                    self.optimizer.apply(grads, self.trainable_weights)
                logs = {"total": loss, "norm": tf.linalg.global_norm(grads), "own": logged(guess)}
                return {**self.compute_metrics(x, y, guess), **logs}

        return Stepping


def run_program(strategy, seed):
    grammar = Grammar(seed)
    loss, metric, kind = grammar.scalar(), grammar.scalar(), grammar.model_class()
    size, last = grammar.pick((5, 7, 11)), grammar.pick((1, 2, 4))
    scales = grammar.rng.uniform(0.2, 1.5, (2 * size + last, 1))
    x, y = (grammar.rng.normal(size=(2, len(scales), WIDTH)) * scales).astype("float32")

    def build():
        penalty = "l2" if grammar.maybe() else None
        first = layers.Dense(
            WIDTH, "tanh", activity_regularizer=penalty, kernel_regularizer=penalty
        )
        stack = [first, grammar.layer(), layers.Dense(WIDTH), grammar.layer()]
        return kind([keras.Input((WIDTH,)), *stack])

    def score(truth, guess):
        return metric(truth - guess)

    model = compiled(
        strategy,
        build,
        lambda: keras.optimizers.SGD(0.02),
        lambda truth, guess: loss(truth - guess),
        lambda: [score],
        run_eagerly=grammar.maybe(0.15),
    )
    result = train(model, x, y, epochs=1, batch_size=size)
    assert np.isfinite(result["weights"]).all()
    return {**result, "guesses": model.predict(x[:size], size, verbose=0)}


def case_random_program(strategy):
    """tests/partitioning/test_generated_programs.py runs other seeds in one process."""
    return run_program(strategy, 1000)
