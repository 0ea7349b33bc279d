"""A stand-in GPU: a TensorFlow device of type GPU, and an NCCL, that work in host memory.

`device.c` is the device, `kernels.cc` gives it kernels, and `nccl.cc` stands in for NCCL. Any
process that imports TensorFlow with the variables that `install` sets has two such GPUs.
"""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import filelock

VARIABLE = "TF_PLUGGABLE_DEVICE_LIBRARY_PATH"
_HERE = Path(__file__).resolve().parent
_LIBRARIES = ["libnccl.so.2", "libcudart.so.12"]
_TRIAL = """
import tensorflow as tf
tf.config.set_soft_device_placement(False)
with tf.device("GPU:1"):
    assert tf.reduce_sum(tf.matmul(tf.ones([2, 2]), tf.ones([2, 2]))) == 8
"""


def install():
    """Builds the libraries unless they are cached, and has TensorFlow load them on import."""
    version = importlib.metadata.version("tensorflow")
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(_HERE.glob("*.c*"))))).hexdigest()
    folder = Path(sys.prefix, "stand-in-gpu", f"{version}-{digest[:12]}")
    folder.mkdir(parents=True, exist_ok=True)
    os.environ[VARIABLE] = str(folder / "device.so")
    searched = [str(folder), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(searched)
    with filelock.FileLock(folder / "lock"):
        if not (folder / "works").exists():
            for command in (*_commands(), [sys.executable, "-c", _TRIAL]):
                result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
                if result.returncode:
                    raise RuntimeError(
                        f"The stand-in GPU does not work with TensorFlow {version}. Compare the "
                        f"structures in {_HERE} with that release's op_kernel.cc and "
                        f"stream_executor.h.\n{result.stderr[-3000:]}"
                    )
            (folder / "works").touch()
    for name in _LIBRARIES:  # This process has read the search path already.
        ctypes.CDLL(str(folder / name))


def _commands():
    package = Path(importlib.util.find_spec("tensorflow").origin).parent
    common = ["-fPIC", "-O1", "-w", "-DNDEBUG", f"-I{package}/include"]
    cpp = ["g++", "-std=c++17", "-D_GLIBCXX_USE_CXX11_ABI=1", "-DEIGEN_MAX_ALIGN_BYTES=64", *common]
    for name in _LIBRARIES:
        yield [*cpp, "-shared", _HERE / "nccl.cc", f"-Wl,-soname,{name}", "-o", name]
    yield ["gcc", *common, "-c", _HERE / "device.c"]
    linked = ["-Wl,--no-as-needed", *_LIBRARIES, f"{package}/libtensorflow_framework.so.2"]
    paths = f"-Wl,-rpath,$ORIGIN,-rpath,{package}"
    yield [*cpp, "-shared", _HERE / "kernels.cc", "device.o", *linked, paths, "-o", "device.so"]


def counts():
    """Returns what this process's GPUs have done so far."""
    device = ctypes.CDLL(os.environ[VARIABLE])
    copies, sizes = (
        (ctypes.c_long * 3).in_dll(device, f"stand_in_{n}") for n in ("copies", "bytes")
    )
    return {
        "copies to the host": copies[0],
        "copies to a GPU": copies[1],
        "bytes to the host": sizes[0],
        "bytes to a GPU": sizes[1],
        **{
            name: ctypes.c_long.in_dll(device, f"stand_in_{name}").value
            for name in ("communicators", "collectives")
        },
    }
