"""Which algorithm the devices, `cross_device_ops` and `CommunicationOptions` select."""

import tensorflow as tf
from absl.testing import parameterized

import strategies
from strategies.cluster import gpus
from strategies.collectives.communicator import Communicator
from strategies.collectives.cross_device_ops import Algorithm, choose_algorithm
from strategies.collectives.host import Workers
from strategies.runtime.logs import logger

CPUS = ["CPU:0", "CPU:1"]
OWN_GPUS = {"all_gpus": True, "shared_gpu": False}
ONE_GPU = {"all_gpus": True, "shared_gpu": True}
NO_GPUS = {"all_gpus": False, "shared_gpu": True}


class AlgorithmChoiceTest(parameterized.TestCase):
    @parameterized.parameters(
        ("AUTO", OWN_GPUS, "nccl"),
        ("NCCL", OWN_GPUS, "nccl"),
        ("RING", OWN_GPUS, "ring"),
        ("RING", ONE_GPU, "ring"),
        ("AUTO", NO_GPUS, None),
        ("RING", NO_GPUS, None),
    )
    def test_implementation(self, implementation, devices, hint):
        with self.assertNoLogs(logger, "WARNING"):
            self.assertEqual(choose_algorithm(None, implementation, **devices), Algorithm(hint))

    @parameterized.parameters(
        (None, "AUTO", ONE_GPU, "ring", "share one GPU"),
        (None, "NCCL", ONE_GPU, "ring", "share one GPU"),
        (strategies.NcclAllReduce(), "AUTO", ONE_GPU, "ring", "share one GPU"),
        (None, "NCCL", NO_GPUS, None, "will not be used"),
        (strategies.NcclAllReduce(), "AUTO", NO_GPUS, None, "will not be used"),
    )
    def test_fallback_warns(self, ops, implementation, devices, hint, warning):
        with self.assertLogs(logger, "WARNING") as logs:
            self.assertEqual(choose_algorithm(ops, implementation, **devices).hint, hint)
        self.assertIn(warning, logs.output[0])

    @parameterized.parameters(strategies, tf.distribute)
    def test_cross_device_ops(self, module):
        one_device = strategies.ReductionToOneDevice("CPU:1", tf.add_n)
        for ops, expected in [
            (module.NcclAllReduce(3), Algorithm("nccl", 3)),
            (module.HierarchicalCopyAllReduce(0), Algorithm("ring", 0)),
            (module.ReductionToOneDevice("CPU:1", tf.add_n), Algorithm(one_device=one_device)),
        ]:
            self.assertEqual(choose_algorithm(ops, "AUTO", **OWN_GPUS), expected)

    def test_one_device_adds_where_and_how_it_is_told(self):
        seen = []

        def add(tensors):
            seen.append(total := tf.add_n(tensors))
            return total

        strategy = strategies.MirroredStrategy(CPUS, strategies.ReductionToOneDevice("CPU:3", add))
        self.assertEqual(strategy.reduce("SUM", strategy.run(lambda: tf.constant(2.0))), 4)
        self.assertEndsWith(seen[0].device, "CPU:3")

    def test_communication_options_reach_the_choice(self):
        experimental = tf.distribute.experimental
        options = experimental.CommunicationOptions(
            bytes_per_pack=64, implementation=experimental.CommunicationImplementation.NCCL
        )
        with self.assertLogs(logger, "WARNING"):
            strategy = strategies.MultiWorkerMirroredStrategy(None, options, devices=CPUS)
        self.assertEqual(strategy.extended._communicator.bytes_per_pack, 64)

    def test_cpus_and_gpus_never_share_a_ring(self):
        devices = ["/device:CPU:0", "/device:GPU:0"]
        self.assertIsNone(
            Communicator(devices, [devices], Workers(None, 9), Algorithm("ring"))._ring
        )

    @parameterized.parameters(
        (("0", ["GPU-aa"], "h"), ("0", ["GPU-bb"], "h"), False),  # As Slurm confines tasks.
        (("0", ["GPU-aa"], "pod1"), ("0", ["GPU-aa"], "pod2"), True),
        (("1", ["GPU-aa", "GPU-bb"], "h"), ("GPU-b", ["GPU-aa", "GPU-bb"], "h"), True),
        (("MIG-1", ["GPU-aa"], "h"), ("MIG-2", ["GPU-aa"], "h"), False),
        (("0", [], "h"), ("0", [], "h"), True),
        (("0", [], "h1"), ("0", [], "h2"), False),
    )
    def test_whether_two_workers_share_a_gpu(self, one, other, shared):
        self.assertEqual(gpus.identity(*one) == gpus.identity(*other), shared)

    def test_bad_choices(self):
        with self.assertRaisesRegex(TypeError, "cross_device_ops must be"):
            strategies.MirroredStrategy(CPUS, "nccl")
        for num_packs in (-1, 1.5, None):
            with self.assertRaisesRegex(ValueError, "num_packs"):
                strategies.NcclAllReduce(num_packs)
