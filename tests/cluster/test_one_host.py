"""Pipes and shared memory, with threads as the workers. `large_sums` runs them in processes."""

import concurrent.futures
import functools
import threading
import time

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from strategies.cluster import one_host, pipes


def on_workers(count, work, seconds=60, tamper=lambda index, rows: rows):
    barrier, posted = threading.Barrier(count, timeout=60), [None] * count

    deadline = time.monotonic() + seconds

    def check():
        if time.monotonic() > deadline:
            raise TimeoutError

    def main(index):
        def gather(data):
            posted[index] = data
            barrier.wait()
            rows = np.stack(posted)
            barrier.wait()
            return tamper(index, rows)

        return work(index, one_host.connect(index, count, gather, check))

    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        return list(pool.map(main, range(count)))


class OneHostTest(parameterized.TestCase):
    @parameterized.parameters(2, 3, 5)
    def test_sums_match_numpy(self, count):
        rng = np.random.default_rng(count)
        dtypes = ("float32", "float64", "int32", "int64", "float16", tf.bfloat16.as_numpy_dtype)
        sizes = [1, count + 1, *rng.integers(1, 3_000_000, 2)]
        rounds = [
            rng.integers(-9, 9, (count, size), "int8").astype(dtypes[(position + count) % 6])
            for position, size in enumerate(sizes * 2)
        ]

        def work(index, nearby):
            meet = functools.partial(nearby[0].gather, np.empty(0, np.uint8), 7)
            return [nearby[1].sum(parts[index], meet) for parts in rounds]

        for totals in on_workers(count, work):
            for total, parts in zip(totals, rounds, strict=True):
                np.testing.assert_array_equal(total, parts.sum(0, parts.dtype), strict=True)

    def test_gathers_keep_their_order(self):
        rng = np.random.default_rng(0)
        sizes = [0, pipes.MAX_BYTES, pipes.MAX_BYTES, *rng.integers(0, pipes.MAX_BYTES, 200)]
        rounds = [rng.integers(0, 256, (4, size), "uint8") for size in sizes]

        def work(index, nearby):
            return [nearby[0].gather(rows[index], tag) for tag, rows in enumerate(rounds)]

        for results in on_workers(4, work):
            for got, rows in zip(results, rounds, strict=True):
                np.testing.assert_array_equal(got, rows)

    def test_unlike_tags_give_nobody_a_result(self):
        def work(index, nearby):
            with self.assertRaises(TimeoutError):
                nearby[0].gather(np.zeros(8, np.uint8), tag=index // 2)

        on_workers(3, work, seconds=0.5)

    def test_all_decline_if_one_finds_another_process_behind_an_id(self):
        def other_token(index, rows):
            if index == 1 and rows.shape[1] > 1:
                rows.view(np.int64)[0, 1] += 1
            return rows

        self.assertEqual(on_workers(3, lambda _, nearby: nearby, tamper=other_token), [None] * 3)
