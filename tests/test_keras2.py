"""Runs the Keras 2 cases. Importing `tf_keras` changes TensorFlow, so this process never does."""

import os
import re
from unittest import mock

import pytest
from absl.testing import parameterized

import jobs

SOURCE = (jobs.TESTS / "cases/keras2_cases.py").read_text()
CASES = tuple(f"keras2_cases.{name}" for name in re.findall(r"^def case_(\w+)", SOURCE, re.M))
# The transports differ only below the collectives, so the second one needs few cases.
TRANSPORT = (
    "keras2_cases.fit_evaluate_and_predict_uneven",
    "keras2_cases.checkpoints_and_resuming_from_a_backup",
    "keras2_cases.custom_loop",
)
SETUPS = {"mirrored:2": CASES, "mpi:2": CASES, "workers:2": TRANSPORT}

pytestmark = pytest.mark.timeout(2 * jobs.DEADLINE)


def results(setup, name):
    with mock.patch.dict(os.environ, TF_USE_LEGACY_KERAS="1"):
        by_worker = jobs.on_workers(setup, SETUPS.get(setup, CASES))[name]
    assert not isinstance(by_worker, str), by_worker
    return by_worker


class Keras2Test(parameterized.TestCase):
    @parameterized.named_parameters(
        (f"{setup.partition(':')[0]}_{name}", setup, name)
        for setup, names in SETUPS.items()
        for name in names
    )
    def test(self, setup, name):
        (expected,) = results("plain:1", name)
        for result in results(setup, name):
            jobs.assert_same(result, expected)
