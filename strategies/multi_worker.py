"""Training on several processes, each with one device or more."""

from collections.abc import Iterable, Iterator, Sequence

import tensorflow as tf

from strategies.base import SynchronousStrategy
from strategies.checkpoint import preemption, saver
from strategies.cluster.devices import is_gpu, make_virtual_cpus, visible_gpus
from strategies.cluster.discovery import discover
from strategies.cluster.membership import Membership
from strategies.collectives.compression import find_compression
from strategies.collectives.host import Workers
from strategies.health.timeout import resolve_timeout
from strategies.runtime import traces, versions
from strategies.runtime.unwrapping import unwrapped
from strategies.transport import join
from strategies.transport.gpu_division import own_gpus


class MultiWorkerMirroredStrategy(SynchronousStrategy):
    """Keeps a copy of every variable on each device of each worker.

    Every worker runs the same program. With no cluster, this process is the only worker.

    Data on the host goes over MPI where the workers can start it, and else over TensorFlow's
    collectives. The repr says which.

    Args:
        cluster_resolver: Who the workers are. By default TF_CONFIG, an MPI launcher, Slurm or
            Kubeflow Trainer says.
        communication_options: A `tf.distribute.experimental.CommunicationOptions`.
        devices: This worker's devices. By default every visible GPU, or else one CPU. Workers
            that see the same GPUs divide them.
        transport: "mpi" or "collective". By default TFDIST_TRANSPORT, else the first that works.
        timeout: The seconds to wait for another worker. By default the options'
            `timeout_seconds`, else TFDIST_TIMEOUT, else 600.
        compression: "fp16" or "bf16", to halve the gradients that travel between workers.
        sync_batch_norm: Whether batch normalisation uses the whole batch's statistics. False saves
            two exchanges a step for each such layer, and gives up the one-device result.
        shard_optimizer: Whether each replica keeps and updates only its part of an optimizer's
            state. The result and the saved files are the same, but saving needs every worker.
        shard_weights: Whether each replica keeps only its part of every large variable, of its
            gradient and of its optimizer state. Reading or saving one then needs every worker.

    Raises:
        ValueError: If an argument or the cluster's description is wrong, or the chief turns this
            worker away.
        tf.errors.DeadlineExceededError: If a worker does not arrive within the timeout.

    Examples:
        >>> strategy = strategies.MultiWorkerMirroredStrategy()
        >>> strategy.num_workers, strategy.is_chief
        (1, True)
    """

    def __init__(
        self,
        cluster_resolver: tf.distribute.cluster_resolver.ClusterResolver | None = None,
        communication_options: tf.distribute.experimental.CommunicationOptions | None = None,
        *,
        devices: Sequence[str | tf.config.LogicalDevice] | None = None,
        transport: str | None = None,
        timeout: float | None = None,
        compression: str | None = None,
        sync_batch_norm: bool = True,
        shard_optimizer: bool = False,
        shard_weights: bool = False,
    ) -> None:
        versions.check()  # Joining the cluster already leans on TensorFlow's internals.
        seconds = resolve_timeout(timeout, getattr(communication_options, "timeout_seconds", None))
        compress = find_compression(compression)
        devices = list(devices) if isinstance(devices, Iterator) else devices  # It is read again.
        make_virtual_cpus(devices)  # Joining starts TensorFlow.
        membership = discover(cluster_resolver, transport)
        if membership.transport != "local":
            devices = own_gpus(membership, seconds, wanted=devices is None) or devices
        workers = Workers(join.join(membership, seconds), seconds, compress)
        if workers.process_group and workers.process_group.transport.name == "mpi":
            on_gpus = isinstance(devices, Iterable) and set(map(is_gpu, devices)) == {True}
            on_gpus = on_gpus or (devices is None and bool(visible_gpus()))
            if all(workers.gather_json("start-up", on_gpus)):
                join.start_server(membership, seconds)  # NCCL's ranks connect through it.
        if workers.size > 1:
            saver.install(_workers_of)
            preemption.install()
            traces.install(workers.index)
        resolver = cluster_resolver or _resolver(membership, workers)
        super().__init__(
            workers,
            devices,
            None,
            communication_options,
            resolver,
            sync_batch_norm,
            shard_optimizer,
            shard_weights,
        )

    def __repr__(self) -> str:
        transport = "local"
        if group := self._workers.process_group:
            transport = f"{group.transport.name} (host data goes over {group.transport.route()})"
        return (
            f"<MultiWorkerMirroredStrategy: worker {self.worker_index} of {self.num_workers}, "
            f"{self.num_replicas_in_sync} replicas, transport {transport}>"
        )


def _workers_of(saved: object) -> Workers | None:
    """Returns the workers that have a copy of `saved`, if it is a variable of this strategy."""
    strategy = getattr(unwrapped(saved), "_distribute_strategy", None)
    return strategy._workers if isinstance(strategy, MultiWorkerMirroredStrategy) else None


def _resolver(
    membership: Membership, workers: Workers
) -> tf.distribute.cluster_resolver.ClusterResolver:
    """Returns the resolver that programs written for tf.distribute ask who they are."""
    task_type, task_id = membership.task_type, membership.task_id
    jobs = {job: list(addresses) for job, addresses in membership.jobs.items()}
    if not jobs and workers.size > 1:  # MPI has no addresses to give.
        task_type, task_id = "worker", workers.index
        jobs = {"worker": [f"rank-{rank}:0" for rank in range(workers.size)]}
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(jobs), task_type=task_type, task_id=task_id if task_type else None
    )
