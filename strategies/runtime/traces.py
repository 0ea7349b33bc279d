"""Keeps every worker's trace when TensorFlow's profiler writes them all to one folder.

The profiler writes `plugins/profile/<time>/<host>.xplane.pb`, so workers on one host would replace
each other's. Each but the chief writes to scratch, and its files then move under a name of their
own, which TensorBoard lists as another host.
"""

import datetime
import functools
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import tensorflow as tf

from strategies.runtime.patching import Patch, Wrapper
from tfdist_values import _tf

_RUN_NAME = "%Y_%m_%d_%H_%M_%S"
_SAME_RUN_SECONDS = 5


@functools.cache
def install(worker: int) -> None:
    """Takes effect when the first strategy of several workers is made."""

    def new_session(original: Wrapper) -> _Session:
        return _Session(original(), worker)

    if worker:
        Patch(_tf.profiler_v2._pywrap_profiler, "ProfilerSession", new_session).apply()


class _Session:
    """Stands for TensorFlow's profiler session."""

    def __init__(self, session: Any, worker: int) -> None:
        self._session, self._worker = session, worker
        self._scratch = self._logdir = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def start(self, logdir: str, options: Any) -> None:
        # Made only by an export, which may never come.
        self._scratch = os.path.join(tempfile.gettempdir(), f"tfdist-{os.urandom(8).hex()}")
        self._logdir = logdir
        self._session.start(self._scratch, options)

    def export_to_tb(self) -> None:
        os.mkdir(self._scratch, 0o700)
        try:
            self._session.export_to_tb()
            keep(self._scratch, self._logdir, self._worker)
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)


def keep(scratch: str, logdir: str, worker: int) -> None:
    """Copies the traces under `scratch` to the same place under `logdir`, named for the worker."""
    for trace in Path(scratch).glob("**/plugins/profile/*/*.xplane.pb"):
        runs = os.path.join(logdir, trace.parents[1].relative_to(scratch))
        host = trace.name.removesuffix(".xplane.pb").removesuffix(f"-worker-{worker}")
        name = f"{host}-worker-{worker}.xplane.pb"
        folder = os.path.join(runs, _same_run(runs, trace.parent.name, name))
        tf.io.gfile.makedirs(folder)
        tf.io.gfile.copy(str(trace), os.path.join(folder, name), overwrite=True)


def _same_run(runs: str, own: str, name: str) -> str:
    """Returns another worker's run that ended within moments of this one, or else `own`."""
    try:
        ended = datetime.datetime.strptime(own, _RUN_NAME)
    except ValueError:
        return own
    for seconds in sorted(range(-_SAME_RUN_SECONDS, _SAME_RUN_SECONDS + 1), key=abs):
        run = (ended + datetime.timedelta(seconds=seconds)).strftime(_RUN_NAME)
        folder = os.path.join(runs, run)
        if tf.io.gfile.isdir(folder) and not tf.io.gfile.exists(os.path.join(folder, name)):
            return run
    return own
