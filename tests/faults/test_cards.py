"""Workers on cards, for which virtual CPUs stand in."""

from absl.testing import parameterized
from fault_harness import FaultTestCase


class CardsTest(FaultTestCase):
    @parameterized.product(
        (
            {"cards": [4, 4], "expected": [["CPU:1", "CPU:2"], ["CPU:3", "CPU:4"]]},
            {"cards": [1, 2], "expected": [["CPU:1"], ["CPU:1", "CPU:2"]]},
        ),
        transport=("collective", "mpi"),
    )
    def test_workers_divide_only_the_cards_that_all_see(self, transport, cards, expected):
        job = self.start(transport, "card.divides", cards=cards)
        self.assert_succeeds(job)
        self.assertEqual([job.read(f"cards-{index}") for index in range(2)], expected)

    @parameterized.parameters("collective", "mpi")
    def test_a_peer_that_dies_in_a_device_collective_is_named(self, transport):
        job = self.start(transport, "card.lost_in_a_device_collective", fault="SIGKILL")
        self.assert_fails(job, [0], "worker 1 died .*a collective between the devices")

    @parameterized.parameters("collective", "mpiexec")
    def test_a_peer_that_freezes_in_one_is_named(self, transport):
        job = self.start(transport, "card.lost_in_a_device_collective", fault="SIGSTOP", seconds=3)
        self.assert_fails(job, [0], "between the devices, waiting for worker 1 .no ans", within=13)

    def test_prefetched_rows_give_the_one_device_result(self):
        job = self.start("collective", "card.fits")
        self.assertEqual([job.exit_code(0), job.exit_code(1)], [0, 0], job.logs())

    def test_compression(self):
        job = self.start("collective", "card.compressed")
        self.assertEqual([job.exit_code(0), job.exit_code(1)], [0, 0], job.logs())
