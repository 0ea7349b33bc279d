"""Runs functions of a batch in the global view and on one device, with their gradients."""

import contextlib
import logging

import numpy as np
import tensorflow as tf

import jobs
from strategies.partitioning.step import Options, Step

STEPS, WIDTH = 4, 6
SPECS = {
    kind: (tf.TensorSpec([*shape, WIDTH]), tf.TensorSpec(shape, tf.int32))
    for kind, shape in (("static", [7, STEPS]), ("open", [None, STEPS]), ("open steps", [None] * 2))
}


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


def with_gradients(functions, weight):
    """Returns a step that yields each function's result, and the gradients of one score of all.

    Each `function(h, y, w)` is given activations, labels and a square weight.
    """

    def step(data):
        x, y = data
        with tf.GradientTape() as tape:
            tape.watch(x)
            h = tf.tanh(x @ weight)
            results = [function(h, y, weight) for function in functions]
            score = tf.add_n([tf.reduce_sum(tf.sin(tf.cast(r, tf.float32))) for r in results])
        grads = tape.gradient(score, [weight, x], unconnected_gradients="zero")
        return *results, *map(tf.convert_to_tensor, grads)

    return step


def _weights():
    start = np.random.default_rng(0).normal(size=(WIDTH, WIDTH)).astype("float32") / 2
    strategy = jobs.mirrored(3)
    with strategy.scope():
        return strategy, tf.Variable(start), start


def in_groups(functions, count):
    """Deals a dict of functions out into `count` dicts, as named parameters of a test.

    A group shares one trace, which saves building the operations around each function again.
    """
    groups = [list(functions)[start::count] for start in range(count)]
    return [("-".join(group), {name: functions[name] for name in group}) for group in groups]


def compare_together(test, functions, shapes):
    """Checks a group of functions against one device, and that none gathers the batch.

    If the group fails, each function runs again alone, as a subtest that bears its name.
    """
    try:
        test.assertEmpty(compare(*functions.values(), shapes=shapes))
    except Exception:
        for name, function in functions.items():
            with test.subTest(name):
                test.assertEmpty(compare(function, shapes=shapes))
        raise


def compare(*functions, shapes=("static", "open")):
    """Checks the results and gradients against one device. Returns what ran on the whole batch.

    The last of `shapes` must admit the batches of all others.
    """
    strategy, weight, start = _weights()
    expected = _trace(with_gradients(functions, tf.Variable(start)), SPECS[shapes[-1]])
    with warnings() as messages:
        for kind in shapes:
            step = Step(strategy, with_gradients(functions, weight), Options("The step"))
            traced = _trace(step, SPECS[kind])
            for rows in [7] if kind == "static" else [7, 2, 1]:
                for got, want in zip(traced(batch(rows)), expected(batch(rows)), strict=True):
                    assert got.shape == want.shape, f"{kind}, {rows} rows"
                    np.testing.assert_allclose(
                        got, want, 2e-4, 2e-5, equal_nan=False, err_msg=f"{kind}, {rows} rows"
                    )
    return messages


def _trace(function, specs):
    return tf.function(lambda data: function(data), autograph=False).get_concrete_function(specs)
