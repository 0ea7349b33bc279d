"""What a strategy takes from the process, and what it gives back."""

from absl.testing import parameterized
from fault_harness import FaultTestCase


class ProcessGroupTest(FaultTestCase):
    @parameterized.parameters(
        ("collective", "goes over TensorFlow's collectives"),
        ("mpiexec", "goes over MPI"),
        ("mpi", "goes over MPI"),
    )
    def test_closes_and_forms_again(self, transport, route):
        job = self.start(transport, "closes_and_joins_again")
        self.assert_succeeds(job)
        self.assertIn(route, job.read("repr-1"))

    def test_one_replica_starts_no_thread_and_takes_no_signal_descriptor(self):
        self.assert_succeeds(self.start("collective", "one_replica", workers=1))

    def test_only_a_checkpoint_of_distributed_variables_is_agreed_on(self):
        job = self.start("mpi", "saves_plain_and_distributed")
        self.assert_succeeds(job)
        self.assertEmpty(list(job.folder.glob(".tfdist-*")))
