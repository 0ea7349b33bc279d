"""What the lower layers need to know of a library on top of TensorFlow, such as Keras."""

import contextlib
import dataclasses
from collections.abc import Callable

ContextFactory = Callable[[], contextlib.AbstractContextManager[None]]


@dataclasses.dataclass(frozen=True)
class Framework:
    """One such library.

    Attributes:
        saving_modules: How the names of the modules that save a model start.
        capture_thread_state: Called on the thread that calls `strategy.run`. What it returns
            gives each replica's thread the same thread-local settings.
    """

    saving_modules: tuple[str, ...]
    capture_thread_state: Callable[[], ContextFactory]


supported: list[Framework] = []
