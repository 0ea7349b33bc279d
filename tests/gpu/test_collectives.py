"""Collectives between GPUs. As a program, this is one worker that uses every GPU it sees."""

import os

import keras
import numpy as np
import ring_checks
import stand_in
import tensorflow as tf
from absl.testing import parameterized
from ring_checks import CHECKS, MODES

import jobs
import strategies

IS_STAND_IN = os.environ.get("TFDIST_TEST_GPU") == "stand-in"


def check_compression(strategy):
    """Each replica's gradient is beyond float16's range, and needs more bits than it has."""
    exact = np.float32([3e6, 1e6 + 1, -2.5e5])
    with strategy.scope():
        weight, optimizer = keras.Variable(np.zeros(3, "float32")), keras.optimizers.SGD(1.0)
        optimizer.build([weight])
    arguments = [tf.constant(exact)], [weight]
    tf.function(lambda: strategy.run(optimizer.apply, arguments), autograph=False)()
    np.testing.assert_allclose(weight.numpy(), -2 * exact, rtol=1e-3)
    assert weight.numpy()[1] != -2 * exact[1]


def check_everything(strategy, hint):
    assert strategy.extended._communicator.algorithm.hint == hint
    assert strategy.num_replicas_in_sync > 1
    for mode in MODES:
        for check in CHECKS.values():
            check(strategy, mode)
        totals = ring_checks.on_each(strategy, mode, lambda: ring_checks.all_reduce(tf.ones([4])))
        assert tuple(total.backing_device for total in totals) == strategy.extended.worker_devices


class CollectivesTest(parameterized.TestCase):
    @parameterized.parameters(
        # On hardware, this process has two parts of one GPU, which NCCL refuses.
        (None, "nccl" if IS_STAND_IN else "ring", ["GPU:1", "GPU:0"]),
        (strategies.HierarchicalCopyAllReduce(), "ring", None),
        (strategies.ReductionToOneDevice(), None, None),
    )
    def test_one_process(self, ops, hint, devices):
        check_everything(strategies.MirroredStrategy(devices, ops), hint)

    @parameterized.parameters("collective", "mpi")
    def test_nccl_on_two_workers(self, transport):
        if len(tf.config.list_physical_devices("GPU")) < 2:
            self.skipTest("Needs two GPUs")
        job = jobs.launch(["run", "-n", 2, "--transport", transport, __file__], 280)
        self.assertEqual(job.returncode, 0, job.stderr[-6000:])
        if not IS_STAND_IN:
            self.assertIn("NCCL INFO", job.stdout + job.stderr)  # Without it, the ring is used.


def main():
    os.environ["NCCL_DEBUG"] = "INFO"
    for gpu in tf.config.list_physical_devices("GPU"):
        tf.config.experimental.set_memory_growth(gpu, True)  # The test process holds some memory.
    strategy = strategies.MultiWorkerMirroredStrategy(timeout=90)
    assert not IS_STAND_IN or stand_in.counts()["communicators"] == 1
    check_everything(strategy, "nccl")
    for name in ("fp16", "bf16"):
        check_compression(strategies.MultiWorkerMirroredStrategy(compression=name))
    assert not IS_STAND_IN or stand_in.counts()["communicators"] == 1


if __name__ == "__main__":
    main()
