"""Signals, forks, limits and odd text neither hide a fault nor cause one."""

import signal

from absl.testing import parameterized
from fault_harness import FaultTestCase


class EnvironmentTest(FaultTestCase):
    @parameterized.parameters((False, -signal.SIGTERM), (True, 7))
    def test_sigterm_does_what_it_did_before_the_strategy(self, handler, code):
        job = self.start("collective", "terminated", handler=handler)
        self.assertEqual([job.read("child-0"), job.exit_code(0), job.exit_code(1)], [code] * 3)

    @parameterized.parameters(("mpi", 0), ("mpi", 1), ("collective", 1))
    def test_a_forked_child_does_not_hide_a_death(self, transport, culprit):
        job = self.start(transport, "one_fails", fault="forks and dies", culprit=culprit)
        self.assert_fails(job, [1 - culprit], f"worker {culprit} died")

    def test_a_forked_child_lets_go_of_the_connection_to_mpiexec(self):
        self.assert_succeeds(self.start("mpiexec", "forks"))

    def test_sigterm_ends_a_child_that_was_just_forked(self):
        self.assert_succeeds(self.start("collective", "ends_its_children"))

    @parameterized.product(
        [{"culprit": c, "has_left": left} for c, left in ((0, False), (1, False), (1, True))],
        transport=("mpi", "mpiexec"),
    )
    def test_the_wait_at_exit_ends_if_a_rank_is_frozen(self, transport, culprit, has_left):
        job = self.start(transport, "freezes_at_the_end", culprit=culprit, has_left=has_left)
        message = f"Timed out after 2 s in shutdown, waiting for worker {culprit}"
        if transport == "mpiexec" or has_left:
            return self.assert_fails(job, [1 - culprit], message, within=12)
        # It has done all its work, and no launcher waits for its code to end the frozen one.
        self.assertEqual(job.exit_code(1 - culprit), 0)
        self.assertIn(message, job.log(1 - culprit))
        self.assertLess(job.seconds_from_fault_to_exit(1 - culprit), 12)

    def test_the_wait_at_exit_lasts_while_a_rank_works(self):
        self.assert_succeeds(self.start("mpi", "outlasts_the_timeout"))

    @parameterized.parameters(("odd bytes", r"ValueError: bad file \\udcff"), ("no text", "Mute"))
    def test_an_error_that_cannot_be_printed(self, kind, text):
        job = self.start("collective", "one_fails", fault=f"raises {kind}", culprit=1)
        self.assert_fails(job, [0], f"AbortedError: worker 1 raised {text}", "RAISED AbortedError")

    def test_many_open_files(self):
        job = self.start("collective", "one_fails", fault="leaves", culprit=1, files=1100)
        self.assert_fails(job, [0], "worker 1 left while")

    @parameterized.parameters(("collective", "1e300"), ("mpi", "1e10"))
    def test_a_huge_timeout(self, transport, seconds):
        options = {"early": 1, "seconds": 0, "env": {"TFDIST_TIMEOUT": seconds}}
        self.assert_succeeds(self.start(transport, "ends_early", **options))

    @parameterized.parameters("mpi", "collective")
    def test_a_gather_too_large_for_one_message(self, transport):
        self.assert_succeeds(self.start(transport, "gathers_in_parts", workers=3))

    def test_ranks_that_may_not_read_each_others_memory(self):
        variables = {"MPIR_CVAR_CH4_CMA_ENABLE": "0"}
        self.assert_succeeds(self.start("mpi", "moves_large_arrays", env=variables))

    def test_the_programs_own_mpi_errors_are_exceptions(self):
        self.assert_succeeds(self.start("mpi", "misuses_mpi"))
