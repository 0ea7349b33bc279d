"""Tells which of the program's threads a collective is for, in words that all workers share."""

import collections
import concurrent.futures.thread
import contextlib
import re
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

from strategies.health.messages import FROM_THREAD
from strategies.runtime import frames
from strategies.runtime.patching import setting

_POOL_TASK = concurrent.futures.thread._WorkItem.run.__code__


class _Local(threading.local):
    caller: threading.Thread | None = None


_local = _Local()


def calling_thread() -> threading.Thread:
    """Returns the current thread, or on a replica's thread the one that called `strategy.run`."""
    return _local.caller or threading.current_thread()


def working_for(caller: threading.Thread) -> contextlib.AbstractContextManager[None]:
    """Makes the collectives of this thread count as those of `caller`."""
    return setting(_local, caller=caller)


def _is_native(thread: threading.Thread) -> bool:
    """Whether Python did not start it, as with the threads on which TensorFlow runs callbacks."""
    return isinstance(thread, threading._DummyThread)


class CallerLock:
    """Lets one calling thread at a time run collectives."""

    def __init__(self) -> None:
        self.holder: threading.Thread | None = None
        self._depth = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Raises RuntimeError if another thread holds the lock."""
        caller = calling_thread()
        with self._lock:
            if self.holder is None:
                self.holder = caller
            elif caller is not self.holder and not _is_native(caller):
                raise RuntimeError(
                    f"The threads {self.holder.name!r} and {caller.name!r} run collectives at the "
                    "same time, so one's values could be combined with the other's. Run all "
                    "collectives from one thread."
                )
            self._depth += 1
        try:
            yield
        finally:
            with self._lock:
                self._depth -= 1
                if not self._depth:
                    self.holder = None


class Callers:
    """Names threads by the function that they run, and by their order among those that run it.

    Two threads need not overlap on any worker for their collectives to cross, so each exchange
    carries this name. Python's own names will not do: they count every thread in the process.
    """

    def __init__(self) -> None:
        self.exclusive = CallerLock()
        self._names: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
        self._counts: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()

    def name(self) -> str:
        """Returns the end of the signature for an exchange. It is empty for the main thread."""
        caller = calling_thread()
        if _is_native(caller):
            caller = self.exclusive.holder or caller
        if caller is threading.main_thread():
            return ""
        if _is_native(caller):
            return f"{FROM_THREAD}unknown to Python"
        task, function = _task_of(caller)
        with self._lock:
            if task not in self._names:
                # Those that were made earlier come first, whichever gets to a collective first.
                others = [_task_of(thread) for thread in _unfinished_threads()]
                for other, its_function in [*others, (task, function)]:
                    if its_function == function and other not in self._names:
                        self._counts[function] += 1
                        self._names[other] = f"{FROM_THREAD}{self._counts[function]} of {function}"
                    if other is task:
                        break
            return self._names[task]


def _unfinished_threads() -> list[threading.Thread]:
    """Returns those that run or have yet to start, by name. Default names count up."""
    running = set(threading.enumerate())
    # The public list leaves out a thread that has not started.
    known = {*running, *getattr(threading, "_dangling", set()).copy()}
    unfinished = [thread for thread in known if thread.ident is None or thread in running]
    return sorted(unfinished, key=lambda t: re.sub(r"\d+", lambda n: n[0].zfill(20), t.name))


def _task_of(thread: threading.Thread) -> tuple[object, str]:
    """Returns the thread, or the task that a pool has given it, and the name of what that runs."""
    target = getattr(thread, "_target", None) or type(thread)
    if target is concurrent.futures.thread._worker:
        item = frames.read(thread, _pool_task)
        if item is not None and not item.future.done():
            # From Python 3.14, a task is a tuple that starts with the function.
            return item.future, _name_of(item.fn if hasattr(item, "fn") else item.task[0])
    return thread, _name_of(target)


def _pool_task(frame: FrameType | None) -> Any:
    """A pool gives tasks to its threads by chance, and only the stack shows which one runs."""
    while frame is not None and frame.f_code is not _POOL_TASK:
        frame = frame.f_back
    return None if frame is None else frame.f_locals.get("self")


def _name_of(function: object) -> str:
    function = getattr(function, "func", function)
    return getattr(function, "__qualname__", type(function).__name__)
