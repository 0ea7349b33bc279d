"""Support for Keras 2, the `tf_keras` package. The rest of this folder loads only if that does."""

import functools
import importlib

import wrapt


@functools.cache
def install_on_import() -> None:
    """Sets the hooks as soon as `tf_keras` has been imported, which it may be already."""
    wrapt.register_post_import_hook(
        lambda _: importlib.import_module(f"{__name__}.hooks").install(), "tf_keras"
    )
