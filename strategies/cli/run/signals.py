"""The launcher's signal handling. Workers are detached from the terminal and get only these."""

import os
import signal
import time
from collections.abc import Callable
from typing import Any

# Long enough to write a checkpoint, and within the 30 s that Kubernetes and Slurm allow.
GRACE_SECONDS = 20
# Wrappers such as `timeout` send one signal twice, to the process and to its group.
_ECHO_SECONDS = 0.5


class Interrupts:
    """While entered, passes Ctrl-C, SIGTERM or SIGHUP to the workers once, and Ctrl-Z every time.

    Attributes:
        received: The first signal that asked the job to stop.
        deadline: When to stop waiting for the workers, on the monotonic clock.
    """

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self.deadline = float("inf")
        self._received_at = 0.0
        self._send: Callable[[int], None] | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Interrupts":
        handlers: dict[int, Callable[[int, object], None]] = {
            signal.SIGINT: self._stop,
            signal.SIGTERM: self._stop,
            signal.SIGTSTP: self._suspend,
        }
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Respect nohup.
            handlers[signal.SIGHUP] = self._stop
        self._previous = {number: signal.signal(number, h) for number, h in handlers.items()}
        return self

    def __exit__(self, *_: object) -> None:
        if self.received:
            signal.alarm(0)
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def pass_to(self, send: Callable[[int], None] | None) -> None:
        """Sets the function that signals the present workers."""
        self._send = send

    def _stop(self, number: int, _: object) -> None:
        now = time.monotonic()
        if self.received is None:
            self.received, self._received_at = signal.Signals(number), now
            self.deadline = now + GRACE_SECONDS
            self._pass_on(number)
            # Ends a launcher that is stuck writing to a full pipe. Its supervisors then clear up.
            signal.alarm(GRACE_SECONDS + 8)
        elif number == signal.SIGINT and now > self._received_at + _ECHO_SECONDS:
            self.deadline = now

    def _suspend(self, *_: object) -> None:
        self._pass_on(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._pass_on(signal.SIGCONT)

    def _pass_on(self, number: int) -> None:
        if self._send:
            self._send(number)
