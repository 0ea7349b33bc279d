"""The workers' first connection, on the chief's port. It lasts as long as their processes.

It carries what they must agree on before an engine can start, and then their events. Its closing
shows a death, which neither MPI nor TensorFlow reports. Tensors never pass through it.
"""

import collections
import contextlib
import queue
import resource
import secrets
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from strategies.cluster import network, ports
from strategies.cluster.membership import Membership
from strategies.health import reports
from strategies.health.messages import describe
from strategies.health.timeout import Deadline
from strategies.transport import admission, sockets
from strategies.transport.hub import Hub, Message

_START_UP = "start-up"
_ERRORS = {"deadline": tf.errors.DeadlineExceededError, "lost": tf.errors.AbortedError}


class Meeting:
    """Connects this worker to the chief, and returns once every worker has done so.

    Attributes:
        job: A word that only this job has.
        on_one_host: Whether all workers share a loopback interface.
        interface: The one by which this worker's host reaches the others.
        gone: The workers whose processes are known to have ended.
        listener: On the chief, what answers callers.
    """

    def __init__(self, membership: Membership, seconds: float) -> None:
        self.index, self.size = membership.index, membership.size
        self.addresses = membership.addresses
        self.gone: list[int] = []
        self.listener: admission.Listener | None = None
        self._hub: Hub | None = None
        self._link: admission.Link | None = None
        self._changed, self._send_lock = threading.Condition(), threading.Lock()
        self._counts: collections.Counter[str] = collections.Counter()
        self._gathered: dict[str, list[Any]] = {}
        self._absent: dict[str, list[int]] = {}
        self._inboxes: dict[str, queue.SimpleQueue[str | None]] = {}
        self._failure: tuple[str, int | None, str] | None = None
        _allow_open_files(4 * self.size + 512)
        if ports.is_taken(self.addresses[self.index]):
            raise admission.port_in_use(membership)
        deadline = Deadline(_START_UP, seconds)
        if self.index == 0:
            self._hub = Hub(self.size, self._deliver)
            self.listener = admission.Listener(membership, self._hub.serve)
        else:
            self._call_chief(membership, deadline)
        networks = self._gather("network", network.network_id(), deadline)
        self.on_one_host = len(set(networks)) == 1
        if self.listener and self.on_one_host:
            self.listener.close_port()
        own_ips = self._hub.own_ips if self._hub else [self._link and self._link.local_ip]
        interfaces = {network.interface_of(ip) for ip in own_ips if ip} - {None, network.LOOPBACK}
        own = min(filter(None, interfaces), default=network.LOOPBACK)
        rows = self._gather("interface", [own, f"tfdist{secrets.token_hex(8)}"], deadline)
        # The chief's neighbours reach it without the network, so they take its interface.
        self.interface: str = rows[0][0] if networks[self.index] == networks[0] else own
        self.job: str = rows[0][1]

    def _call_chief(self, membership: Membership, deadline: Deadline) -> None:
        def is_admitted() -> bool:
            self._link = admission.call_chief(membership)
            return self._link is not None

        if late := deadline.poll(is_admitted, lambda: self._name([0]), interval=0.1):
            reports.note_failure(self.index, 0, late)
            raise tf.errors.DeadlineExceededError(None, None, late)
        sockets.start_thread(self._receive_all, self._link)

    def gather(self, name: str, value: Any, seconds: float) -> list[Any]:
        """Returns every worker's value, which must fit in JSON.

        Raises:
            tf.errors.OpError: A worker has ended, has failed, or is not there in time.
        """
        return self._gather(name, value, Deadline(_START_UP, seconds))

    def _gather(self, name: str, value: Any, deadline: Deadline) -> list[Any]:
        key = self._offer(name, value)

        def is_over() -> bool:
            if self._wait_briefly(key):
                return True
            if self._hub and (absent := self._hub.absent(key)) != self._absent.get(key):
                self._hub.publish(["absent", key, absent])
            return False

        def absent() -> list[int]:
            return self._absent.get(key) or [0]

        if late := deadline.poll(is_over, lambda: self._name(absent()), interval=0):
            self._failure = ("deadline", absent()[0], late)
            self.send(["failure", *self._failure])
        self._absent.pop(key, None)
        if key not in self._gathered:
            self.check()
        return self._gathered.pop(key)

    def gather_unless(self, name: str, value: Any, is_over: threading.Event) -> list[Any] | None:
        """Gathers for a thread that keeps no time. Returns None if that is called off or fails."""
        key = self._offer(name, value)
        while not self._wait_briefly(key) and not is_over.is_set():
            pass
        return self._gathered.pop(key, None)

    def _offer(self, name: str, value: Any) -> str:
        self._counts[name] += 1
        key = f"{name} #{self._counts[name]}"
        self.send(["gather", key, value])
        return key

    def _wait_briefly(self, key: str) -> bool:
        with self._changed:
            return bool(
                self._changed.wait_for(lambda: key in self._gathered or self.failure(), 0.1)
            )

    def failure(self) -> tuple[str, int | None, str] | None:
        """Returns the kind, the worker at fault and the cause, if start-up cannot go on."""
        if self._failure is None and self.gone:
            return "lost", self.gone[0], f"worker {self.gone[0]} died or left during start-up."
        return self._failure

    def check(self) -> None:
        """Raises if start-up cannot go on."""
        if failure := self.failure():
            kind, culprit, cause = failure
            reports.note_failure(self.index, culprit, cause)
            raise _ERRORS[kind](None, None, cause)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Passes an error of this worker's start-up on to the others, who would wait for it."""
        try:
            yield
        except BaseException as error:
            if self.failure() is None:
                cause = f"worker {self.index} raised {describe(error)}"
                self.send(["failure", "lost", self.index, cause])
            raise

    def open_channel(self) -> "Channel":
        """Returns the next channel for events. All workers must open theirs in one order."""
        self._counts["channel"] += 1
        name = str(self._counts["channel"])
        return Channel(self, name, self._inbox(name))

    def _inbox(self, name: str) -> "queue.SimpleQueue[str | None]":
        return self._inboxes.setdefault(name, queue.SimpleQueue())

    def send(self, message: Message) -> None:
        """Sends a message to the chief. If that has gone, `gone` soon says so."""
        if self._hub:
            self._hub.handle(0, message)
        elif self._link:
            with self._send_lock, contextlib.suppress(OSError):
                self._link.send(message)

    def flush(self) -> None:
        if self._hub:
            self._hub.flush()

    def _receive_all(self, link: admission.Link) -> None:
        with contextlib.suppress(OSError, EOFError):
            while True:
                self._deliver(link.receive())
        self._deliver(["gone", 0])
        for inbox in list(self._inboxes.values()):
            inbox.put(None)

    def _deliver(self, message: Message) -> None:
        with self._changed:
            match message:
                case ["event", channel, event]:
                    self._inbox(channel).put(event)
                case ["gathered", key, values]:
                    self._gathered[key] = values
                case ["absent", key, workers]:
                    self._absent[key] = workers
                case ["failure", kind, culprit, cause]:
                    self._failure = self._failure or (kind, culprit, cause)
                case ["gone", worker]:
                    self.gone.append(worker)
            self._changed.notify_all()

    def _name(self, workers: list[int]) -> str:
        names = [f"worker {worker} ({self.addresses[worker]})" for worker in workers[:8]]
        return ", ".join(names) + (f" and {len(workers) - 8} more" if len(workers) > 8 else "")


class Channel:
    """Implements `Peers`: one process group's events, on the meeting's connections."""

    def __init__(self, meeting: Meeting, name: str, inbox: "queue.SimpleQueue[str | None]") -> None:
        self._meeting, self._name, self._inbox = meeting, name, inbox
        self.index, self.size = meeting.index, meeting.size

    def post(self, event: str) -> None:
        self._meeting.send(["event", self._name, event])

    def receive(self) -> str:
        if (event := self._inbox.get()) is None:
            raise EOFError
        return event

    def is_gone(self, worker: int) -> bool:
        return worker in self._meeting.gone

    def close(self) -> None:
        self._inbox.put(None)
        self._meeting.flush()


def _allow_open_files(count: int) -> None:
    """Raises this process's limit if need be, as a worker has connections to every other."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
