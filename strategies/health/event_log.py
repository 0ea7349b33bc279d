"""Short notices between workers, outside the order of the collectives."""

import contextlib
import json
import queue
import threading
from collections.abc import Callable
from typing import Any

from strategies.transport.base import Transport

Event = dict[str, Any]


class EventLog:
    """Every worker sees the same notices in the same order, its own among them.

    They pass through the chief. Nothing here blocks the caller when the chief does not answer.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._handlers: dict[str, Callable[[Event], None]] = {}
        self._outbox: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self.is_open = True

    def on(self, kind: str, handler: Callable[[Event], None]) -> None:
        self._handlers[kind] = handler

    def start(self) -> None:
        for job in (self._send_all, self._receive_all):
            threading.Thread(target=job, name="tfdist-bulletin", daemon=True).start()

    def post(self, kind: str, **fields: Any) -> None:
        self._outbox.put(json.dumps({"kind": kind, "worker": self._transport.index, **fields}))

    def wait_until(self, condition: Callable[[], Any], seconds: float) -> bool:
        """Returns whether `condition` came to hold. Gives up early when no notice can arrive."""
        with self._changed:
            self._changed.wait_for(lambda: condition() or not self.is_open, seconds)
            return bool(condition())

    def close(self) -> None:
        """Stops the reader after the notice that it is handling."""
        self.is_open = False

    def _send_all(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                self._transport.post(self._outbox.get())

    def _receive_all(self) -> None:
        while self.is_open:
            try:
                event = json.loads(self._transport.receive())
            except EOFError:
                event, self.is_open = None, False
            with self._changed:
                if event is not None:
                    self._handlers[event["kind"]](event)
                self._changed.notify_all()
