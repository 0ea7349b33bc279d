"""Work that any number of the workers may ask for, such as saving, without a collective."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from strategies.health import timeout
from strategies.health.event_log import Event, EventLog
from strategies.health.messages import describe
from strategies.health.monitor import Monitor
from strategies.runtime import logs
from strategies.transport.base import Transport

_AGREEMENT_SECONDS = 10.0


class Election:
    """Two requests are the same if they have the same name and follow the same collective."""

    def __init__(self, transport: Transport, events: EventLog, monitor: Monitor) -> None:
        self._transport, self._events, self._monitor = transport, events, monitor
        self._position = 0
        self._requests: dict[str, int] = {}
        self._seen_events: dict[tuple[int, str], list[Event]] = {}
        events.on("work", self._note)

    def _note(self, event: Event) -> None:
        self._seen_events.setdefault((event["position"], event["name"]), []).append(event)

    def _key(self, name: str) -> tuple[int, str]:
        if self._position != self._monitor.exchanges:
            self._position, self._requests = self._monitor.exchanges, {}
            for key in [key for key in list(self._seen_events) if key[0] < self._position]:
                del self._seen_events[key]
        self._requests[name] = self._requests.get(name, 0) + 1
        return self._position, f"{self._requests[name]} {name}"

    def _post(self, key: tuple[int, str], state: str, **fields: object) -> None:
        self._events.post("work", position=key[0], name=key[1], state=state, **fields)

    def _seen(self, key: tuple[int, str], *states: str) -> list[Event]:
        return [event for event in self._seen_events.get(key, []) if event["state"] in states]

    def _await(self, condition: Callable[[], object], seconds: float) -> bool:
        monitor = self._monitor
        self._events.wait_until(lambda: condition() or monitor.failure, seconds)
        return bool(condition())

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """The others' timeouts do not run out while this worker is here, and answers."""
        self._monitor.saving += 1
        try:
            yield
        finally:
            self._monitor.saving -= 1

    def once(self, name: str, work: Callable[[], Any], seconds: float) -> Any:
        """Runs `work` on the first worker to ask. All get its result, which must fit in JSON."""
        key, me = self._key(name), self._transport.index
        self._post(key, "asked")
        self._await(lambda: self._seen(key, "asked"), seconds)
        # With the job over or the chief gone there is nobody to agree with.
        first = next((event["worker"] for event in self._seen(key, "asked")), me)
        if first != me and self._await_work(key, first, name, seconds):
            return self._seen(key, "done")[0]["result"]
        try:
            with self.busy():
                result = work()
        except BaseException as error:
            self._post(key, "failed", cause=describe(error))
            raise
        self._post(key, "done", result=result)
        return result

    def _await_work(self, key: tuple[int, str], worker: int, name: str, seconds: float) -> bool:
        """Returns False if the work is left undone."""
        monitor, interval = self._monitor, min(2.0, seconds / 4)
        # Counted in rounds, so that a pause of this process does not count against the other.
        answer, silence = None, 0.0
        while not self._await(lambda: self._seen(key, "done", "failed"), interval):
            if monitor.failure is not None or not self._events.is_open:
                return False
            if self._transport.is_gone(worker):
                raise monitor.fail("lost", worker, f"worker {worker} died while {name}.")
            previous, answer = answer, monitor.statuses.get(worker)
            silence = silence + interval if answer is previous else 0.0
            absent = f"worker {worker} (no answer: frozen or cut off)"
            if silence >= seconds:
                message = timeout.expiry_message(seconds, name, absent)
                raise monitor.fail("deadline", worker, message)
            if silence - interval < timeout.WARN_AFTER_SECONDS <= silence:
                logs.logger.warning(timeout.warning_message(silence, name, absent))
            self._events.post("roll call")
        for event in self._seen(key, "failed"):
            message = f"worker {event['worker']} raised {event['cause']} while {name}."
            raise tf.errors.AbortedError(None, None, message)
        return True

    def all_request(self, name: str, seconds: float = _AGREEMENT_SECONDS) -> bool:
        """Whether every worker asks for `name` too, and so would join a collective.

        All that ask get the same answer, until the next collective. A worker that has neither
        asked nor gone on to something else after `seconds` is taken not to.
        """
        monitor = self._monitor
        position, _ = self._key(name)
        key = (position, name)

        def others_moved_on() -> bool:
            statuses = list(monitor.statuses.values())
            others = [k for k in list(self._seen_events) if k[0] == position and k != key]
            waiting = any(self._seen(k, "present") and verdict(k) is None for k in others)
            return (
                waiting or bool(monitor.departures) or any(s["number"] > position for s in statuses)
            )

        def verdict(of: tuple[int, str] = key) -> bool | None:
            states = [event["state"] for event in self._seen_events.get(of, [])]
            if "alone" in states[: self._transport.size]:
                return False
            return True if len(states) >= self._transport.size else None

        if self._requests[name] == 1:
            self._post(key, "present")
        with self.busy():
            # One that waits in a collective would only say so after a second.
            pause, deadline = 0.01, time.monotonic() + seconds
            while not self._await(lambda: verdict() is not None or others_moved_on(), pause):
                if monitor.failure is not None or time.monotonic() > deadline:
                    break
                self._events.post("roll call")
                pause = min(2 * pause, 1.0)
            if verdict() is None:
                self._post(key, "alone")
                self._await(lambda: verdict() is not None, _AGREEMENT_SECONDS)
        return bool(verdict()) and monitor.failure is None
