"""Gives the test process its virtual devices before TensorFlow's first op."""

import gc
import importlib
import os
import signal
import tempfile

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
GPU_KIND = os.environ.get("TFDIST_TEST_GPU")
if GPU_KIND == "stand-in":
    importlib.import_module("stand_in").install()

import pytest
import tensorflow as tf
from absl import flags
from absl.testing import absltest  # noqa: F401  It defines the flags.

VIRTUAL_CPUS = 4
VIRTUAL_GPUS = 2
VIRTUAL_GPU_MEGABYTES = 1024

collect_ignore = [] if GPU_KIND else ["gpu"]


def pytest_configure(config):
    gc.set_threshold(100_000, 20, 20)  # Tracing makes many objects, and few of them are garbage.
    folders = [config.rootpath / "tests/startup", config.rootpath]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, folders))
    if hasattr(config, "workerinput"):
        # Linux shares the cores out by session, and `tfdist run` gives each worker its own.
        # In one session, xdist's processes would together get as much time as one such worker.
        os.setsid()
    else:  # xdist's processes inherit the variable.
        references = tempfile.TemporaryDirectory(prefix="tfdist-test-")
        config.add_cleanup(references.cleanup)
        os.environ["TFDIST_TEST_REFERENCES"] = references.name
    # A shell starts background jobs with Ctrl-C ignored, and every child would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # absltest's temporary files read flags, which only absltest.main() would parse.
    flags.FLAGS.mark_as_parsed()
    # Its default is one folder for the machine, in which two runs would remove each other's files.
    flags.FLAGS.test_tmpdir = os.path.join(os.environ["TFDIST_TEST_REFERENCES"], "scratch")
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(
        cpu, [tf.config.LogicalDeviceConfiguration()] * VIRTUAL_CPUS
    )
    if GPU_KIND == "stand-in":  # It has neither XLA nor cuDNN, which Keras chooses for any GPU.
        importlib.import_module("keras").Model._resolve_auto_jit_compile = lambda self: False
        importlib.import_module("keras.src.backend.tensorflow.rnn")._is_gpu_available = lambda: (
            False
        )
    else:
        gpus = tf.config.list_physical_devices("GPU")[:1] if GPU_KIND else []
        tf.config.set_visible_devices(gpus, "GPU")
        for gpu in gpus:
            part = tf.config.LogicalDeviceConfiguration(memory_limit=VIRTUAL_GPU_MEGABYTES)
            tf.config.set_logical_device_configuration(gpu, [part] * VIRTUAL_GPUS)


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk all of TensorFlow's modules.


def pytest_collection_modifyitems(items):
    if GPU_KIND and not tf.config.list_physical_devices("GPU"):
        for item in items:
            item.add_marker(pytest.mark.skip(reason="TFDIST_TEST_GPU=1, but there is no GPU"))
