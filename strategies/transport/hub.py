"""The chief's part of the meeting: it passes each message on to all workers, in one order."""

import atexit
import contextlib
import json
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from strategies.transport import sockets
from strategies.transport.admission import Link, RefusedError

Message = list[Any]  # Its kind, and then the arguments that `Meeting` expects for that kind.


class Hub:
    """Serves each worker's link. No method blocks on a worker, which may be frozen."""

    def __init__(self, size: int, deliver: Callable[[Message], None]) -> None:
        """`deliver` gives a message to the chief itself."""
        self._size, self._deliver = size, deliver
        self._lock = threading.RLock()
        self._outboxes: dict[int, queue.Queue[bytes]] = {}
        self._gathers: dict[str, dict[int, Any]] = {}
        self._gone: set[int] = set()
        self._is_failing = False
        self._pid = os.getpid()
        self.own_ips: list[str] = []  # Those on which other hosts have reached this one.
        atexit.register(self.flush)

    def serve(self, index: int, link: Link) -> None:
        """Admits a worker, and returns when its process has ended."""
        with self._lock:
            if self._gone or self._is_failing:
                return  # This job is ending. The caller may be of its restart, and will call again.
            if index in self._outboxes or index not in range(1, self._size):
                reason = f"this job already has a worker {index}"
                link.send(reason)
                raise RefusedError(reason)
            link.send(None)
            outbox = self._outboxes.setdefault(index, queue.Queue())
            self.own_ips += [link.local_ip] if link.local_ip else []
        sockets.start_thread(self._send_all, link, outbox)
        with contextlib.suppress(OSError, EOFError):
            while True:
                self.handle(index, link.receive())
        with self._lock:
            self._gone.add(index)
            self.publish(["gone", index])

    def handle(self, sender: int, message: Message) -> None:
        with self._lock:
            if message[0] != "gather":
                self._is_failing |= message[0] == "failure"
                return self.publish(message)
            _, key, value = message
            values = self._gathers.setdefault(key, {})
            values[sender] = value
            if len(values) == self._size:
                del self._gathers[key]
                self.publish(["gathered", key, [values[index] for index in range(self._size)]])

    def absent(self, key: str) -> list[int]:
        """Returns the workers that a gather still waits for."""
        with self._lock:
            values = self._gathers.get(key)
            return [index for index in range(self._size) if values and index not in values]

    def publish(self, message: Message) -> None:
        data = json.dumps(message).encode()
        with self._lock:
            for index, outbox in self._outboxes.items():
                if index not in self._gone:
                    outbox.put(data)
            self._deliver(message)

    def _send_all(self, link: Link, outbox: queue.Queue[bytes]) -> None:
        while True:
            data = outbox.get()
            with contextlib.suppress(OSError):
                link.connection.send_bytes(data)
            outbox.task_done()

    def flush(self) -> None:
        """Gives the last messages a second to leave, before the process ends."""
        deadline = time.monotonic() + (os.getpid() == self._pid)
        for outbox in list(self._outboxes.values()):
            while outbox.unfinished_tasks and time.monotonic() < deadline:
                time.sleep(0.002)
