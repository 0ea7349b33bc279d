"""A card waits for the host no more often than under tf.distribute: benchmarks/host_waits.py."""

import importlib.util
import os
from unittest import mock

import tensorflow as tf
from absl.testing import parameterized

import jobs
import strategies

_spec = importlib.util.spec_from_file_location(
    "host_waits", jobs.TESTS.parent / "benchmarks/host_waits.py"
)
host_waits = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(host_waits)


class HostWaitsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.dict(os.environ, TFDIST_CPUS_AS_GPUS="1"))

    @parameterized.parameters(
        ("With synchronised batch norm", 5), ("Three losses", 1), ("Four buckets", 4)
    )
    def test_one_crossing_in_and_one_out(self, name, least_collectives):
        build, size = host_waits.MODELS[name]
        strategy = strategies.MirroredStrategy(host_waits.CARDS, bytes_per_pack=size)
        counts = host_waits.count(host_waits.graphs_of_a_step(strategy, build))
        self.assertGreaterEqual(counts.collectives, least_collectives)
        self.assertEqual((counts.crossings, counts.callbacks_after_a_card), (2, 0))

    def test_a_step_finds_its_rows_on_the_cards(self):
        strategy = strategies.MirroredStrategy(host_waits.CARDS)
        nodes = [n for g in host_waits.graphs_of_a_step(strategy, host_waits.dense) for n in g.node]
        rows = [n for n in nodes if n.op == "_Arg" and n.attr["T"].type == tf.float32]
        on_cards = [node.device[-5:] for node in rows if not host_waits.is_host(node.device)]
        self.assertCountEqual(on_cards, 2 * host_waits.CARDS)

    @parameterized.parameters(True, False)
    def test_a_lone_workers_batches_pass_through_no_python(self, from_function):
        strategy = strategies.MirroredStrategy(host_waits.CARDS)
        rows = tf.data.Dataset.range(6)
        dataset = (
            strategy.distribute_datasets_from_function(lambda _: rows.batch(2))
            if from_function
            else strategy.experimental_distribute_dataset(rows.batch(4))
        )
        iterator = iter(dataset)
        take = tf.function(lambda: next(iterator).values).get_concrete_function()
        self.assertEqual([op for op in take.graph.get_operations() if "PyFunc" in op.type], [])
        self.assertEqual([part.numpy().tolist() for part in take()], [[0, 1], [2, 3]])
        self.assertEqual([part.device[-5:] for part in next(iterator).values], host_waits.CARDS)

    @parameterized.parameters((False, ["CPU:0"] * 2), (True, host_waits.CARDS))
    def test_input_options_choose_the_device(self, placed, expected):
        mode = tf.distribute.InputReplicationMode.PER_REPLICA
        dataset = strategies.MirroredStrategy(host_waits.CARDS).distribute_datasets_from_function(
            lambda _: tf.data.Dataset.range(4).batch(2),
            tf.distribute.InputOptions(False, mode, placed),
        )
        self.assertEqual([part.device[-5:] for part in next(iter(dataset)).values], expected)
