"""Runs a function of a batch in the global view and on one device, with its gradients."""

import contextlib
import logging

import numpy as np
import tensorflow as tf

import jobs
from strategies.partitioning.step import Options, Step

STEPS, WIDTH = 4, 6


def batch(rows, seed=0):
    """Sequences of vectors and their labels. The rows differ in scale, and in their padding."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, STEPS, WIDTH)) * rng.uniform(0.3, 1.5, (rows, 1, 1))
    y = rng.integers(1, WIDTH, (rows, STEPS)) * (np.arange(STEPS) <= rng.integers(0, 4, (rows, 1)))
    return tf.constant(x, tf.float32), tf.constant(y, tf.int32)


@contextlib.contextmanager
def warnings():
    """Collects the library's messages."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("tfdist").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("tfdist").removeHandler(handler)


def differs(got, want, tolerance):
    """Compares with the largest finite entry as the scale. What is not finite must agree too."""
    got, want = (np.asarray(value, "float64") for value in (got, want))
    scale = 1 + np.abs(want[np.isfinite(want)]).max(initial=0)
    return got.shape != want.shape or not np.allclose(got, want, 0, tolerance * scale, True)


def with_gradients(function, weight):
    """`function(h, y, w)` is given activations, labels and a square weight."""

    def step(data):
        x, y = data
        with tf.GradientTape() as tape:
            tape.watch(x)
            result = function(tf.tanh(x @ weight), y, weight)
            score = tf.reduce_sum(tf.sin(tf.cast(result, tf.float32)))
        grads = tape.gradient(score, [weight, x], unconnected_gradients="zero")
        return result, *map(tf.convert_to_tensor, grads)

    return step


def _weights():
    start = np.random.default_rng(0).normal(size=(WIDTH, WIDTH)).astype("float32") / 2
    strategy = jobs.mirrored(3)
    with strategy.scope():
        return strategy, tf.Variable(start), start


def compare(function, shapes=("static", "open")):
    """Checks the result and gradients against one device. Returns what ran on the whole batch."""
    strategy, weight, start = _weights()
    alone = with_gradients(function, tf.Variable(start))
    with warnings() as messages:
        for kind in shapes:
            size = 7 if kind == "static" else None
            steps = None if kind == "open steps" else STEPS
            specs = tf.TensorSpec([size, steps, WIDTH]), tf.TensorSpec([size, steps], tf.int32)
            step = Step(strategy, with_gradients(function, weight), Options("The step"))
            traced, expected = _trace(step, specs), _trace(alone, specs)
            for rows in [size] if size else [7, 2, 1]:
                for got, want in zip(traced(batch(rows)), expected(batch(rows)), strict=True):
                    assert got.shape == want.shape, f"{kind}, {rows} rows"
                    np.testing.assert_allclose(
                        got, want, 2e-4, 2e-5, equal_nan=False, err_msg=f"{kind}, {rows} rows"
                    )
    return messages


def _trace(function, specs):
    return tf.function(lambda data: function(data), autograph=False).get_concrete_function(specs)
