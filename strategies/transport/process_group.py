"""This process's connection to the other workers, from joining to leaving."""

import atexit
import contextlib
import functools
import hashlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

import tensorflow as tf

from strategies.transport.election import Election
from strategies.health import watchdog
from strategies.health.event_log import Event, EventLog
from strategies.health.messages import VARIABLE_CREATION, describe
from strategies.health.monitor import Monitor, Wait
from strategies.runtime import logs
from strategies.transport.base import Transport
from strategies.transport.callers import Callers

_GRACE_SECONDS = 3.0


class ProcessGroup:
    """Shared by all strategies over the same workers, so that their exchanges have one order."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self._events = EventLog(transport)
        self.monitor = Monitor(transport, self._events)
        self.election = Election(transport, self._events, self.monitor)
        self.before_exchange: Callable[[], None] | None = None
        self.callers = Callers()
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._gone = False
        self._events.on("left", self._note_departure)
        self._events.on("gone", self._note_gone)
        self._events.start()
        watchdog.watch(self.monitor)
        if not _groups:
            atexit.register(_leave_all)
        _groups.append(self)

    @contextlib.contextmanager
    def exchange(self, signature: str, seconds: float, detail: str = "") -> Iterator[Transport]:
        """Yields the transport for one collective, with the peers that have the same signature."""
        monitor = self.monitor
        if signature != VARIABLE_CREATION:  # Whichever thread first needs a value sends them all.
            signature += self.callers.name()
        with self.callers.turn.held(), self._lock:
            if self.before_exchange is not None:
                self.before_exchange()
            if monitor.failure is not None:
                raise monitor.failure
            tag = _digest(signature) + monitor.failed_steps
            wait = monitor.wait = Wait(monitor.exchanges + 1, tag, signature + detail, seconds)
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
                monitor.wait = None

    def _note_departure(self, event: Event) -> None:
        self.monitor.departures[event["worker"]] = event

    def _note_gone(self, event: Event) -> None:
        # A thread still blocked inside TensorFlow when Python ends can crash the process.
        if event["worker"] == self.transport.index:
            self._gone = True
            self._events.close()

    def _say_goodbye(self, cause: str | None) -> None:
        if cause is not None:
            me = self.transport.index
            logs.note_failure(me, me, f"worker {me} raised {cause}")
        self._events.post("left", exchanges=self.monitor.exchanges, cause=cause)

    def _survivors_have_left(self) -> bool:
        """The worker at fault may never answer, and without the chief no notice arrives."""
        culprit = self.monitor.culprit
        if culprit == 0 and self.transport.index != 0:
            return True
        return all(w == culprit or w in self.monitor.departures for w in range(self.transport.size))

    def _leave(self, raised: bool) -> None:
        monitor = self.monitor

        def all_left() -> bool:
            return len(monitor.departures) == self.transport.size

        if self.transport.must_outlast_peers() and not raised:
            while self._events.is_open and not (all_left() or monitor.failure):
                self._events.wait_until(all_left, 0.2)
        # Time for the others to read the notices, and after a failure to say what happened.
        troubled = raised or monitor.failure is not None
        if troubled:
            self._events.wait_until(self._survivors_have_left, _GRACE_SECONDS)
        if troubled or self.transport.index == 0:
            self._events.wait_until(all_left, 1.0)
        if not self.transport.must_outlast_peers():
            self._events.post("gone")
            self._events.wait_until(lambda: self._gone, 1.0)
        elif self.transport.index == 0:
            time.sleep(0.02)  # The last notices are still being passed on.
        self.transport.close(orderly=all_left() and monitor.failure is None)


_groups: list[ProcessGroup] = []


def _leave_all() -> None:
    error = getattr(sys, "last_value", None)
    # An interactive session keeps the last error that it showed, long after it was dealt with.
    cause = None if error is None or hasattr(sys, "ps1") else describe(error)
    groups = [process_group for process_group in _groups if process_group._pid == os.getpid()]
    for process_group in groups:
        process_group._say_goodbye(cause)
    for process_group in groups:
        process_group._leave(raised=cause is not None)


@functools.lru_cache(maxsize=1024)
def _digest(signature: str) -> int:
    return int.from_bytes(hashlib.blake2b(signature.encode(), digest_size=7).digest(), "little")
