"""Short events between workers, outside the order of the collectives."""

import contextlib
import dataclasses
import json
import queue
import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar


class Peers(Protocol):
    """Carries events between the workers, apart from their data."""

    index: int
    size: int

    def post(self, event: str) -> None:
        """Sends an event to all workers, this one too. All receive events in one order."""

    def receive(self) -> str:
        """Blocks until the next event. This and `post` raise EOFError once none can pass."""

    def is_gone(self, worker: int) -> bool:
        """Whether the worker's process is known to have died."""

    def close(self) -> None:
        """Sends what is left, and makes `receive` raise EOFError."""


@dataclasses.dataclass
class Event:
    """Each kind of event is a subclass, with fields that fit in JSON."""

    worker: int = dataclasses.field(default=-1, kw_only=True)  # The sender, set by `post`.


_E = TypeVar("_E", bound=Event)


class EventLog:
    """Shows every worker the same events in the same order, its own among them.

    They pass through the chief. Nothing here blocks the caller when the chief does not answer.
    """

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._handlers: dict[str, Callable[[dict[str, Any]], object]] = {}
        self._outbox: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self.is_open = True

    def subscribe(self, kind: type[_E], handler: Callable[[_E], object]) -> None:
        """Sets the one handler of a kind of event. It runs on the log's own thread."""
        self._handlers[kind.__name__] = lambda fields: handler(kind(**fields))

    def start(self) -> None:
        for job in (self._send_all, self._receive_all):
            threading.Thread(target=job, name="tfdist-events", daemon=True).start()

    def post(self, event: Event) -> None:
        fields = {**vars(event), "worker": self._peers.index}
        self._outbox.put(json.dumps([type(event).__name__, fields]))

    def wait_until(self, condition: Callable[[], object], seconds: float) -> bool:
        """Returns whether `condition` came to hold. Gives up early when no event can arrive."""
        with self._changed:
            self._changed.wait_for(lambda: condition() or not self.is_open, seconds)
            return bool(condition())

    def close(self) -> None:
        """Stops both threads, each after the event that it is handling."""
        self.is_open = False
        self._outbox.put(None)
        self._peers.close()

    def _send_all(self) -> None:
        with contextlib.suppress(EOFError):
            while (text := self._outbox.get()) is not None:
                self._peers.post(text)

    def _receive_all(self) -> None:
        while self.is_open:
            try:
                kind, fields = json.loads(self._peers.receive())
            except EOFError:
                kind, self.is_open = None, False
            with self._changed:
                if kind is not None:
                    self._handlers[kind](fields)
                self._changed.notify_all()
