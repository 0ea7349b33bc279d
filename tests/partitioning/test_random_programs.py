"""Random programs against one device. Set TFDIST_TEST_SEEDS, such as 100:300, to run others."""

import os

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import jobs
from cases.random_cases import run_program

SEEDS = range(*map(int, os.environ.get("TFDIST_TEST_SEEDS", "0:8").split(":")))


class RandomProgramTest(parameterized.TestCase):
    @parameterized.named_parameters((str(seed), seed) for seed in SEEDS)
    def test_seed(self, seed):
        got, want = (
            {key: np.asarray(value) for key, value in run_program(strategy, seed).items()}
            for strategy in (jobs.mirrored(2 + seed % 2), tf.distribute.get_strategy())
        )
        jobs.assert_same(got, want)
