"""Counts the page faults of steps that allocate and free the same memory, in a fresh process."""

import os
import platform
import subprocess
import sys

from absl.testing import absltest, parameterized

STEPS = """
import resource
from strategies.runtime import allocator

def faults_of_a_step():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * (4 << 20) for _ in range(5)]
    del blocks
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

allocator.tune(allocator.SETTINGS)
print([faults_of_a_step() for _ in range(4)][-1])
"""


def faults(**variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_"))}
    command = [sys.executable, "-c", STEPS]
    return int(subprocess.check_output(command, env={**inherited, **variables}, timeout=60))


@absltest.skipUnless(platform.libc_ver()[0] == "glibc", "Only glibc is tuned")
class HeapTest(parameterized.TestCase):
    def test_later_steps_take_no_fresh_pages(self):
        self.assertLess(faults(), 5)

    @parameterized.parameters(
        {"MALLOC_TOP_PAD_": "0"}, {"GLIBC_TUNABLES": "glibc.malloc.perturb=0"}
    )
    def test_the_users_settings_stand(self, **variables):
        self.assertGreater(faults(**variables), 5)
