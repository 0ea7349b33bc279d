"""Wraps functions of TensorFlow and Keras: on one object, for a while, or for the whole process.

A wrapper is called with the original function, and then with the call's arguments.
"""

import contextlib
import copy
import functools
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

Wrapper = Callable[..., Any]


@contextlib.contextmanager
def setting(owner: object, **attributes: object) -> Iterator[None]:
    """Sets attributes that an object already has, for a while."""
    previous = {name: getattr(owner, name) for name in attributes}
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in previous.items():
            setattr(owner, name, value)


class Patch(NamedTuple):
    """A wrapper for the function `name` of a class or module."""

    owner: Any
    name: str
    wrapper: Wrapper

    @classmethod
    def inside(cls, decorated: Any, wrapper: Wrapper) -> "Patch":
        """Wraps the function that a decorator calls, so that `from ... import` cannot miss it."""
        (cell,) = decorated.__closure__
        return cls(cell, "cell_contents", wrapper)

    def _current(self) -> Any:
        if isinstance(self.owner, types.CellType):
            return self.owner.cell_contents
        return vars(self.owner)[self.name]

    def apply(self) -> Callable[[], None]:
        """Sets the wrapper. Returns a function that takes it off, unless another is on top."""
        original = self._current()

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return self.wrapper(original, *args, **kwargs)

        def undo() -> None:
            if self._current() is patched:
                setattr(self.owner, self.name, original)

        setattr(self.owner, self.name, patched)
        return undo


class TemporaryPatches:
    """Patches that are set only while some thread is inside `applied`."""

    def __init__(self) -> None:
        self.patches: list[Patch] = []
        self._lock, self._users, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    def add(self, patches: Iterable[Patch]) -> None:
        with self._lock:
            self.patches += patches

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
            for patch in self.patches if self._users == 1 else ():
                self._undo.callback(patch.apply())
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()


# Set while `strategy.run` calls or traces a function, and so not when a traced step executes.
IN_REPLICAS = TemporaryPatches()
# Set only while a replica sees the whole batch, as these would slow an eager custom loop.
IN_GLOBAL_VIEW = TemporaryPatches()


class _Override:
    """Stands in an object's attributes for a method of its class."""

    def __init__(self, target: object, name: str, wrapper: Wrapper) -> None:
        self._target, self.__name__, self._wrapper = target, name, wrapper

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = getattr(type(self._target), self.__name__)
        return self._wrapper(method, self._target, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Override":
        return _Override(copy.deepcopy(self._target, memo), self.__name__, self._wrapper)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle of the object gets the plain method, and so does not need this library."""
        return functools.partial, (getattr(type(self._target), self.__name__), self._target)


def override(target: object, name: str, wrapper: Wrapper) -> None:
    """Wraps a method of one object, and of no other of its class."""
    vars(target)[name] = _Override(target, name, wrapper)


def remove_override(target: object, name: str) -> None:
    if isinstance(vars(target).get(name), _Override):
        del vars(target)[name]


@contextlib.contextmanager
def overridden(target: object, name: str, wrapper: Wrapper) -> Iterator[None]:
    """Wraps a method of one object for a while, in the place of any other wrapper."""
    previous = vars(target).get(name)
    override(target, name, wrapper)
    try:
        yield
    finally:
        remove_override(target, name)
        if previous is not None:
            vars(target)[name] = previous
