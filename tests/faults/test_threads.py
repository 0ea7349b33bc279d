"""Collectives from two threads are never combined with each other."""

import threading

import tensorflow as tf
from absl.testing import parameterized
from fault_harness import FaultTestCase

import jobs


class WorkersTest(FaultTestCase):
    @parameterized.parameters(
        ("mpi", False, False, 1),
        ("mpi", True, True, 1),
        ("collective", True, False, 2),
        ("collective", False, True, 2),
    )
    def test_threads_that_cross(self, transport, traced, pool, cpus):
        job = self.start(transport, "threads_cross", traced=traced, pool=pool, cpus=cpus)
        sides = [rf"worker {index}: .* from thread {index + 1} of .*work" for index in range(2)]
        self.assert_fails(job, [0, 1], *sides, "from the same thread")

    @parameterized.parameters(("mpi", 2), ("collective", 1))
    def test_threads_that_alternate(self, transport, cpus):
        self.assert_succeeds(self.start(transport, "threads_alternate", cpus=cpus))


class ReplicasTest(parameterized.TestCase):
    def test_a_second_thread_is_refused_and_the_first_is_unharmed(self):
        strategy, inside, refused = jobs.mirrored(2), threading.Event(), threading.Event()
        results = []

        def pause(value):
            if value == 1:
                inside.set()
                refused.wait(30)
            return value

        def step(value):
            value = tf.ensure_shape(tf.numpy_function(pause, [value], tf.float32), [])
            return tf.distribute.get_replica_context().all_reduce("SUM", value)

        @tf.function
        def total(value):
            return strategy.experimental_local_results(strategy.run(step, (value,)))[0]

        self.assertEqual(total(tf.constant(100.0)), 200)
        first = threading.Thread(target=lambda: results.append(float(total(tf.constant(1.0)))))
        first.start()
        self.assertTrue(inside.wait(30))
        try:
            with self.assertRaisesRegex(RuntimeError, "run collectives at the same time"):
                total(tf.constant(100.0))
        finally:
            refused.set()
            first.join(30)
        self.assertEqual(results, [2])
        self.assertEqual(total(tf.constant(100.0)), 200)
