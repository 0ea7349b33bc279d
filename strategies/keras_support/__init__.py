"""All that knows about Keras's internals. The hooks do nothing under any other strategy."""

import functools
from typing import Any


@functools.cache
def install() -> None:
    import keras

    if keras.backend.backend() != "tensorflow":
        return
    from strategies import tracing
    from strategies.cluster import saving
    from strategies.keras_support import hooks, layers
    from strategies.replicas import thread_state

    tracing.install()
    hooks.install()
    saving.modules += ["keras.src.export.", "keras.src.saving."]
    thread_state.carriers.append(layers.carry_global_state)


def note_job(strategy: Any) -> None:
    """While a strategy of several workers lives, a `fit` outside it gets a warning."""
    from strategies.keras_support import calls

    calls.jobs.add(strategy)
