"""Runs each replica on a thread of its own, one at a time, between synchronization points."""

import contextlib
import dataclasses
import enum
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from strategies.runtime import logs


@dataclasses.dataclass
class SyncPoint:
    """A replica's request. The first one's `resolve` is given every replica's `payload`."""

    name: str
    payload: Any
    resolve: Callable[[list[Any]], Sequence[Any]]


class _State(enum.Enum):
    READY = enum.auto()
    AWAY = enum.auto()
    WAITING = enum.auto()
    DONE = enum.auto()


class _Cancelled(BaseException):
    """Unwinds a replica after another has failed."""


class Scheduler:
    """Lets one replica run Python at a time, so that the user's code needs no locks."""

    def __init__(
        self,
        count: int,
        first_replica: int,
        on_switch: Callable[[int], None],
        on_failure: Callable[[], None],
    ) -> None:
        self._first_replica = first_replica
        self._on_switch, self._on_failure = on_switch, on_failure
        self._states = [_State.READY] * count
        self._values: list[Any] = [None] * count
        self._current: int | None = None
        self._error: BaseException | None = None
        self._lock = threading.Lock()
        self._wake = [threading.Condition(self._lock) for _ in range(count)]
        self._idle = threading.Condition(self._lock)

    def run(self, function: Callable[[int], Any]) -> list[Any]:
        """Returns each replica's result, or raises the first error. Sync points resolve here."""
        threads = [
            threading.Thread(target=self._main, args=(replica, function), daemon=True)
            for replica in range(len(self._states))
        ]
        for thread in threads:
            thread.start()
        try:
            while self._advance():
                self._resolve()
        except BaseException as error:
            self._fail(error)
            while self._advance():
                pass
        for thread in threads:
            thread.join()
        # This object is in a reference cycle, which would hold the results until a collection.
        results, self._values = self._values, []
        if self._error is not None:
            raise self._error
        return results

    def _advance(self) -> bool:
        """Runs replicas until none can go on. Returns whether any waits at a sync point."""
        with self._lock:
            if self._error is not None:
                self._states = [_State.READY if s is _State.WAITING else s for s in self._states]
            if self._current is None:
                self._switch()
            self._idle.wait_for(lambda: self._current is None and _State.AWAY not in self._states)
            return _State.WAITING in self._states

    def _resolve(self) -> None:
        if self._error is not None:
            return
        names = [
            value.name if state is _State.WAITING else None
            for state, value in zip(self._states, self._values, strict=True)
        ]
        if len(set(names)) > 1:
            raise RuntimeError(_disagreement(names, self._first_replica))
        self._values = list(self._values[0].resolve([p.payload for p in self._values]))
        self._states = [_State.READY] * len(self._states)

    def _main(self, replica: int, function: Callable[[int], Any]) -> None:
        try:
            self._await_switch(replica)
            self._values[replica] = function(replica)
        except _Cancelled:
            pass
        except BaseException as error:
            self._fail(error)
        self._release(replica, _State.DONE)

    def synchronize(self, replica: int, point: SyncPoint) -> Any:
        """Returns this replica's result, once all have reached the point."""
        self._values[replica] = point
        self._release(replica, _State.WAITING)
        self._await_switch(replica)
        return self._values[replica]

    @contextlib.contextmanager
    def away(self, replica: int) -> Iterator[None]:
        """Lets the others run while this replica waits for them inside TensorFlow."""
        self._release(replica, _State.AWAY)
        try:
            yield
        except BaseException:
            self._return(replica)
            raise
        self._return(replica)
        if self._error is not None:
            raise _Cancelled

    def _return(self, replica: int) -> None:
        with self._lock:
            self._states[replica] = _State.READY
            if self._current is None:
                self._switch()
            self._wake[replica].wait_for(lambda: self._current == replica)

    def _await_switch(self, replica: int) -> None:
        with self._lock:
            self._wake[replica].wait_for(lambda: self._current == replica)
        if self._error is not None:
            raise _Cancelled

    def _release(self, replica: int, state: _State) -> None:
        with self._lock:
            self._states[replica] = state
            self._switch()

    def _switch(self) -> None:
        self._current = self._states.index(_State.READY) if _State.READY in self._states else None
        if self._current is None:
            self._idle.notify()
        else:
            self._on_switch(self._current)
            self._wake[self._current].notify()

    def _fail(self, error: BaseException) -> None:
        if self._error is None:
            self._error = error
            self._on_failure()


def _disagreement(names: Sequence[str | None], first_replica: int) -> str:
    """Says where each replica is. None stands for one that has returned."""
    groups: dict[str | None, list[int]] = {}
    for replica, name in enumerate(names, first_replica):
        groups.setdefault(name, []).append(replica)
    places = "; ".join(
        f"{logs.name_all('replica', replicas)} "
        + ("returned without getting there" if name is None else f"got to {name}")
        for name, replicas in sorted(groups.items(), key=lambda item: item[0] is None)
    )
    return (
        f"The replicas are out of step: {places}. Every replica must make the same collectives and "
        "merge calls, in the same order."
    )
