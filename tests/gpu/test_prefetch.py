"""Steps find their rows on the GPUs."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import strategies
from strategies.inputs import gpu_prefetch

GPUS = ["GPU:0", "GPU:1"]
X = np.random.default_rng(0).normal(size=(15, 3)).astype("float32")


def rows(count=15):
    return tf.data.Dataset.from_tensor_slices((X[:count], X[:count, :1]))


def fitted(strategy, data, **options):
    with strategy.scope():
        layer = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((3,)), layer])
        model.compile("sgd", "mse", **options)
    model.fit(data, epochs=2, verbose=0, shuffle=False)
    return model.predict(X, batch_size=4, verbose=0)


class GpuPrefetchTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.strategy = strategies.MirroredStrategy(GPUS)

    def test_slices_are_on_the_gpus_before_the_step_asks(self):
        dataset = self.strategy.experimental_distribute_dataset(tf.data.Dataset.range(8).batch(5))
        batches = list(dataset._uncut().prefetch_to_devices())
        copies = list(map(gpu_prefetch.copies, batches))
        values = [[copy.numpy().tolist() for copy in step] for step in copies]
        self.assertEqual(values, [[[0, 1, 2], [3, 4]], [[5, 6], [7]]])
        self.assertEqual([copy.device[-5:] for copy in copies[0]], GPUS)

    @parameterized.parameters(True, False)
    def test_a_custom_loop_gets_the_same_rows_ahead_of_time(self, from_function):
        def listed(dataset):
            return [[(v.numpy().tolist(), v.device) for v in batch.values] for batch in dataset]

        numbers = tf.data.Dataset.range(11)
        dataset = (
            self.strategy.distribute_datasets_from_function(lambda _: numbers.batch(4))
            if from_function
            else self.strategy.experimental_distribute_dataset(numbers.batch(5))
        )
        ahead = dataset.prefetch_to_devices()
        self.assertEqual(listed(ahead), listed(dataset))
        self.assertIsInstance(iter(ahead)._iterators[0], gpu_prefetch.GpuIterator)

        @tf.function
        def total(dataset):
            return dataset.reduce(np.int64(0), lambda n, x: n + self.strategy.reduce("SUM", x, 0))

        self.assertEqual(total(ahead), 55)

    def test_what_a_prefetching_iterator_cannot_do_is_refused(self):
        dataset = self.strategy.experimental_distribute_dataset(rows().batch(4))
        path = self.create_tempdir().full_path + "/iterator"
        tf.train.Checkpoint(iterator=iter(dataset)).write(path)
        iterator = iter(dataset.prefetch_to_devices())
        for misuse in (
            lambda: tf.train.Checkpoint(iterator=iterator).write(path),
            lambda: tf.train.Checkpoint(iterator=iterator).read(path),
            lambda: tf.function(lambda given: next(given))(iterator),
            tf.function(lambda: next(iterator)),
        ):
            with self.assertRaisesRegex(Exception, r"prefetch_to_devices\(\) cannot be"):
                misuse()

    def test_fit_in_a_graph_takes_a_dataset_that_prefetches(self):
        dataset = self.strategy.experimental_distribute_dataset(rows().batch(5))
        found = fitted(self.strategy, dataset.prefetch_to_devices(), steps_per_execution=3)
        expected = fitted(tf.distribute.get_strategy(), rows().batch(5))
        np.testing.assert_allclose(found, expected, atol=1e-5)

    @parameterized.parameters(5, 7)
    def test_global_batches_give_the_one_device_result(self, size):
        expected = fitted(tf.distribute.get_strategy(), rows().batch(size))
        np.testing.assert_allclose(fitted(self.strategy, rows().batch(size)), expected, atol=1e-5)

    @parameterized.parameters("PER_WORKER", "PER_REPLICA")
    def test_own_batches_give_the_one_device_result(self, mode):
        def own(context):
            return rows(14).batch(3).shard(context.num_input_pipelines, context.input_pipeline_id)

        options = tf.distribute.InputOptions(True, tf.distribute.InputReplicationMode[mode])
        dataset = self.strategy.distribute_datasets_from_function(own, options)
        expected = fitted(tf.distribute.get_strategy(), rows(14).batch(6))
        np.testing.assert_allclose(fitted(self.strategy, dataset), expected, atol=1e-5)

    @parameterized.parameters(True, False)
    def test_a_lone_workers_batches_pass_through_no_python(self, from_function):
        numbers = tf.data.Dataset.range(6)
        dataset = (
            self.strategy.distribute_datasets_from_function(lambda _: numbers.batch(2))
            if from_function
            else self.strategy.experimental_distribute_dataset(numbers.batch(4))
        )
        iterator = iter(dataset)
        take = tf.function(lambda: next(iterator).values).get_concrete_function()
        self.assertEqual([op for op in take.graph.get_operations() if "PyFunc" in op.type], [])
        self.assertEqual([part.numpy().tolist() for part in take()], [[0, 1], [2, 3]])
        self.assertEqual([part.device[-5:] for part in next(iterator).values], GPUS)

    @parameterized.parameters((False, ["CPU:0"] * 2), (True, GPUS))
    def test_input_options_choose_the_device(self, placed, expected):
        mode = tf.distribute.InputReplicationMode.PER_REPLICA
        dataset = self.strategy.distribute_datasets_from_function(
            lambda _: tf.data.Dataset.range(4).batch(2),
            tf.distribute.InputOptions(False, mode, placed),
        )
        self.assertEqual([part.device[-5:] for part in next(iter(dataset)).values], expected)
