"""Cases that every rank of one job runs together. test_mpi_helpers.py starts the job.

All ranks draw all ranks' data from one seed, so each can work out the right answer alone.
"""

import pickle
import tempfile

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from mpi4py import MPI

import strategies
from strategies import mpi
from strategies.mpi.ranks import ranks_of

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LAST = RANK == SIZE - 1
several_ranks = absltest.skipIf(SIZE == 1, "needs several ranks")


def maybe_traced(function, traced):
    return tf.function(function) if traced else function


def exchanges():
    return ranks_of(None, "test").process_group.monitor.exchanges


def small_model(seed):
    keras.utils.set_random_seed(seed)
    dense = keras.layers.Dense
    return keras.Sequential([keras.Input([3]), dense(4, "tanh"), dense(1)])


class RankTest(parameterized.TestCase):
    def assert_same_everywhere(self, variables):
        self.assertLen(set(WORLD.allgather(tuple(v.numpy().tobytes() for v in variables))), 1)

    def assert_close(self, actual, expected, tolerance=2e-6):
        for a, e in zip(actual, expected, strict=True):
            np.testing.assert_allclose(a.numpy(), e.numpy(), rtol=tolerance, atol=tolerance)


class AllParamsTest(RankTest):
    """Also meets whatever variables the earlier cases have left alive."""

    def test_every_live_variable(self):
        if LAST:
            small_model(9)  # Garbage, which also moves Keras's name counters on.
        names = ["a", "b"][:: -1 if RANK else 1]
        named = {name: tf.Variable(ord(name) + RANK, name=name) for name in names}
        unnamed = [tf.Variable(10.0 * i + RANK) for i in range(12)]
        model = small_model(RANK)
        tf.function(lambda: mpi.mpi_mean([1.0]))()  # Makes a variable of the library's own.
        mpi.sync_all_params()
        self.assertEqual({name: int(v) for name, v in named.items()}, {"a": 97, "b": 98})
        self.assertEqual([float(v) for v in unnamed], [10.0 * i for i in range(12)])
        self.assert_close(model.weights, small_model(0).weights, 0)

    @several_ranks
    def test_different_sets(self):
        variables = [tf.Variable(RANK), LAST and tf.Variable([1.0], name="extra")]
        with self.assertRaisesRegex(ValueError, rf"Only on rank {SIZE - 1}: extra float32 \(1,\)"):
            mpi.sync_all_params()
        self.assertEqual(int(variables[0]), RANK)


class SyncTest(RankTest):
    @parameterized.parameters(False, True)
    def test_every_dtype_bit_for_bit(self, traced):
        names = "uint8 int8 int16 int32 int64 uint32 uint64 float16 bfloat16 float32 float64"
        dtypes = [tf.as_dtype(name) for name in [*names.split(), "complex64", "complex128"]]

        def values(rank):
            rng = np.random.default_rng(rank)
            return [np.array([True, rank > 0, False])] + [
                np.frombuffer(rng.bytes(size * dtype.size), dtype.as_numpy_dtype)
                for dtype in dtypes
                for size in (0, 3, 40001)
            ]

        variables = [tf.Variable(value) for value in values(RANK)]
        text, scalar = tf.Variable("x" * (RANK + 1)), keras.Variable(RANK + 0.5)
        maybe_traced(lambda: mpi.sync_params([*variables, text, scalar]), traced)()
        for variable, value in zip(variables, values(0), strict=True):
            self.assertEqual(variable.numpy().tobytes(), value.tobytes(), value.dtype)
        self.assertEqual((text.numpy(), scalar.numpy()), (b"x", 0.5))

    def test_roots(self):
        module = tf.Module()
        module.parts = {"policy": small_model(RANK), "scale": [tf.Variable(RANK + 1.0)]}
        module.itself = module
        module.parts["policy"].log_std = log_std = tf.Variable(RANK + 2.0)
        optimizer = keras.optimizers.Adam(RANK + 1.0)
        untouched = tf.Variable(RANK)
        mpi.sync_all_params(module, optimizer)
        self.assert_close(module.parts["policy"].weights, small_model(0).weights, 0)
        self.assertEqual(float(module.parts["scale"][0]), 1)
        self.assertEqual(float(optimizer.learning_rate), 1)
        self.assertEqual((float(log_std), int(untouched)), (2, RANK))

    def test_bad_input_on_one_rank(self):
        variable = tf.Variable([RANK])
        with self.assertRaisesRegex(ValueError, rf"rank {SIZE - 1}: params\[0\]"):
            mpi.sync_params([tf.constant([1]) if LAST else variable])
        with self.assertRaisesRegex(ValueError, "no variables"):
            mpi.sync_all_params(keras.layers.Dense(1) if LAST else variable)
        if SIZE > 1:
            with self.assertRaisesRegex(ValueError, "same variables"):
                mpi.sync_params([tf.Variable([1, 2]) if LAST else variable])
        mpi.sync_params([])
        mpi.sync_params(variable)
        self.assertEqual(variable.numpy(), [0])


class MomentsTest(RankTest):
    def test_random_arrays_match_numpy(self):
        for seed in range(150):
            rng = np.random.default_rng(seed)
            shape = rng.integers(1, 4, rng.integers(1, 4))
            axis, keepdims = int(rng.integers(-len(shape), len(shape))), bool(rng.integers(2))
            dtypes = rng.choice(["uint8", "int64", "bool", "float16", "float32", "float64"], SIZE)
            counts = rng.integers(0, 4, SIZE)
            counts[rng.integers(SIZE)] += 1
            parts = []
            for count, dtype in zip(
                counts, dtypes if seed % 2 else [dtypes[0]] * SIZE, strict=True
            ):
                shape[axis] = count
                parts.append(rng.uniform(0, 255, shape).astype(dtype))
            joined = np.concatenate([part for part in parts if part.size], axis)
            dtype = joined.mean().dtype
            mine = parts[RANK] if parts[RANK].size or seed % 3 else []
            mean, std, count = mpi.mpi_moments(mine, axis, keepdims=keepdims)
            for actual, function in ((mean, np.mean), (std, np.std)):
                expected = function(joined.astype(float), axis, keepdims=keepdims)
                self.assertEqual((actual.dtype, actual.shape), (dtype, expected.shape), seed)
                np.testing.assert_allclose(actual, expected, 8 * np.finfo(dtype).eps, 1e-13)
            self.assertEqual(count, counts.sum())
            np.testing.assert_equal(mpi.mpi_mean(mine, axis, None, keepdims), (mean, count))

    @parameterized.parameters(("float32", 1e6, 1e-6), ("float64", 1e11, 1e-9))
    def test_far_from_zero(self, dtype, offset, tolerance):
        data = (offset + np.random.default_rng(0).normal(size=700_001)).astype(dtype)
        mean, std, _ = mpi.mpi_moments(np.array_split(data, SIZE)[RANK])
        np.testing.assert_allclose(mean, data.mean(dtype=float), tolerance)
        np.testing.assert_allclose(std, data.std(dtype=float), tolerance)

    def test_infinity(self):
        np.testing.assert_equal(mpi.mpi_moments([np.inf if LAST else 1]), (np.inf, np.nan, SIZE))

    @parameterized.parameters(
        (1.0, "scalar"), ([1j], "real numbers"), (["a"], "real numbers"), ([[1], []], "inhomog")
    )
    def test_bad_input_on_one_rank(self, bad, message):
        with self.assertRaisesRegex(ValueError, f"rank {SIZE - 1}: .*{message}"):
            mpi.mpi_moments(bad if LAST else [1.0])
        self.assertEqual(mpi.mpi_mean([RANK]), ((SIZE - 1) / 2, SIZE))

    def test_no_rows_or_no_such_axis(self):
        with self.assertRaisesRegex(ValueError, "no rows on any rank"):
            mpi.mpi_mean([] if LAST else np.zeros((0, 2)))
        with self.assertRaisesRegex(ValueError, "no axis 1"):
            mpi.mpi_mean([1.0], axis=1)

    @several_ranks
    def test_different_shapes_and_one_exchange(self):
        with self.assertRaisesRegex(ValueError, rf"rank {SIZE - 1} has \(1, 3, 2\)"):
            mpi.mpi_moments(np.ones((1, 3, 2) if LAST else (1, 2, 3)))
        before = exchanges()
        mpi.mpi_moments(np.ones((5, 1000)))
        self.assertEqual(exchanges(), before + 1)

    def test_in_a_function(self):
        traced = tf.function(mpi.mpi_moments)
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "no rows on any rank"):
            traced(tf.zeros([0, 2]))
        mean, std, count = traced(tf.fill([2, 3], float(RANK)), -1, keepdims=True)
        np.testing.assert_allclose(mean, [[(SIZE - 1) / 2]] * 2)
        np.testing.assert_allclose(std, [[np.std(range(SIZE))]] * 2, 1e-6)
        self.assertEqual(int(count), 3 * SIZE)

    def test_communicators(self):
        group = WORLD.Split(RANK % 2, -RANK)
        members = list(range(RANK % 2, SIZE, 2))
        self.assertEqual(mpi.mpi_mean([RANK], comm=group), (np.mean(members), len(members)))
        self.assertIs(ranks_of(MPI.Intracomm(group), "test"), ranks_of(group, "test"))
        self.assertIs(ranks_of(WORLD, "test"), ranks_of(None, "test"))
        variable = tf.Variable(float(RANK))
        mpi.sync_params([variable], comm=group)
        self.assertEqual(float(variable), members[-1])
        mpi.MpiAdamOptimizer(0.5, comm=group).apply([tf.constant(RANK % 2 - 0.5)], [variable])
        self.assertAlmostEqual(float(variable), members[-1] + 0.5 - RANK % 2, places=4)
        with self.assertRaisesRegex(ValueError, "intracommunicator"):
            mpi.mpi_mean([1], comm=MPI.COMM_NULL)


class AdamTest(RankTest):
    @parameterized.parameters(
        (False, {"global_clipnorm": 0.1, "weight_decay": 0.1}),
        (True, {"clipvalue": 0.05, "amsgrad": True, "use_ema": True}),
        (True, {"gradient_accumulation_steps": 2, "clipnorm": 0.1}),
    )
    def test_matches_plain_adam_on_the_joined_batch(self, traced, options):
        def train(optimizer, rows):
            rng = np.random.default_rng(1)
            table, kernel, unused = variables = [
                keras.Variable(rng.normal(size=shape), dtype="float32")
                for shape in [(5, 3), (3,), (2,)]
            ]

            def step(ids, targets):
                with tf.GradientTape() as tape:
                    predicted = tf.reduce_sum(tf.gather(table.value, ids) * kernel, 1)
                    loss = tf.reduce_mean((predicted - targets) ** 2)
                optimizer.apply_gradients(
                    zip(tape.gradient(loss, variables), variables, strict=True)
                )

            step = maybe_traced(step, traced)
            for _ in range(4):
                ids, targets = rng.integers(5, size=(SIZE, 4)), rng.normal(size=(SIZE, 4))
                step(ids[rows].ravel(), targets[rows].ravel().astype("f"))
            return variables

        actual = train(mpi.MpiAdamOptimizer(0.05, **options), RANK)
        self.assert_same_everywhere(actual)
        self.assert_close(actual, train(keras.optimizers.Adam(0.05, **options), slice(None)))

    @parameterized.parameters(False, True)
    def test_forms_that_differ_by_rank(self, traced):
        def rows():
            return tf.IndexedSlices(tf.ones([2, 2]), tf.constant([1, 1]), tf.constant([3, 2]))

        def train(optimizer, *steps):
            variables = [tf.Variable(tf.ones(s)) for s in [(3, 2), (3, 2), (3, 2), (), (2,)]]
            optimizer.apply([tf.ones_like(v) for v in variables], variables)  # Gives momentum.
            for gradients in steps:
                maybe_traced(lambda g=gradients: optimizer.apply(g), traced)()
            return variables

        dense = tf.constant([[1.0, -2], [3, 4], [0, 6]])
        first = [dense, rows(), dense, tf.constant(-3.0), None]
        mine = first if RANK == 0 else [None, None, rows(), None, None]
        alone = [dense, None, None, None, None] if RANK == 0 else [None] * 5
        actual = train(mpi.MpiAdamOptimizer(0.1, weight_decay=0.5), mine, alone)
        means = [
            dense / SIZE,
            tf.IndexedSlices(rows().values / SIZE, rows().indices, rows().dense_shape),
            (dense + (SIZE - 1) * tf.convert_to_tensor(rows())) / SIZE,
            tf.constant(-3 / SIZE),
            None,
        ]
        plain = keras.optimizers.Adam(0.1, weight_decay=0.5)
        self.assert_close(actual, train(plain, means, [dense / SIZE, *[None] * 4]))
        self.assert_same_everywhere(actual)

    @several_ranks
    @parameterized.parameters(False, True)
    def test_copies_only_when_the_ranks_differ(self, traced):
        variable = tf.Variable(np.roll([1.0, 2.0, 3.0], RANK))
        optimizer = mpi.MpiAdamOptimizer(0.1 * (RANK + 1))
        step = maybe_traced(lambda: optimizer.apply([variable * RANK], [variable]), traced)
        costs = []
        for disturbed in (None, None, variable, None, 2, None):
            if LAST and disturbed is not None:
                target = variable if disturbed is variable else optimizer.variables[disturbed]
                target.assign(-target)
            before = exchanges()
            step()
            costs.append(exchanges() - before)
            self.assert_same_everywhere([variable, *optimizer.variables])
        self.assertEqual(costs, [3, 2] * 3)

    @several_ranks
    def test_different_variables(self):
        variable = tf.Variable(tf.ones(2 + LAST))
        with self.assertRaisesRegex(ValueError, f"other variables on rank {SIZE - 1}"):
            mpi.MpiAdamOptimizer().apply([variable * 1], [variable])

    @parameterized.parameters(False, True)
    def test_overflow_on_one_rank_skips_the_step_on_all(self, traced):
        variable = tf.Variable([1.0])
        inner = mpi.MpiAdamOptimizer(0.25)
        optimizer = keras.optimizers.LossScaleOptimizer(inner, initial_scale=8.0)
        step = maybe_traced(lambda gradient: optimizer.apply([gradient], [variable]), traced)
        step(tf.constant([np.inf if LAST else -8.0]))
        step(tf.constant([4.0 * (RANK + 1)]))
        self.assertEqual((int(inner.iterations), float(optimizer.scale_loss(1.0))), (1, 4))
        np.testing.assert_allclose(variable, [0.75], 1e-4)
        self.assert_same_everywhere([variable])

    def test_fit_save_and_resume(self):
        rng = np.random.default_rng(2)
        x, y = rng.normal(size=(8 * SIZE, 3)), rng.normal(size=(8 * SIZE, 1))
        plain, model = small_model(0), small_model(0)
        plain.compile(keras.optimizers.Adam(0.01), "mse")
        model.compile(mpi.MpiAdamOptimizer(0.01), "mse", jit_compile=True)
        plain.fit(x, y, 4 * SIZE, epochs=2, shuffle=False, verbose=0)
        model.fit(x[RANK::SIZE], y[RANK::SIZE], 4, shuffle=False, verbose=0)
        with tempfile.TemporaryDirectory() as folder:
            model.save(f"{folder}/model.keras")
            model = keras.saving.load_model(f"{folder}/model.keras")
            tf.train.Checkpoint(optimizer=model.optimizer).write(f"{folder}/checkpoint")
        self.assertIs(type(model.optimizer), mpi.MpiAdamOptimizer)
        self.assertIs(type(pickle.loads(pickle.dumps(model.optimizer))), mpi.MpiAdamOptimizer)
        model.fit(x[RANK::SIZE], y[RANK::SIZE], 4, shuffle=False, verbose=0)
        self.assert_close(model.weights, plain.weights)
        self.assert_same_everywhere(model.weights)


class WithStrategyTest(RankTest):
    def test_moments_span_the_workers(self):
        strategy = strategies.MultiWorkerMirroredStrategy()
        parts = [np.arange(2.0 * (SIZE - 1 - r or SIZE == 1)) + r for r in range(SIZE)]
        joined, mine = np.concatenate(parts), tf.constant(parts[RANK])
        expected = (joined.mean(), joined.std(), len(joined))

        def step():
            return strategy.run(strategies.moments, (mine,))

        np.testing.assert_allclose(step(), expected)
        np.testing.assert_allclose(tf.function(step)(), expected)
        with strategy.scope():
            np.testing.assert_allclose(strategies.moments(mine), expected)
        np.testing.assert_allclose(mpi.mpi_moments(mine), expected)
        if SIZE > 1:
            with self.assertRaisesRegex(RuntimeError, r"strategy.scope\(\)"):
                strategies.moments(mine)

    def test_helpers_refuse_to_stand_in_for_a_strategy(self):
        strategy, optimizer = strategies.MirroredStrategy(), mpi.MpiAdamOptimizer()
        variable = tf.Variable(1.0)
        with strategy.scope(), self.assertRaisesRegex(RuntimeError, "keras.optimizers.Adam"):
            mpi.MpiAdamOptimizer()
        with self.assertRaisesRegex(RuntimeError, "keras.optimizers.Adam"):
            strategy.run(lambda: optimizer.apply([variable * 1], [variable]))
        with self.assertRaisesRegex(RuntimeError, "strategies.moments"):
            strategy.run(lambda: mpi.mpi_mean([1.0]))


if __name__ == "__main__":
    # After a failure on one rank, the ranks would be in different cases.
    absltest.main(failfast=True)
