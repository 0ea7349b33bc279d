"""The MPI helpers as programs use them. The cases themselves are in mpi_rank_cases.py."""

import importlib.util
import re
import sys
import unittest
from pathlib import Path

import keras
import mpi_jobs
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

from forkserver import forked
from strategies import mpi

needs_mpi = unittest.skipUnless(
    mpi_jobs.MPIEXEC and importlib.util.find_spec("mpi4py"), "needs mpiexec and mpi4py"
)


class JobTest(parameterized.TestCase):
    @needs_mpi
    @parameterized.parameters(1, 2, 3)
    def test_cases_pass_on_every_rank(self, ranks):
        status, output = mpi_jobs.on_ranks(ranks, Path(__file__).with_name("mpi_rank_cases.py"))
        self.assertEqual(status, 0, output)
        self.assertLen(re.findall(r"Ran \d\d+ tests", output), ranks, output)

    @unittest.skipUnless(importlib.util.find_spec("gymnasium"), "needs gymnasium")
    def test_example_learns_over_tensorflows_collectives(self):
        example = forked(mpi_jobs.ROOT / "examples" / "policy_gradient.py", "--epochs=8")
        launcher = [sys.executable, "-m", "strategies.cli", "run", "-n", 2]
        status, output = mpi_jobs.run(*launcher, "--transport=collective", *example)
        self.assertEqual(status, 0, output)
        returns = [float(r) for r in re.findall(r"mean return (\S+) in 32 episodes", output)]
        self.assertLen(returns, 8)
        self.assertGreater(returns[-1], 1.5 * returns[0])

    def test_file_loads_as_plain_adam_and_import_starts_nothing(self):
        model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
        model.compile(mpi.MpiAdamOptimizer(0.25, beta_1=0.5), "mse")
        model.train_on_batch(np.ones((2, 2)), np.ones((2, 1)))
        path = f"{self.create_tempdir().full_path}/model.keras"
        model.save(path)
        program = f"""
import sys, threading
sys.modules["mpi4py"] = None  # As if it were not installed.
import keras
from tfdist_values import _tf
threads = threading.active_count()
import strategies.mpi
assert _tf.context.context()._context_handle is None and threading.active_count() == threads
assert strategies.mpi.mpi_moments([1, 3]) == (2, 1, 2)
keras.saving.get_custom_objects().clear()
for name in [name for name in sys.modules if name.startswith("strategies")]:
    sys.modules[name] = None
optimizer = keras.saving.load_model({path!r}).optimizer
assert type(optimizer) is keras.optimizers.Adam
print("loaded", int(optimizer.iterations), optimizer.beta_1)
"""
        status, output = mpi_jobs.run(sys.executable, "-c", program)
        self.assertEqual(status, 0, output)
        self.assertIn("loaded 1 0.5", output)


class FlatTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    def test_round_trip(self, traced):
        params = [tf.Variable(0.0), keras.Variable(np.zeros((2, 2), "f")), tf.Variable([0, 0])]

        def round_trip(x):
            mpi.assign_params_from_flat(x, params)
            return mpi.flat_concat(params)

        values = np.array([0.5, 1, 2, 3, 4, 5, 2**24 + 1])
        result = (tf.function(round_trip) if traced else round_trip)(values)
        np.testing.assert_array_equal(result, values)
        np.testing.assert_array_equal(params[1].numpy(), [[1, 2], [3, 4]])

    @parameterized.parameters(([2],), ([4],), ([3, 1],), ([],))
    def test_wrong_shape_assigns_nothing(self, shape):
        params = [tf.Variable(0.0), tf.Variable([0.0, 0.0])]
        with self.assertRaisesRegex(ValueError, "length 3"):
            mpi.assign_params_from_flat(tf.ones(shape), params)
        traced = tf.function(
            lambda x: mpi.assign_params_from_flat(x, params), input_signature=[tf.TensorSpec(None)]
        )
        with self.assertRaises(tf.errors.InvalidArgumentError):
            traced(tf.ones(shape))
        np.testing.assert_array_equal(mpi.flat_concat(params), [0, 0, 0])

    def test_gradients_and_empty_lists(self):
        sparse = tf.IndexedSlices(tf.ones([2, 1]), tf.constant([1, 1]), tf.constant([3, 1]))
        np.testing.assert_array_equal(mpi.flat_concat([sparse]), [0, 2, 0])
        self.assertEqual(mpi.flat_concat([]).shape, [0])
        with self.assertRaisesRegex(ValueError, "None at position 1"):
            mpi.flat_concat([sparse, None])

    def test_python_floats_keep_their_digits(self):
        variable = tf.Variable(0, dtype=tf.float64)
        mpi.assign_params_from_flat([0.1], [variable])
        self.assertEqual(variable.numpy(), 0.1)


if __name__ == "__main__":
    absltest.main()
