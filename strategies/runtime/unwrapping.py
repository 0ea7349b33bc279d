"""Goes between a variable and what holds it."""

from typing import Any

import tensorflow as tf


def unwrapped(value: Any) -> Any:
    """Returns the `tf.Variable` behind a Keras variable, and anything else as it is."""
    inner = getattr(value, "value", None)
    return inner if isinstance(inner, tf.Variable) else value


def container_of(value: Any) -> Any:
    """Returns the distributed variable of which `value` is a component, or else `value`."""
    container = getattr(value, "_distributed_container", lambda: None)()
    return value if container is None else container
