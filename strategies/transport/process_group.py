"""This process's connection to the other workers, from joining to leaving."""

import atexit
import contextlib
import functools
import hashlib
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ClassVar, Protocol, TypeVar

import tensorflow as tf

from strategies.health import long_work, reports, watchdog
from strategies.health.event_log import EventLog, Peers
from strategies.health.events import Departure
from strategies.health.messages import VARIABLE_CREATION, describe, excerpt
from strategies.health.monitor import Monitor, Wait
from strategies.health.timeout import Deadline
from strategies.runtime import timeline
from strategies.transport import grpc_start
from strategies.transport.base import Transport
from strategies.transport.callers import Callers
from strategies.transport.election import Election

_GRACE_SECONDS = 3.0
_T = TypeVar("_T")


class DeferredExchanges(Protocol):
    """Exchanges that were put off, and that must keep their place in the order."""

    def before_exchange(self) -> None:
        """Makes them now."""


class ProcessGroup:
    """Owns the transport, its health checks, and all that the layers above keep about the job.

    All strategies over the same workers share one, so that their exchanges have one order. It is
    closed when the process exits, if not before.

    Attributes:
        deferred: What goes ahead of every exchange.
        uses_device_collectives: Whether a failure must abort TensorFlow's collectives too.
    """

    _open: ClassVar[list["ProcessGroup"]] = []

    def __init__(
        self, transport: Transport, peers: Peers, seconds: float, is_whole_job: bool = True
    ) -> None:
        self.transport, self._seconds, self._is_whole_job = transport, seconds, is_whole_job
        self._peers, self._events = peers, EventLog(peers)
        self.monitor = Monitor(peers, self._events, self._interrupt)
        self.election = Election(peers, self._events, self.monitor)
        self.callers = Callers()
        self.deferred: DeferredExchanges | None = None
        self.uses_device_collectives = self.is_closed = False
        self._attachments: dict[Hashable, Any] = {}
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._events.start()
        long_work.count_tensorflows_saves()
        watchdog.watch(self.monitor)
        if not self._open:
            atexit.register(self._close_all)
        self._open.append(self)

    @classmethod
    def of_job(cls, transport: str) -> "ProcessGroup | None":
        """Returns the open group of all workers over the transport of that name, if any."""
        groups = (group for group in cls._open if group._is_whole_job)
        return next((group for group in groups if group.transport.name == transport), None)

    def attachment(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """Returns what `make` returned at the first call with `key`. It is kept until `close`."""
        if key not in self._attachments:
            self._attachments[key] = make()
        return self._attachments[key]

    @timeline.exchanging
    @contextlib.contextmanager
    def exchange(self, signature: str, seconds: float, detail: str = "") -> Iterator[Transport]:
        """Yields the transport for one collective, with the peers that have the same signature."""
        monitor, self._seconds = self.monitor, seconds
        if signature != VARIABLE_CREATION:  # Whichever thread first needs a value sends them all.
            signature += self.callers.name()
        with self.callers.exclusive.held(), self._lock:
            if self.deferred is not None:
                self.deferred.before_exchange()
            if monitor.failure is not None:
                raise monitor.failure
            if self.is_closed:
                raise RuntimeError(f"This worker has left the job, so it cannot run {signature}.")
            tag, text = _digest(signature) + monitor.failed_steps, signature + detail
            wait = monitor.host_wait = Wait(
                excerpt(text, 0), seconds, number=monitor.exchanges + 1, tag=tag, signature=text
            )
            try:
                self.transport.begin(tag, monitor.announce)
                yield self.transport
                monitor.exchanges += 1
            except tf.errors.OpError as error:
                raise monitor.explain(wait, error) from None
            except BaseException as error:
                me = self.transport.index
                cause = f"worker {me} raised {describe(error)} in {wait.operation}."
                monitor.fail("lost", me, cause)
                watchdog.raise_if_ctrl_c(error)
                raise
            finally:
                monitor.host_wait = None

    def close(self) -> None:
        """Leaves the group, and ends its threads and connections. A second call does nothing.

        A worker that still needs this one fails. Under MPI it waits until all have left. If all
        close a group that has not failed, they can form another.
        """
        if not self.is_closed:
            self._announce_departure(None)
            self._leave(raised=False)

    @classmethod
    def _close_all(cls) -> None:
        error = getattr(sys, "last_value", None)
        # An interactive session keeps the last error that it showed, long after it was dealt with.
        cause = None if error is None or hasattr(sys, "ps1") else describe(error)
        groups = [group for group in cls._open if group._pid == os.getpid()]
        for group in groups:  # First in all, as a peer may wait for it in any.
            group._announce_departure(cause)
        for group in groups:
            group._leave(raised=cause is not None)

    def _interrupt(self, failure: Exception) -> None:
        self.transport.interrupt(failure)
        if self.uses_device_collectives:
            grpc_start.abort(failure)

    def _announce_departure(self, cause: str | None) -> None:
        self.is_closed = True
        if cause is not None:
            me = self.transport.index
            reports.note_failure(me, me, f"worker {me} raised {cause}")
        self._events.post(Departure(self.monitor.exchanges, cause))

    def _remaining(self) -> list[int]:
        return [w for w in range(self.transport.size) if w not in self.monitor.departures]

    def _survivors_have_left(self) -> bool:
        """The worker at fault may never answer, and without the chief no event arrives."""
        culprit = self.monitor.culprit
        return (culprit == 0 and self.transport.index != 0) or self._remaining() in ([], [culprit])

    def _leave(self, raised: bool) -> None:
        monitor, events, transport = self.monitor, self._events, self.transport
        if transport.must_outlast_peers() and not raised:
            with contextlib.suppress(tf.errors.OpError):  # The monitor has logged it.
                monitor.wait_while_alive(self._remaining, Deadline("shutdown", self._seconds))
        # Time for the others to read the events, and after a failure to say what happened.
        troubled = raised or monitor.failure is not None
        if troubled:
            events.wait_until(self._survivors_have_left, _GRACE_SECONDS)
        if troubled or transport.index == 0:
            events.wait_until(lambda: all(map(self._peers.is_gone, self._remaining())), 1.0)
        else:  # Once this worker's own departure has come back, it has been sent.
            events.wait_until(lambda: transport.index in monitor.departures, 1.0)
        events.close()
        transport.close(orderly=not self._remaining() and monitor.failure is None)
        watchdog.unwatch(monitor)
        self._open.remove(self)
        self._attachments.clear()
        self.deferred = None


@functools.lru_cache(maxsize=1024)
def _digest(signature: str) -> int:
    data = signature.encode(errors="backslashreplace")
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "little")
