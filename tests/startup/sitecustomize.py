"""Shortens the start of the hundreds of Python processes that the tests run, by a third."""

import gc
import os
import sys

# Keras imports these if they are installed, for features that no test uses.
OPTIONAL = {"IPython", "matplotlib", "scipy", "sklearn"}


class HideFromKeras:
    """Keras starts as it does where those packages are missing. Scripts can still import them."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        keras = sys.modules.get("keras")
        if name.partition(".")[0] in OPTIONAL and keras and keras.__spec__._initializing:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


sys.meta_path.insert(0, HideFromKeras)
gc.set_threshold(100_000, 20, 20)

if os.environ.get("TFDIST_TEST_GPU") == "stand-in":  # It has no cuDNN for recurrent layers.
    import wrapt

    @wrapt.when_imported("keras.src.backend.tensorflow.rnn")
    def without_cudnn(module):
        module._is_gpu_available = lambda: False
