"""Sums through shared memory, with threads as the workers. `large_sums` runs them in processes."""

import concurrent.futures
import threading

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from strategies.cluster import shared_memory


def on_workers(count, work, tamper=lambda index, rows: rows):
    barrier, posted = threading.Barrier(count, timeout=60), [None] * count

    def main(index):
        def gather(data):
            posted[index] = data
            barrier.wait()
            rows = np.stack(posted)
            barrier.wait()
            return tamper(index, rows)

        return work(index, shared_memory.connect(index, gather))

    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        return list(pool.map(main, range(count)))


class SharedMemoryTest(parameterized.TestCase):
    @parameterized.parameters(2, 3, 5)
    def test_sums_match_numpy(self, count):
        rng = np.random.default_rng(count)
        dtypes = ("float32", "float64", "int32", "int64", "float16", tf.bfloat16.as_numpy_dtype)
        sizes = [1, count + 1, *rng.integers(1, 3_000_000, 2)]
        rounds = [
            rng.integers(-9, 9, (count, size), "int8").astype(dtypes[(position + count) % 6])
            for position, size in enumerate(sizes * 2)
        ]
        for totals in on_workers(count, lambda i, sums: [sums.sum(parts[i]) for parts in rounds]):
            for total, parts in zip(totals, rounds, strict=True):
                np.testing.assert_array_equal(total, parts.sum(0, parts.dtype), strict=True)

    def test_all_decline_if_one_finds_another_process_behind_an_id(self):
        def other_token(index, rows):
            if index == 1 and rows.shape[1] == 24:
                rows.view(np.int64)[0, 2] += 1
            return rows

        self.assertEqual(on_workers(3, lambda _, sums: sums, other_token), [None] * 3)
