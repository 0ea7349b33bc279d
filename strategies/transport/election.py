"""Work that any number of the workers may ask for, such as saving, without a collective."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import tensorflow as tf

from strategies.health import long_work
from strategies.health.event_log import Event, EventLog, Peers
from strategies.health.events import StatusRequest
from strategies.health.messages import describe
from strategies.health.monitor import Monitor
from strategies.health.timeout import Deadline

_AGREEMENT_SECONDS = 10.0
_Key = tuple[int, str]  # The number of exchanges before the request, and its name.
_State = Literal["asked", "done", "failed", "present", "alone"]
_T = TypeVar("_T")


@dataclasses.dataclass
class _Progress(Event):
    position: int
    name: str
    state: _State
    result: Any  # What the work returned, or why it failed.


class Election:
    """Chooses one worker to do what several ask for.

    Two requests are the same if they have the same name and follow the same collective.
    """

    def __init__(self, peers: Peers, events: EventLog, monitor: Monitor) -> None:
        self._peers, self._events, self._monitor = peers, events, monitor
        self._position = 0
        self._requests: dict[str, int] = {}
        self._progress: dict[_Key, list[_Progress]] = {}
        events.subscribe(_Progress, self._note)

    def _note(self, event: _Progress) -> None:
        self._progress.setdefault((event.position, event.name), []).append(event)

    def _key(self, name: str) -> _Key:
        if self._position != self._monitor.exchanges:
            self._position, self._requests = self._monitor.exchanges, {}
            for key in [key for key in list(self._progress) if key[0] < self._position]:
                del self._progress[key]
        self._requests[name] = self._requests.get(name, 0) + 1
        return self._position, f"{self._requests[name]} {name}"

    def _post(self, key: _Key, state: _State, result: object = None) -> None:
        self._events.post(_Progress(*key, state, result))

    def _seen(self, key: _Key, *states: _State) -> list[_Progress]:
        return [event for event in self._progress.get(key, []) if event.state in states]

    def _await(self, condition: Callable[[], object], seconds: float) -> bool:
        monitor = self._monitor
        self._events.wait_until(lambda: condition() or monitor.failure, seconds)
        return bool(condition())

    def once(self, name: str, work: Callable[[], _T], seconds: float) -> _T:
        """Runs `work` on the first worker to ask. All get its result, which must fit in JSON."""
        key, me = self._key(name), self._peers.index
        self._post(key, "asked")
        self._await(lambda: self._seen(key, "asked"), seconds)
        # With the job over or the chief gone there is nobody to agree with.
        first = next((event.worker for event in self._seen(key, "asked")), me)

        def working() -> list[int]:
            return [] if self._seen(key, "done", "failed") else [first]

        if first != me and self._monitor.wait_while_alive(working, Deadline(name, seconds)):
            for event in self._seen(key, "failed"):
                message = f"worker {event.worker} raised {event.result} while {name}."
                raise tf.errors.AbortedError(None, None, message)
            return self._seen(key, "done")[0].result
        try:
            with long_work.in_progress():
                result = work()
        except BaseException as error:
            self._post(key, "failed", describe(error))
            raise
        self._post(key, "done", result)
        return result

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
            others = [k for k in list(self._progress) if k[0] == position and k != key]
            waiting = any(self._seen(k, "present") and outcome(k) is None for k in others)
            return waiting or bool(monitor.departures) or any(s.number > position for s in statuses)

        def outcome(of: _Key = key) -> bool | None:
            states = [event.state for event in self._progress.get(of, [])]
            if "alone" in states[: self._peers.size]:
                return False
            return True if len(states) >= self._peers.size else None

        if self._requests[name] == 1:
            self._post(key, "present")
        with long_work.in_progress():
            # One that waits in a collective would only say so after a second.
            pause, deadline = 0.01, time.monotonic() + seconds
            while not self._await(lambda: outcome() is not None or others_moved_on(), pause):
                if monitor.failure is not None or time.monotonic() > deadline:
                    break
                self._events.post(StatusRequest())
                pause = min(2 * pause, 1.0)
            if outcome() is None:
                self._post(key, "alone")
                self._await(lambda: outcome() is not None, _AGREEMENT_SECONDS)
        return bool(outcome()) and monitor.failure is None
