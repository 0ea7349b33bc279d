"""`strategies.moments` in one process. tests/mpi covers several workers."""

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import strategies
from tfdist_values import PerReplica

WAYS = ("eager run", "traced run", "scope", "no scope", "traced, no scope")


class MomentsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.strategy = strategies.MirroredStrategy(["CPU:0", "CPU:1", "CPU:2"])

    def moments(self, way, parts, *args):
        def call(x):
            if way == "scope":
                with self.strategy.scope():
                    return strategies.moments(x, *args)
            if "run" not in way:
                return strategies.moments(x, *args)
            results = self.strategy.run(strategies.moments, (x, *args))
            return [self.strategy.experimental_local_results(result)[-1] for result in results]

        call = tf.function(call) if "traced" in way else call
        return [result.numpy() for result in call(PerReplica(map(tf.constant, parts)))]

    @parameterized.parameters(*WAYS)
    def test_random_values_match_numpy(self, way):
        for seed in range(4 if "traced" in way else 24):
            rng = np.random.default_rng(seed)
            dtype, offset = [("uint8", 0), ("float32", 1e6), ("float64", 1e9), ("bool", 0)][
                seed % 4
            ]
            shape = rng.integers(1, 4, rng.integers(1, 4))
            axis, keepdims = int(rng.integers(-len(shape), len(shape))), bool(rng.integers(2))
            parts = []
            for count in rng.permutation([0, 1, 5]):
                shape[axis] = count
                parts.append((offset + rng.uniform(0, 255, shape)).astype(dtype))
            joined = np.concatenate(parts, axis)
            mean, std, count = self.moments(way, parts, axis, keepdims)
            for actual, function in ((mean, np.mean), (std, np.std)):
                expected = function(joined.astype(float), axis, keepdims=keepdims)
                self.assertEqual(
                    (actual.dtype, actual.shape), (joined.mean().dtype, expected.shape)
                )
                np.testing.assert_allclose(actual, expected, 8 * np.finfo(actual.dtype).eps)
            self.assertEqual(count, 6)

    @parameterized.parameters(False, True)
    def test_gradient_is_that_of_the_joined_batch(self, traced):
        data = tf.constant(np.random.default_rng(0).normal(size=(5, 2)))

        def gradient(x, moments):
            with tf.GradientTape() as tape:
                tape.watch(x)
                mean, std, *_ = moments(x)
                loss = tf.reduce_sum(tf.exp((x - mean) / std))
            return tape.gradient(loss, x)

        def step(x):
            return self.strategy.run(lambda part: gradient(part, strategies.moments), (x,))

        parts = (tf.function(step) if traced else step)(PerReplica(tf.split(data, [2, 0, 3])))
        expected = gradient(data, lambda x: (tf.reduce_mean(x, 0), tf.math.reduce_std(x, 0)))
        np.testing.assert_allclose(tf.concat(parts.values, 0), expected)

    def test_constant_data_has_a_finite_gradient(self):
        x = tf.Variable([2.0, 2.0])
        with tf.GradientTape() as tape:
            _, std, _ = strategies.moments(x)
        np.testing.assert_array_equal(tape.gradient(std, x), [0, 0])

    @parameterized.product(
        (
            {"parts": [1.0, 2.0, 3.0], "message": "scalar"},
            {"parts": [[1j]] * 3, "message": "real numbers"},
            {"parts": [np.zeros((0, 2))] * 3, "message": "no rows on any replica"},
            {"parts": [np.ones((1, n)) for n in (2, 2, 3)], "message": "shapes"},
        ),
        way=("eager run", "traced run", "no scope"),
    )
    def test_bad_input(self, parts, message, way):
        with self.assertRaisesRegex((ValueError, tf.errors.InvalidArgumentError), message):
            self.moments(way, parts)

    def test_plain_value_is_not_counted_once_for_each_replica(self):
        with self.strategy.scope(), self.assertRaisesRegex(ValueError, "for each replica"):
            strategies.moments(tf.ones([2]))


if __name__ == "__main__":
    absltest.main()
