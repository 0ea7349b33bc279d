"""Starts TensorFlow's collective server and its coordination service."""

import re
import signal
import socket
from collections.abc import Sequence

import tensorflow as tf

from strategies.cluster import ports
from strategies.cluster.addresses import split_address
from strategies.health import reports
from strategies.health.timeout import Deadline
from strategies.runtime import signals
from strategies.transport import forks
from tfdist_values import _tf

_LEADER = "/job:worker/replica:0/task:0"
# The service cannot tell a pause from a death, so its heartbeat is left to our own checks.
_NEVER_MS = 30 * 24 * 3600 * 1000

# The cluster that the server belongs to. It cannot be stopped, and so outlives any process group.
cluster: tuple[str, ...] = ()


def start_server(addresses: Sequence[str], index: int, source: str, seconds: float) -> None:
    """Returns once every worker has started. Whatever their jobs, they are tasks of one here."""
    global cluster
    context, deadline = _tf.context.context(), Deadline("start-up", seconds)
    if context._context_handle is not None:
        raise RuntimeError(
            "TensorFlow has already started, and its collectives can only be enabled before "
            "that. Move `strategy = strategies.MultiWorkerMirroredStrategy()` to the top of the "
            "program, before any tensor, variable, dataset, model or other strategy is made and "
            "before tf.config.list_logical_devices() is called."
        )
    if ports.is_taken(addresses[index]):
        raise ValueError(
            f"{source} gives this worker the address {addresses[index]}, but that port is in "
            "use. End the process that holds it, which may be left from an earlier run or have "
            "the same task index, or choose another port (under Slurm, with TFDIST_BASE_PORT)."
        )
    chief = addresses[0]
    if index and (late := deadline.poll(lambda: ports.probe(chief), lambda: f"worker 0 ({chief})")):
        raise tf.errors.DeadlineExceededError(None, None, late)
    task = f"/job:worker/task:{index}"
    context.configure_collective_ops(_LEADER, (), device_filters=(task,))
    context.configure_coordination_service(
        "standalone",
        _LEADER,
        # The chief's deadline must pass first: only it knows who is absent.
        cluster_register_timeout_in_ms=int(1000 * (seconds if index == 0 else seconds + 5)),
        heartbeat_timeout_in_ms=_NEVER_MS,
    )
    context.coordination_service.cluster_register_with_barrier = True
    context.coordination_service.agent_destruction_without_shutdown = True
    server = tf.train.ServerDef(
        cluster=tf.train.ClusterSpec({"worker": list(addresses)}).as_cluster_def(),
        default_session_config=context.config,
        job_name="worker",
        task_index=index,
        protocol="grpc",
    )
    context.enable_collective_ops(server)
    try:
        # The coordination service takes over SIGTERM, and only makes a note of it.
        with (
            signals.restored(signal.SIGTERM),
            signals.ctrl_c_kills(),
            ports.warn_if_slow(addresses),
        ):
            context.ensure_initialized()
    except tf.errors.OpError as error:
        raise _explained(error, addresses, index, deadline) from error
    cluster = tuple(addresses)
    port = split_address(addresses[index])[1]
    forks.close_in_children(lambda held: _is_on_port(held, port))


def _is_on_port(held: socket.socket, port: int) -> bool:
    return held.family in (socket.AF_INET, socket.AF_INET6) and held.getsockname()[1] == port


def _explained(
    error: tf.errors.OpError, addresses: Sequence[str], index: int, deadline: Deadline
) -> tf.errors.OpError:
    named = error.message.partition("timed out task names")[2].partition("Additional GRPC")[0]
    absent = {int(task) for task in re.findall(r"task:(\d+)", named)}
    absent = absent or {w for w, a in enumerate(addresses) if w != index and not ports.probe(a)}
    if not absent:
        return error
    names = ", ".join(f"worker {worker} ({addresses[worker]})" for worker in sorted(absent))
    message = deadline.message(names)
    reports.note_failure(index, min(absent), message)
    return tf.errors.DeadlineExceededError(None, None, message)


def abort(error: Exception) -> None:
    """Frees every blocked TensorFlow collective. None can run in this process afterwards."""
    _tf.context.context().abort_collective_ops(tf.errors.ABORTED, str(error))
