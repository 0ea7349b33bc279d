"""The pool lends a block again only once nothing can read it."""

import gc
import weakref

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import jobs
from strategies.runtime import allocator
from strategies.transport import buffers


class PoolTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("view", lambda array: array[5:9].view("int32")),
        ("memoryview", lambda array: array.data),
        ("tensor", buffers.as_tensor),
    )
    def test_a_block_is_in_use_while_it_has_a(self, derive):
        buffers.release()
        array = buffers.take(77_777, "float32")
        address, holder = array.ctypes.data, derive(array)
        self.assertEqual(address % buffers.ALIGNMENT, 0)
        del array
        other = buffers.take(77_777, "float32")
        self.assertNotEqual(other.ctypes.data, address)
        del holder
        self.assertEqual(buffers.take(77_777, "float32").ctypes.data, address)

    def test_many_arrays_at_once_stay_apart_and_do_not_grow_the_pool(self):
        buffers.release()
        arrays = [buffers.take(1 << 20, "float32") for _ in range(20)]
        for number, array in enumerate(arrays):
            array[:] = number
        self.assertEqual([buffers.as_tensor(a).numpy().mean() for a in arrays], list(range(20)))
        self.assertLessEqual(len(buffers._blocks[4 << 20]), 8)

    def test_large_eager_sums_stay_apart_and_keep_their_gradient(self):
        strategy, size = jobs.mirrored(3), allocator.MAPPED_FROM_BYTES // 4
        rows = tf.random.stateless_uniform([size], (1, 2))

        def total(scale):
            parts = strategy.experimental_distribute_values_from_function(
                lambda context: rows * scale * (context.replica_id_in_sync_group + 1)
            )
            return strategy.reduce("SUM", parts, axis=None)

        for got, factor in zip([total(1.0), total(2.0)], (6, 12), strict=True):
            np.testing.assert_allclose(got, rows * factor, 1e-6)
        with tf.GradientTape() as tape:
            tape.watch(scale := tf.constant(1.0))
            first = total(scale)[0]
        self.assertAlmostEqual(float(tape.gradient(first, scale)), 6 * float(rows[0]), 5)

    def test_an_eager_result_is_freed_without_a_garbage_collection(self):
        self.addCleanup(gc.enable)
        gc.disable()
        result = jobs.mirrored(2).run(lambda: tf.ones(3)).values[1]
        reference = weakref.ref(result)
        del result
        self.assertIsNone(reference())
