"""Cases of `tests/cases` on two GPUs, against one GPU, and what a step copies."""

import functools

import gpu_copies
import numpy as np
import pytest
import stand_in
import tensorflow as tf
from absl.testing import parameterized
from tensorflow.python.eager import context
from test_collectives import IS_STAND_IN

import jobs
import strategies

CASES = (
    "keras_cases.uneven_last_batch",
    "keras_cases.model_checkpoint",
    "api_cases.export_concrete_function_of_running_mean",
    "partition_cases.random_layers_in_fit_evaluate_and_predict",
    "batch_cases.synchronized_norm_one_row_short",
    "weight_cases.tied_frozen_and_adapted_weights",
    "weight_cases.a_lookup_that_is_placed_with_its_table",
)
on_the_stand_in = pytest.mark.skipif(not IS_STAND_IN, reason="Needs the stand-in GPU")

stock = functools.cache(tf.distribute.MirroredStrategy)  # Two would use the same keys.


class OneProcessTest(parameterized.TestCase):
    @parameterized.parameters(*CASES)
    def test_case(self, name):
        result = jobs.run_case(name, jobs.mirrored(2), self.create_tempdir().full_path)
        jobs.assert_same(result, jobs.on_one_device(name))

    def test_doctor(self):
        job = jobs.launch(["doctor", "--gpu"], 280)
        self.assertEqual(job.returncode, 0, job.stdout + job.stderr)
        self.assertNotIn("tests no hardware", job.stdout)


@on_the_stand_in
class WorkersTest(parameterized.TestCase):
    @parameterized.parameters(*CASES)
    def test_case(self, name):
        results = jobs.on_workers("mpi:2", CASES)[name]
        assert not isinstance(results, str), results
        for result in results:
            jobs.assert_same(result, jobs.on_one_device(name))


@on_the_stand_in
class CopiesTest(parameterized.TestCase):
    @parameterized.named_parameters(gpu_copies.MODELS.items())
    def test_a_step_copies_no_more_than_under_tf_distribute(self, build):
        context.enable_run_metadata()
        self.addCleanup(context.disable_run_metadata)
        ours = gpu_copies.counts_of_a_step(strategies.MirroredStrategy(), build)
        graphs = [
            g for f in context.export_run_metadata().function_graphs for g in f.partition_graphs
        ]
        theirs = gpu_copies.counts_of_a_step(stock(), build)
        for name in ("copies to the host", "copies to a GPU"):
            self.assertBetween(ours[name], 1, theirs[name], name)
        # Any layer that ran on the CPU would need its activations there.
        self.assertLessEqual(ours["bytes to the host"], theirs["bytes to the host"])
        costly = [n for g in graphs for n in g.node if "MatMul" in n.op or "Conv2D" in n.op]
        self.assertEqual({node.device[-5:] for node in costly}, {"GPU:0", "GPU:1"})

    def test_all_dtypes_and_strategies_share_one_communicator(self):
        strategies.MirroredStrategy()
        before = stand_in.counts()
        for dtype in ("float16", "bfloat16", "float32", "float64"):
            strategy = strategies.MirroredStrategy()
            total = strategy.reduce("SUM", strategy.run(lambda d=dtype: tf.ones([2], d)))
            np.testing.assert_array_equal(total, [2, 2])
        self.assertEqual(stand_in.counts()["communicators"], before["communicators"])
        self.assertEqual(stand_in.counts()["collectives"], before["collectives"] + 8)
