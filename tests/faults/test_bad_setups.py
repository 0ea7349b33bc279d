"""Mistakes in setting a strategy up, and where its timeout comes from."""

import os

import tensorflow as tf
from absl.testing import parameterized
from fault_harness import FaultTestCase

import strategies


class StartTest(FaultTestCase):
    def test_port_in_use(self):
        job = self.start("collective", "port_in_use")
        self.assert_fails(job, [0, 1], r"ValueError: TF_CONFIG gives .*, but that port is in use")

    def test_late_strategy_says_what_to_move(self):
        job = self.start("collective", "starts_late", after="op")
        self.assert_fails(job, [0, 1], "RuntimeError: TensorFlow has already started.* Move `")

    @parameterized.parameters(("mpi", "op"), ("mpiexec", "op"), ("collective", "seed"))
    def test_late_strategy_works(self, transport, after):
        self.assert_succeeds(self.start(transport, "starts_late", after=after))

    @parameterized.product(
        (
            {"devices": [], "message": "devices must be a non-empty list"},
            {"devices": "CPU:0", "message": "devices must be a non-empty list"},
            {"devices": ["CPU:0", "/cpu:0"], "message": "repeated device, '/cpu:0'"},
            {"devices": ["CPU:99"], "message": r"'CPU:99', which is unknown: .* \['CPU:0'"},
            {"devices": ["GPU:zero"], "message": "'GPU:zero', which is unknown"},
            {"devices": [0], "message": "names 0, which is unknown"},
            {"devices": 2, "message": "devices must be a non-empty list"},
        ),
        strategy=("MirroredStrategy", "MultiWorkerMirroredStrategy"),
    )
    def test_bad_devices(self, strategy, devices, message):
        with self.assertRaisesRegex(ValueError, message):
            getattr(strategies, strategy)(devices=devices)


class TimeoutSourceTest(parameterized.TestCase):
    def make(self, argument, option, variable):
        if "TFDIST_TIMEOUT" in os.environ:
            self.addCleanup(os.environ.update, TFDIST_TIMEOUT=os.environ["TFDIST_TIMEOUT"])
        self.addCleanup(os.environ.pop, "TFDIST_TIMEOUT")
        os.environ["TFDIST_TIMEOUT"] = variable
        options = tf.distribute.experimental.CommunicationOptions(timeout_seconds=option)
        return strategies.MultiWorkerMirroredStrategy(None, options, timeout=argument)

    @parameterized.parameters(
        (1, 2, "3", 1), (None, 2, "3", 2), (None, 0, "3", 3), (None, None, "", 600)
    )
    def test_order(self, argument, option, variable, expected):
        self.assertEqual(self.make(argument, option, variable)._workers.timeout, expected)

    @parameterized.parameters(
        (0, None, "", "timeout"),
        (None, -1, "", "CommunicationOptions.timeout_seconds"),
        (None, None, "10m", "TFDIST_TIMEOUT"),
    )
    def test_bad_value_names_its_source(self, argument, option, variable, source):
        with self.assertRaisesRegex(ValueError, f"^{source} must be a positive number"):
            self.make(argument, option, variable)
