"""The all-reduce by halving and doubling against NumPy, with a thread for each worker."""

import collections
import concurrent.futures
import queue

import numpy as np
from absl.testing import parameterized

from strategies.transport import trees


class AllReduceTest(parameterized.TestCase):
    @parameterized.product(size=(2, 3, 4, 7, 16), length=(1, 16_385, 100_003))
    def test_all_get_the_same_sum(self, size, length):
        arrays = np.random.default_rng(size).normal(size=(size, length)).astype("float32")
        boxes = {(a, b): queue.Queue() for a in range(size) for b in range(size)}
        sent = collections.Counter()

        def worker(index):
            def swap(outgoing, target, incoming, source):
                if target is not None:
                    sent[index] += outgoing.nbytes
                    boxes[index, target].put(outgoing.copy())
                if source is not None:
                    incoming[:] = boxes[source, index].get(timeout=30)

            return trees.all_reduce(arrays[index].copy(), np.add, index, size, swap)

        with concurrent.futures.ThreadPoolExecutor(size) as pool:
            results = list(pool.map(worker, range(size)))
        np.testing.assert_allclose(results[0], arrays.sum(0), atol=1e-5)
        np.testing.assert_array_equal(results, [results[0]] * size)
        if length > 100_000 and size == 16:
            self.assertLess(max(sent.values()), 2 * arrays[0].nbytes)
