"""Signals, forks, limits and odd text neither hide a fault nor cause one."""

import signal

from absl.testing import parameterized
from fault_harness import FaultTestCase


class EnvironmentTest(FaultTestCase):
    @parameterized.parameters((False, -signal.SIGTERM), (True, 7))
    def test_sigterm_does_what_it_did_before_the_strategy(self, handler, code):
        job = self.start("collective", "terminated", handler=handler)
        self.assertEqual([job.read("child-0"), job.exit_code(0), job.exit_code(1)], [code] * 3)
