"""Runs `tests/cases` in one process and on workers over both transports.

Set TFDIST_TEST_SETUP to run all cases on another setup in place of the MPI one, such as mpi:2x2.
"""

import os

import pytest
from absl.testing import parameterized

import jobs

COMPARED = jobs.names(
    "keras_cases",
    "loop_cases",
    "workload_cases",
    "batch_cases",
    "view_cases",
    "random_cases",
    "partition_cases",
    "function_cases",
    "worker_cases",
    "api_cases",
    "shard_cases",
    "weight_cases",
    "window_cases",
)
SELF_CHECKING = jobs.names("strategy_cases", "input_cases", "record_cases", "loading_cases")
EVERYTHING = COMPARED + SELF_CHECKING
# The transports differ only below the collectives, so the second one needs few Keras cases.
TRANSPORT = [
    *SELF_CHECKING,
    *jobs.names("loop_cases", "shard_cases"),
    "keras_cases.fit_numpy",
    "keras_cases.predict_order",
    "keras_cases.steps_per_execution",
    "keras_cases.callbacks_share_one_folder",
    "batch_cases.synchronized_norm_one_row_short",
    "batch_cases.gradient_penalty",
    "worker_cases.rates_set_by_the_chief",
    "worker_cases.chief_predicts_and_evaluates_in_a_callback",
    "view_cases.own_batches_that_run_out",
    "workload_cases.weights_files_and_logs_in_one_folder",
    "workload_cases.chief_saves_alone",
]
# How a step is divided does not depend on where its replicas are, and one process tests that.
ON_WORKERS = [
    name
    for name in EVERYTHING
    if name in TRANSPORT
    or "own_" in name
    or not name.startswith(("batch", "partition", "view", "workload"))
] + [
    "partition_cases.random_layers_in_fit_evaluate_and_predict",
    "partition_cases.eager_draws",
    "workload_cases.distributed_dataset_given_to_fit",
    "workload_cases.every_row_once_with_unseeded_shuffles",
    "workload_cases.accumulation_with_loss_scaling_and_a_save",
]
SETUP = os.environ.get("TFDIST_TEST_SETUP")

pytestmark = pytest.mark.timeout(2 * jobs.DEADLINE)


def named(cases):
    return parameterized.named_parameters((name, name) for name in cases)


def expected(name):
    return jobs.on_one_device(name) if name in COMPARED else {}


class WorkersTestCase(parameterized.TestCase):
    """One job runs those of a class's cases that pytest has selected."""

    @pytest.fixture(autouse=True)
    def select_cases(self, request):
        tests = [item.name for item in request.session.items if item.cls is type(self)]
        self.cases = tuple(name for name in EVERYTHING if any(t.endswith(name) for t in tests))

    def check(self, setup, name):
        results = jobs.on_workers(setup, self.cases)[name]
        assert not isinstance(results, str), results
        for result in results:
            jobs.assert_same(result, expected(name))


class OneProcessTest(parameterized.TestCase):
    @named(EVERYTHING)
    def test_devices(self, name):
        strategy = jobs.mirrored(2 if os.environ.get("TFDIST_TEST_GPU") else 3)
        result = jobs.run_case(name, strategy, self.create_tempdir().full_path)
        jobs.assert_same(result, expected(name))


class MpiTest(WorkersTestCase):
    @named(EVERYTHING if SETUP else ON_WORKERS)
    def test_workers(self, name):
        self.check(SETUP or "mpi:2", name)


class CollectiveTest(WorkersTestCase):
    @named(TRANSPORT)
    def test_two_devices_each(self, name):
        self.check("workers:2x2", name)
