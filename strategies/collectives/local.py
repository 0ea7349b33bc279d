"""Collectives between the replicas of one process while a graph runs, inside any control flow.

Each replica sends its tensors to the first, which combines them and sends the result back.
Queues carry them: they hold no thread while they wait, take any dtype and shape, and copy nothing.
"""

import contextlib
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from strategies.cluster.devices import is_gpu
from strategies.collectives.host import Workers
from strategies.health import watchdog
from strategies.health.timeout import Deadline
from strategies.runtime import graphs, logs
from strategies.transport import callers

Combine = Callable[[list[list[tf.Tensor]]], list[tf.Tensor]]

# A replica's status is its count of collectives, plus this times the number of the one it is in.
_SITE = 1 << 40
_MISMATCH = "Every replica must run the same collectives in the same order, but replica"


class LocalCollectives:
    """Traces each replica's side of a collective, and ends a wait for one that never comes."""

    def __init__(self, devices: Sequence[str], first_replica: int, workers: Workers) -> None:
        replicas, self._all_cpus = len(devices), not any(map(is_gpu, devices))
        self._first_replica, self._workers, self._host = first_replica, workers, workers.host
        self._statuses = [
            graphs.plain_variable(np.int64(0), self._host, "tfdist_status") for _ in range(replicas)
        ]
        with tf.init_scope(), tf.device(self._host):
            self._inboxes = {replica: _queue() for replica in range(1, replicas)}
            self._outboxes = {replica: _queue() for replica in range(1, replicas)}
        self._sites: dict[str, int] = {}
        self._lock = threading.RLock()
        self._exclusive = callers.CallerLock()
        self._running = 0
        self._dirty = False
        self._failure: Exception | None = None
        self._deadline = Deadline("", workers.timeout)
        self._last_seen: list[int] | None = None
        self._missing = ""
        if replicas * workers.size > 1:
            watchdog.watch(self)

    def exchange(
        self, replica: int, signature: str, tensors: list[tf.Tensor], combine: Combine
    ) -> list[tf.Tensor]:
        """Returns `combine` of all replicas' tensors, which must keep their number and dtypes.

        It runs after the replica's earlier ones, and where the watchdog sees it. A replica that is
        still computing its tensors does not count as waiting.
        """
        graphs.require([self])
        site = self._sites.setdefault(signature, len(self._sites) + 1) * _SITE
        with tf.control_dependencies(tensors):
            ready = tf.no_op()
        with tf.control_dependencies([ready]):
            entered = self._add_to_status(replica, site + 1)
        with tf.control_dependencies([entered]):
            results = self._exchange(replica, signature, tensors, combine)
        with tf.control_dependencies(results):
            self._add_to_status(replica, -site)
        return results

    def _add_to_status(self, replica: int, amount: int) -> tf.Operation:
        with tf.device(self._host):
            handle, value = self._statuses[replica].handle, tf.constant(amount, tf.int64)
            return tf.raw_ops.AssignAddVariableOp(resource=handle, value=value)

    def _exchange(
        self, replica: int, signature: str, tensors: list[tf.Tensor], combine: Combine
    ) -> list[tf.Tensor]:
        dtypes = [tensor.dtype for tensor in tensors]
        if replica > 0:
            with tf.control_dependencies([self._send(self._inboxes[replica], signature, tensors)]):
                return self._receive(self._outboxes[replica], signature, dtypes, 0, replica)
        parts = [self._receive(box, signature, dtypes, r, 0) for r, box in self._inboxes.items()]
        results = combine([tensors, *parts])
        sent = [self._send(box, signature, results) for box in self._outboxes.values()]
        with tf.control_dependencies(sent):
            return [tf.identity(results[0]), *results[1:]]

    def _bundling_device(self) -> contextlib.AbstractContextManager[object]:
        """Between CPUs a bundle moves in one piece. From a GPU, each tensor is copied anyway."""
        return contextlib.nullcontext() if self._all_cpus else tf.device(self._host)

    def _send(
        self, box: tf.queue.FIFOQueue, signature: str, tensors: Sequence[tf.Tensor]
    ) -> tf.Operation:
        with self._bundling_device():
            bundle = tf.raw_ops.OptionalFromValue(components=tensors)
        with tf.device(self._host):
            components = [tf.constant(signature), bundle]
            return tf.raw_ops.QueueEnqueueV2(handle=box.queue_ref, components=components)

    def _receive(
        self,
        box: tf.queue.FIFOQueue,
        signature: str,
        dtypes: list[tf.DType],
        sender: int,
        receiver: int,
    ) -> list[tf.Tensor]:
        sender, receiver = sender + self._first_replica, receiver + self._first_replica
        with tf.device(self._host):
            theirs, bundle = tf.raw_ops.QueueDequeueV2(
                handle=box.queue_ref, component_types=[tf.string, tf.variant]
            )
            text = [f"{_MISMATCH} {receiver} is in {signature}, and replica {sender} in", theirs]
            check = tf.raw_ops.Assert(condition=tf.equal(theirs, signature), data=text)
        with self._bundling_device(), tf.control_dependencies([check]):
            return tf.raw_ops.OptionalGetValue(
                optional=bundle, output_types=dtypes, output_shapes=[None] * len(dtypes)
            )

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Surrounds a function. One thread runs it at a time, as the queues would mix theirs."""
        with self._exclusive.held(), self._watched():
            yield

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        with self._lock:
            self._running += 1
            self._deadline.waited, self._deadline.warned, self._last_seen = 0.0, False, None
        try:
            yield
        except BaseException as error:
            self._dirty = True
            watchdog.raise_if_ctrl_c(error)
            if self._failure is not None and isinstance(error, tf.errors.OpError):
                raise self._failure from None
            raise
        finally:
            with self._lock:
                self._running -= 1
                if self._dirty and not self._running:
                    self._reset()

    def interrupt(self, failure: Exception) -> None:
        """Makes the functions that are running raise `failure`, if they wait for a replica."""
        with self._lock:
            if not self._running or self._failure is not None:
                return
            self._failure, self._dirty = failure, True
            with tf.init_scope(), tf.device(self._host):
                for box in self._boxes():
                    self._send(box, "no collective", [tf.constant(0)])

    def _reset(self) -> None:
        """Leaves nothing of a failed step for the next one to mistake for its own."""
        with tf.device(self._host):
            for box in self._boxes():
                for _ in range(int(box.size())):
                    box.dequeue()
            for status in self._statuses:
                status.assign(0)
        self._dirty, self._failure = False, None

    def _boxes(self) -> list[tf.queue.FIFOQueue]:
        return [*self._inboxes.values(), *self._outboxes.values()]

    def tick(self, elapsed: float, interrupted: bool) -> None:
        """Implements `watchdog.Watched`."""
        process_group = self._workers.process_group
        if not self._running or (process_group and process_group.monitor.host_wait):
            self._last_seen = None
            self._note_missing("")
            return
        with tf.device(self._host):
            seen = [int(status.numpy()) for status in self._statuses]
        # With all of them there, the first is combining their tensors.
        moving = seen != self._last_seen or max(seen) < _SITE or min(seen) >= _SITE
        deadline = self._deadline
        deadline.waited, self._last_seen = 0.0 if moving else deadline.waited + elapsed, seen
        if moving:
            self._note_missing("")
            return
        # A function that is called from within another adds its number to that one's.
        sites = {number: what for what, number in list(self._sites.items())}
        what = deadline.operation = sites.get(max(seen) // _SITE, "several collectives at once")
        absent = [self._first_replica + r for r, status in enumerate(seen) if status < _SITE]
        self._note_missing(names := logs.name_all("replica", absent))
        if process_group and process_group.monitor.failure is not None:
            self.interrupt(process_group.monitor.failure)
            return
        if interrupted:
            failure = tf.errors.CancelledError(None, None, f"Interrupted in {what}.")
        elif message := deadline.check(names):
            message += " Replicas must take the same branch around a collective."
            failure = tf.errors.DeadlineExceededError(None, None, message)
        else:
            return
        self.interrupt(failure)

    def _note_missing(self, names: str) -> None:
        """Lets the other workers name them. Another strategy's idleness must not erase it."""
        if names != self._missing and self._workers.process_group is not None:
            self._missing = self._workers.process_group.monitor.missing_replicas = names


def _queue() -> tf.queue.FIFOQueue:
    name = f"tfdist_{uuid.uuid4().hex}"
    return tf.queue.FIFOQueue(-1, [tf.string, tf.variant], shared_name=name)
