"""All that knows about Keras's internals. Its hooks do nothing under any other strategy.

Read `hooks.py` first, which lists every function that is wrapped, and by which module.
"""

import functools
from typing import Any


@functools.cache
def install() -> None:
    import keras

    if keras.backend.backend() != "tensorflow":
        return
    from strategies.keras_support import hooks
    from strategies.keras_support.layers import layer_state
    from strategies.replicas import thread_state
    from strategies.runtime import patches

    patches.install()
    hooks.install()
    thread_state.capturers.append(layer_state.carry_global_state)


@functools.cache
def install_for_sharding() -> None:
    """Sets the hooks that only a strategy with `shard_weights=True` needs."""
    from strategies.keras_support import hooks

    hooks.install_for_sharding()


def note_job(strategy: Any) -> None:
    """While a strategy of several workers lives, a `fit` outside it gets a warning."""
    from strategies.keras_support.fit import calls

    calls.jobs.add(strategy)
