"""`strategies.launch`: runs a function on local workers, from a script or a notebook.

The launcher runs in a process of its own, as it takes over signals and ends all its descendants.
`launched.py` is what that process and the workers run.
"""

import codecs
import contextlib
import json
import linecache
import numbers
import os
import pickle
import selectors
import signal
import subprocess
import sys
import tempfile
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import cloudpickle

from strategies.cli.run import resources

_T = TypeVar("_T")
_LAUNCHED = str(Path(__file__).absolute().with_name("launched.py"))
_STOP_SECONDS = 2.0
_LIBRARIES = ("tensorflow", "keras", "tf_keras")
_HOLDERS_OF_TENSORS = ("Tensor", "Variable", "Layer", "KerasSaveable")


class WorkerTraceback(Exception):
    """The `__cause__` of an error from a worker. Its text says where that was raised."""


def launch(
    fn: Callable[..., _T],
    n: int,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    transport: str | None = None,
) -> list[_T]:
    """Calls `fn(*args, **kwargs)` on `n` new workers on this host, as `tfdist run` would a script.

    `fn` creates the `MultiWorkerMirroredStrategy`. The function, what it refers to, its arguments
    and its results travel as pickles, so each worker has copies, and a `tf.data.Dataset` must be
    built inside `fn`. The workers' output is shown here. No process outlives the call.

    Args:
        fn: Any function, including a closure or one that a notebook defines.
        n: The number of workers.
        args: Its positional arguments, as a list or tuple.
        kwargs: Its keyword arguments.
        transport: "mpi" or "collective". By default MPI, where it is installed.

    Returns:
        What each worker returned, the chief's first.

    Raises:
        Exception: The error that came first, with the worker's traceback as its `__cause__`.
        RuntimeError: If a worker was killed or timed out, or the job could not start.

    Examples:
        >>> def train(rate):
        ...     strategy = strategies.MultiWorkerMirroredStrategy()
        ...     return strategy.worker_index, rate * strategy.num_workers
        >>> launch(train, 2, args=[0.5])
        [(0, 1.0), (1, 1.0)]
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, as in launch(train, 2), not {fn!r}.")
    if not isinstance(n, numbers.Integral) or isinstance(n, bool) or n < 1:
        raise ValueError(f"n must be a whole number of workers from 1 up, not {n!r}.")
    resources.check_count(n)
    if not isinstance(args, list | tuple):
        raise TypeError(f"args must be a list or a tuple, not {type(args).__name__}.")
    if transport not in (None, "mpi", "collective"):
        raise ValueError(f'transport must be "mpi", "collective" or None, got {transport!r}.')
    if "TFDIST_REPORT_DIR" in os.environ:  # Each worker could start more, without end.
        raise RuntimeError(
            "launch was called in a process that is a worker already. Start the program with "
            "plain `python`, and do not call launch while a module is imported."
        )
    with tempfile.TemporaryDirectory(prefix="tfdist-") as name:
        folder = Path(name)
        _write_call(folder, (fn, args, kwargs or {}))
        code = _run([sys.executable, _LAUNCHED, "launcher", name, str(n), transport or ""])
        if code or (folder / "failure").exists():
            raise _first_cause(folder, code)
        return [_result(folder, index) for index in range(n)]


class _Pickler(cloudpickle.Pickler):
    """Notes what a worker must know before it loads the pickle."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.source_files: set[str] = set()
        self.holds_tensors = False

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType):
            self.source_files.add(value.__code__.co_filename)
        self.holds_tensors |= any(
            kind.__name__ in _HOLDERS_OF_TENSORS and kind.__module__.startswith(_LIBRARIES)
            for kind in type(value).__mro__
        )
        return super().reducer_override(value)


def _write_call(folder: Path, call: tuple[Any, ...]) -> None:
    with (folder / "call").open("wb") as file:
        pickler = _Pickler(file)
        try:
            pickler.dump(call)
        except OSError:
            raise
        except Exception as error:
            raise TypeError(
                f"The function or its arguments cannot be sent to the workers ({error}). Create "
                "datasets, strategies and open files inside the function."
            ) from error
    # A notebook's cells are in no file, and both Autograph and tracebacks need their text.
    cells = {f: linecache.getlines(f) for f in pickler.source_files if not os.path.exists(f)}
    setup = {"path": sys.path, "cells": cells, "holds_tensors": pickler.holds_tensors}
    (folder / "setup").write_text(json.dumps(setup, default=os.fspath))


def _run(command: list[str]) -> int:
    """Runs the launcher, and shows its output through `sys`, which is all that a notebook shows."""
    root = str(Path(__file__).absolute().parents[3])
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [*command, root], stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
    ) as process:
        try:
            _show_output(process)
            return process.wait()
        finally:
            _stop(process)


def _show_output(process: subprocess.Popen[bytes]) -> None:
    with selectors.DefaultSelector() as selector:
        for pipe, stream in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
            assert pipe is not None
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            selector.register(pipe, selectors.EVENT_READ, (stream, decoder))
        while selector.get_map():
            for key, _ in selector.select():
                stream, decoder = key.data
                if not (data := os.read(key.fd, 1 << 16)):
                    selector.unregister(key.fileobj)
                print(decoder.decode(data, final=not data), end="", file=stream, flush=True)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """A first Ctrl-C reaches the workers, and a second kills them. So does the launcher's death."""
    try:
        for seconds in (_STOP_SECONDS, 5 * _STOP_SECONDS):
            if process.poll() is None:
                process.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=seconds)
    finally:
        process.kill()


def _result(folder: Path, index: int) -> Any:
    if not (path := folder / f"result-{index}").exists():
        raise RuntimeError(f"worker {index} exited before the function returned.")
    return pickle.loads(path.read_bytes())


def _first_cause(folder: Path, code: int) -> BaseException:
    if not (folder / "failure").exists():
        return RuntimeError(f"The launcher ended with code {code}, before its workers.")
    message, culprit = json.loads((folder / "failure").read_text())
    paths = folder.glob("error-*" if culprit is None else f"error-{culprit}")
    if not (errors := [pickle.loads(path.read_bytes()) for path in paths]):
        return RuntimeError(message)
    _, index, summary, traceback, pickled = min(errors)
    try:
        error = pickle.loads(pickled)
    except Exception:  # As when its class has a constructor with other arguments.
        error = RuntimeError(summary)
    error.__cause__ = WorkerTraceback(f"worker {index}\n{traceback}")
    return error
