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

from strategies.checkpoint.election import SharedWork
from strategies.health import watchdog
from strategies.health.event_log import Bulletin, Notice
from strategies.health.messages import VARIABLE_CREATION, describe
from strategies.health.monitor import Monitor, Wait
from strategies.runtime import logs
from strategies.transport.base import Wire
from strategies.transport.callers import Callers

_GRACE_SECONDS = 3.0


class Link:
    """Shared by all strategies over the same workers, so that their exchanges have one order."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self._bulletin = Bulletin(wire)
        self.monitor = Monitor(wire, self._bulletin)
        self.shared_work = SharedWork(wire, self._bulletin, self.monitor)
        self.before_exchange: Callable[[], None] | None = None
        self.callers = Callers()
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._gone = False
        self._bulletin.on("left", self._note_departure)
        self._bulletin.on("gone", self._note_gone)
        self._bulletin.start()
        watchdog.watch(self.monitor)
        if not _links:
            atexit.register(_leave_all)
        _links.append(self)

    @contextlib.contextmanager
    def exchange(self, signature: str, seconds: float, detail: str = "") -> Iterator[Wire]:
        """Lends the wire for one collective, which meets only peers with the same signature."""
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
                self.wire.begin(tag, monitor.announce)
                yield self.wire
                monitor.exchanges += 1
            except tf.errors.OpError as error:
                raise monitor.explain(wait, error) from None
            except BaseException as error:
                me = self.wire.index
                cause = f"worker {me} raised {describe(error)} in {wait.operation}."
                monitor.fail("lost", me, cause)
                watchdog.raise_if_ctrl_c(error)
                raise
            finally:
                monitor.wait = None

    def _note_departure(self, notice: Notice) -> None:
        self.monitor.departures[notice["worker"]] = notice

    def _note_gone(self, notice: Notice) -> None:
        # A thread still blocked inside TensorFlow when Python ends can crash the process.
        if notice["worker"] == self.wire.index:
            self._gone = True
            self._bulletin.close()

    def _say_goodbye(self, cause: str | None) -> None:
        if cause is not None:
            me = self.wire.index
            logs.note_failure(me, me, f"worker {me} raised {cause}")
        self._bulletin.post("left", exchanges=self.monitor.exchanges, cause=cause)

    def _survivors_have_left(self) -> bool:
        """The worker at fault may never answer, and without the chief no notice arrives."""
        culprit = self.monitor.culprit
        if culprit == 0 and self.wire.index != 0:
            return True
        return all(w == culprit or w in self.monitor.departures for w in range(self.wire.size))

    def _leave(self, raised: bool) -> None:
        monitor = self.monitor

        def all_left() -> bool:
            return len(monitor.departures) == self.wire.size

        if self.wire.must_outlast_peers() and not raised:
            while self._bulletin.is_open and not (all_left() or monitor.failure):
                self._bulletin.wait_until(all_left, 0.2)
        # Time for the others to read the notices, and after a failure to say what happened.
        troubled = raised or monitor.failure is not None
        if troubled:
            self._bulletin.wait_until(self._survivors_have_left, _GRACE_SECONDS)
        if troubled or self.wire.index == 0:
            self._bulletin.wait_until(all_left, 1.0)
        if not self.wire.must_outlast_peers():
            self._bulletin.post("gone")
            self._bulletin.wait_until(lambda: self._gone, 1.0)
        elif self.wire.index == 0:
            time.sleep(0.02)  # The last notices are still being passed on.
        self.wire.close(orderly=all_left() and monitor.failure is None)


_links: list[Link] = []


def _leave_all() -> None:
    error = getattr(sys, "last_value", None)
    # An interactive session keeps the last error that it showed, long after it was dealt with.
    cause = None if error is None or hasattr(sys, "ps1") else describe(error)
    links = [link for link in _links if link._pid == os.getpid()]
    for link in links:
        link._say_goodbye(cause)
    for link in links:
        link._leave(raised=cause is not None)


@functools.lru_cache(maxsize=1024)
def _digest(signature: str) -> int:
    return int.from_bytes(hashlib.blake2b(signature.encode(), digest_size=7).digest(), "little")
