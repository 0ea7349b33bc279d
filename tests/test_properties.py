"""Seeded random programs and data, compared with one device or NumPy."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import jobs
from cases.keras_cases import WIDTH, compiled, regression, train
from strategies.collectives import encoding
from strategies.inputs import batch_spec


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_program(seed, strategy):
    rng = np.random.default_rng(seed)
    rows, batch = rng.integers(3, 30), int(rng.integers(1, 12))

    def build():
        stack = [keras.Input((WIDTH,))]
        for _ in range(rng.integers(1, 3)):
            where = pick(rng, "kernel_regularizer", "activity_regularizer", "bias_regularizer")
            stack.append(keras.layers.Dense(int(rng.integers(2, 6)), "tanh", **{where: "l2"}))
            stack += pick(rng, [], [keras.layers.LayerNormalization(epsilon=0.1)])
        return keras.Sequential([*stack, keras.layers.Dense(1)])

    def optimizer():
        options = pick(rng, {}, {"clipnorm": 0.2}, {"global_clipnorm": 0.2}, {"use_ema": True})
        options["gradient_accumulation_steps"] = pick(rng, None, None, 2)
        kind = pick(rng, keras.optimizers.SGD, keras.optimizers.AdamW, keras.optimizers.Adagrad)
        return kind(0.01, **options)

    kind = pick(rng, keras.losses.MeanSquaredError, keras.losses.Huber)
    loss = kind(reduction=pick(rng, "sum_over_batch_size", "sum", "mean_with_sample_weight"))
    model = compiled(
        strategy, build, optimizer, loss, lambda: ["mae"], steps_per_execution=pick(rng, 1, 1, 2)
    )
    weights = pick(rng, None, rng.uniform(size=rows).astype("float32"))
    result = train(model, *regression(rows), sample_weight=weights, batch_size=batch)
    return {key: np.asarray(value) for key, value in result.items()}


class PropertyTest(parameterized.TestCase):
    @parameterized.parameters(range(8))
    def test_random_models_train_as_on_one_device(self, seed):
        replicas = int(np.random.default_rng([seed, 1]).integers(2, 5))
        expected = random_program(seed, tf.distribute.get_strategy())
        jobs.assert_same(random_program(seed, jobs.mirrored(replicas)), expected)

    def test_slices_cover_a_batch_and_steps_are_whole(self):
        rng = np.random.default_rng(0)
        for _ in range(30):
            rows, replicas = int(rng.integers(0, 20)), int(rng.integers(1, 6))
            by_worker = [
                [
                    batch_spec.slice_rows(tf.range(rows), r, replicas, worker)
                    for r in range(replicas)
                ]
                for worker in range(replicas)
            ]
            for slices in by_worker:
                np.testing.assert_array_equal(np.concatenate(slices), np.arange(rows))
            for step in zip(*by_worker, strict=True):
                self.assertEqual(sum(map(len, step)), rows)

    def test_arrays_survive_encoding(self):
        rng = np.random.default_rng(0)
        for _ in range(50):
            arrays = []
            for _ in range(rng.integers(0, 4)):
                values = np.asarray(rng.integers(0, 9, rng.integers(0, 4, rng.integers(0, 3))))
                dtype = pick(rng, "bool", "int8", "float16", "complex128", object)
                as_text = np.vectorize(bytes, otypes=[object])
                arrays.append(as_text(values) if dtype is object else values.astype(dtype))
            decoded = encoding.decode(encoding.encode(arrays), [array.dtype for array in arrays])
            for got, want in zip(decoded, arrays, strict=True):
                np.testing.assert_array_equal(got, want, strict=True)
