"""The cheaper cross-entropy against TensorFlow's kernel on one device."""

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import jobs
from partitioning.view_harness import differs

CLASSES = 300


def losses_and_derivatives(logits, labels):
    with tf.GradientTape() as outer:
        outer.watch(logits)
        with tf.GradientTape() as inner:
            inner.watch(logits)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
            total = tf.reduce_sum(losses**2)
        first = inner.gradient(total, logits)
        penalty = tf.reduce_sum(first**2)
    return losses, first, outer.gradient(penalty, logits)


def traced(step, dtype, label_dtype):
    specs = tf.TensorSpec([None, CLASSES], dtype), tf.TensorSpec([None], label_dtype)
    return tf.function(lambda *args: step(*args), autograph=False).get_concrete_function(*specs)


class CrossEntropyTest(parameterized.TestCase):
    @parameterized.parameters(("float32", "int64", 1e-5), ("float64", "int32", 1e-12))
    def test_values_and_derivatives(self, dtype, label_dtype, tolerance):
        strategy, rng = jobs.mirrored(3), np.random.default_rng(0)
        ours = traced(strategy.function(losses_and_derivatives), dtype, label_dtype)
        theirs = traced(losses_and_derivatives, dtype, label_dtype)
        for rows, special in [(7, 0), (1, 0), (4, 1e4), (4, np.inf), (4, -np.inf), (4, np.nan)]:
            logits = (3 * rng.normal(size=(rows, CLASSES))).astype(dtype)
            labels = rng.integers(1, CLASSES, rows).astype(label_dtype)
            logits[0, 0] = logits[-1, labels[-1]] = special
            for got, want in zip(ours(logits, labels), theirs(logits, labels), strict=True):
                self.assertFalse(differs(got, want, tolerance), f"{rows} rows with {special}")

    def test_a_label_out_of_range_gets_tensorflows_error(self):
        step = jobs.mirrored(2).function(tf.nn.sparse_softmax_cross_entropy_with_logits)
        logits = tf.zeros([4, CLASSES])
        np.testing.assert_allclose(step(tf.range(296, CLASSES), logits), np.log(CLASSES), 1e-6)
        for label in (-1, CLASSES):
            with self.assertRaisesRegex(tf.errors.InvalidArgumentError, f"label value of {label}"):
                step(tf.constant([0, 1, 2, label]), logits)
