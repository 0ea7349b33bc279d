"""What the processes of `strategies.launch` run. They and the caller share a folder.

setup, call       the caller: how to load the call, and its pickle
result-<index>    a worker: what the function returned
error-<index>     a worker: (time, index, summary, traceback, the pickle of the exception)
failure           the launcher: [its message, the worker at fault or null]

Usage: python launched.py launcher FOLDER COUNT TRANSPORT ROOT
       python launched.py worker FOLDER
"""

import contextlib
import json
import linecache
import os
import pickle
import sys
import time
import traceback
from pathlib import Path


def _run_launcher(folder: Path, count: str, transport: str, root: str) -> None:
    sys.path[0] = root
    from strategies.cli.run import command as run
    from strategies.cli.run import processes
    from strategies.cli.run.job import run_attempt
    from strategies.cli.run.output import Console
    from strategies.cli.run.root_cause import Failure
    from strategies.cli.run.signals import Interrupts
    from strategies.cluster.mpi_library import MpiUnavailableError

    processes.die_with_parent()
    console, command = Console(), [__file__, "worker", str(folder)]
    try:
        job = run.plan_job(command, int(count), transport or None, console)
        with Interrupts() as interrupts:
            failure = run_attempt(job, 0, console, interrupts)
    except MpiUnavailableError as error:
        failure = Failure(str(error), 1)
    if failure:
        (folder / "failure").write_text(json.dumps([failure.message, failure.worker]))


def _run_worker(folder: Path) -> None:
    setup = json.loads((folder / "setup").read_text())
    index = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
    sys.path[:] = setup["path"]
    for name, lines in setup["cells"].items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    import cloudpickle

    try:
        if setup["holds_tensors"]:  # Loading them starts TensorFlow, after which it cannot join.
            from strategies.multi_worker import MultiWorkerMirroredStrategy

            MultiWorkerMirroredStrategy()
        function, args, kwargs = pickle.loads((folder / "call").read_bytes())
        _write(folder / f"result-{index}", cloudpickle.dumps(function(*args, **kwargs)))
    except Exception as error:
        when, pickled = time.time(), b""
        with contextlib.suppress(Exception):
            pickled = cloudpickle.dumps(error)
        summary = "".join(traceback.format_exception_only(error)).strip()
        own_frame = error.__traceback__
        lines = traceback.format_exception(type(error), error, own_frame and own_frame.tb_next)
        record = (when, index, summary, "".join(lines), pickled)
        _write(folder / f"error-{index}", pickle.dumps(record))
        sys.excepthook = lambda *_: None  # The caller shows the first error, and only that.
        raise


def _write(path: Path, data: bytes) -> None:
    """Leaves a whole file or none, even if the worker is killed."""
    draft = path.with_name(f"draft-{path.name}")
    draft.write_bytes(data)
    draft.replace(path)


if __name__ == "__main__":
    if sys.argv[1] == "launcher":
        _run_launcher(Path(sys.argv[2]), *sys.argv[3:])
    else:
        _run_worker(Path(sys.argv[2]))
