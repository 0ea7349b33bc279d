"""Workers whose ports and connections are under test: `network_scenarios.py NAME JSON`."""

import json
import os
import sys
import time

import numpy as np
import tensorflow as tf
from fault_scenarios import ME, make_step, mark_fault, publish, use_cpus, wait_for

import strategies
from strategies.transport import admission, grpc_start, mpich


def works_until_released(
    seconds=None, gpus=0, idle=0, lacks_mpi=None, imports_mpi=False, finalizes=False
):
    """Exchanges between every pair of workers, before and after the test looks at the job."""
    mpich._TRIAL_SECONDS = float(os.environ.get("TRIAL_SECONDS", 30))
    if gpus:
        os.environ["TFDIST_CPUS_AS_GPUS"] = "1"
        use_cpus(1 + gpus)
    if lacks_mpi == ME:
        os.environ["MPI4PY_LIBMPI"] = "/missing/libmpi.so"
    if imports_mpi:
        from mpi4py import MPI
    mark_fault()
    strategy = strategies.MultiWorkerMirroredStrategy()
    if seconds:  # Start-up on a busy machine could miss a short timeout.
        strategy = strategies.MultiWorkerMirroredStrategy(timeout=seconds)
    step = make_step(strategy, traced=True)
    publish(f"ready-{ME}", {"repr": repr(strategy), "nccl": os.environ.get("NCCL_SOCKET_IFNAME")})
    wait_for("released")
    time.sleep(idle)
    np.testing.assert_array_equal(step(), [strategy.num_replicas_in_sync] * 3)
    for root in range(strategy.num_workers):
        assert strategy.broadcast_object(bytes([ME]) * 300_000, root) == bytes([root]) * 300_000
    if finalizes:
        from mpi4py import MPI

        assert MPI.COMM_WORLD.allgather(ME) == list(range(strategy.num_workers))
        assert not {"PMI_FD", "PMI_RANK", "UCX_TLS"} & set(os.environ)
        strategy._workers.process_group.close()
        MPI.Finalize()


def is_called_while_the_server_listens():
    """Another program connects in the moment between the server's start and its closing."""
    connect_to_all = grpc_start._connect_to_all

    def connect_late(addresses, index):
        if index == 1:
            publish("listening", addresses[1])
            wait_for("called")
        connect_to_all(addresses, index)

    grpc_start._connect_to_all = connect_late
    works_until_released()


def idles(heeds_the_user):
    if heeds_the_user:
        grpc_start._CHANNEL_OPTIONS = "grpc.enable_http_proxy=0"
    os.environ["TF_GRPC_DEFAULT_OPTIONS"] = "grpc.client_idle_timeout_ms=1000"
    publish("released", True)
    works_until_released(idle=3)


def joins(announces=False):
    def call_and_announce(membership, call_chief=admission.call_chief):
        if link := call_chief(membership):
            mark_fault()
            publish("admitted", True)
        return link

    if announces:
        admission.call_chief = call_and_announce
    mark_fault()
    strategies.MultiWorkerMirroredStrategy().barrier()


def moves_arrays():
    """Compares each of the transport's collectives with NumPy, at sizes around every threshold."""
    strategy = strategies.MultiWorkerMirroredStrategy()
    group, count = strategy._workers.process_group, strategy.num_workers
    rng = np.random.default_rng(count)
    dtypes = ("float32", "float64", "int32", "int64", "float16", tf.bfloat16.as_numpy_dtype)
    same = np.testing.assert_array_equal
    with group.exchange("arrays", 60) as transport:
        for position, size in enumerate([1, count + 1, 4000, *rng.integers(1, 1_500_000, 3)] * 2):
            parts = rng.integers(-9, 9, (count, size), "int8").astype(dtypes[position * 7 // 6 % 6])
            same(transport.sum(parts[ME]), parts.sum(0, parts.dtype), strict=True)
        for size in (1, 500_001):
            parts = rng.integers(-9, 9, (count, count * size)).astype("float32")
            own = transport.reduce_scatter(parts[ME])
            same(transport.gather(own.view(np.uint8)).view("float32").ravel(), parts.sum(0))
        for position, size in enumerate([1, 5_000_000 // count, *rng.integers(1, 5000, 2 * count)]):
            rows, root = rng.integers(0, 256, (count, size), "uint8"), position % count
            same(transport.gather(rows[ME]), rows, strict=True)
            same(transport.broadcast(rows[ME].copy(), root), rows[root], strict=True)
        for longest in (0, 9, 300_000):
            sizes = rng.integers(0, longest + 1, (count, count))
            parts = [[rng.integers(0, 256, size, "uint8") for size in row] for row in sizes]
            for received, row in zip(transport.all_to_all(parts[ME]), parts, strict=True):
                same(received, row[ME], strict=True)
        # Rounding depends on the order of a sum, and all workers must still get the same bits.
        total = transport.sum(rng.normal(size=(count, 1000)).astype("float32")[ME])
        same(transport.gather(total.view(np.uint8)), [total.view(np.uint8)] * count)


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
