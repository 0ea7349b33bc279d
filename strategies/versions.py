"""The releases of TensorFlow and Keras that are supported."""

import functools
import re
import warnings

import tensorflow as tf

TESTED = {"TensorFlow": ((2, 20), (2, 22)), "Keras": ((3, 12), (3, 16))}


@functools.cache
def check() -> None:
    import keras

    for name, version in (("TensorFlow", tf.__version__), ("Keras", keras.__version__)):
        if message := untested(name, version):
            warnings.warn(message, stacklevel=4)


def untested(name: str, version: str) -> str | None:
    oldest, newest = TESTED[name]
    if oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= newest:
        return None
    span = " to ".join(f"{major}.{minor}" for major, minor in (oldest, newest))
    return (
        f"tfdist-values relies on internals of {name}, and is tested with {span}, but this is "
        f"{version}. Compare a short run with one device before you trust it."
    )
