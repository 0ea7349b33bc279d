"""Reading the stacks of running threads leaves the interpreter unharmed."""

import gc
import threading
import traceback

from absl.testing import absltest
from fault_harness import FaultTestCase

from strategies.health import stacks


def descend(depth, bottom):
    return descend(depth - 1, bottom) if depth else bottom()


class Garbage:
    """Only the collector can free it."""

    def __init__(self, on_free):
        self.cycle, self.on_free = self, on_free

    def __del__(self):
        self.on_free()


class StacksTest(absltest.TestCase):
    def test_no_finalizer_runs_while_a_stack_is_walked(self):
        """In one, the thread could return, and Python 3.11 would then read its freed frames."""
        is_deep, may_return, freed_in = threading.Event(), threading.Event(), []
        thread = threading.Thread(
            target=descend, args=(300, lambda: is_deep.set() or may_return.wait(30))
        )
        thread.start()
        self.addCleanup(thread.join)
        self.addCleanup(may_return.set)
        is_deep.wait(30)
        self.addCleanup(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(200)
        gc.collect(0)
        Garbage(lambda: freed_in.extend(frame.name for frame in traceback.extract_stack()))
        self.assertIn("in descend", stacks.of_this_process())
        gc.collect(0)
        self.assertNotEmpty(freed_in)
        self.assertNotIn("walk_stack", freed_in)
        self.assertTrue(gc.isenabled())


class WorkersTest(FaultTestCase):
    def test_a_healthy_job_reads_no_stack(self):
        self.assert_succeeds(self.start("mpi", "healthy_job_reads_no_stack"))
