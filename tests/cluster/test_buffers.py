"""The pool lends a block again only once nothing can read it."""

from absl.testing import parameterized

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
