"""Runs cases on real workers. Starting TensorFlow is slow, so one job runs many.

Setups are mirrored:D (D virtual CPUs), workers:W or workers:WxD (on TensorFlow's collectives), and
mpi:W or mpi:WxD (on MPI). plain:1 is a process with no strategy.
As a program, this is one worker.
"""

import contextlib
import functools
import importlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
import unittest
from pathlib import Path

import filelock
import numpy as np

TESTS = Path(__file__).resolve().parent
DEADLINE = 2400  # For a whole job of cases. Each wait inside it has 90 s.
# TFDIST_TEST_OPTIONS may name arguments to set for every strategy, such as shard_weights.
OPTIONS = dict.fromkeys(os.environ.get("TFDIST_TEST_OPTIONS", "").split(), True)


def names(*modules):
    """Returns "module.name" for every case of the modules."""
    return [
        f"{module}.{name.removeprefix('case_')}"
        for module in modules
        for name in vars(importlib.import_module(f"cases.{module}"))
        if name.startswith("case_")
    ]


def run_case(name, strategy, folder):
    module, _, case = name.partition(".")
    os.environ["CASE_DIR"] = str(folder)
    result = getattr(importlib.import_module(f"cases.{module}"), f"case_{case}")(strategy)
    return {key: np.asarray(value) for key, value in (result or {}).items()}


def on_one_device(name):
    """Returns a case's result with no strategy. The first of pytest's processes to ask runs it."""
    import tensorflow as tf

    path = Path(os.environ["TFDIST_TEST_REFERENCES"], name)
    with filelock.FileLock(f"{path}.lock"):
        if not path.exists():
            with tempfile.TemporaryDirectory() as folder:
                result = run_case(name, tf.distribute.get_strategy(), folder)
            path.write_bytes(pickle.dumps(result))
        return pickle.loads(path.read_bytes())


def launch(arguments, deadline=DEADLINE, **options):
    """Runs `tfdist ARGUMENTS`, whose workers end with it."""
    paths = [os.environ["PYTHONPATH"], str(TESTS), str(TESTS / "devices")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-m", "strategies.cli", *map(str, arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes, **options) as process:
        try:
            out, err = process.communicate(timeout=deadline)
        except BaseException:
            process.send_signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(15)
            process.kill()
            raise
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def mpiexec(count, *program):
    """Returns the command with which MPICH's own launcher starts ranks on this host."""
    path = shutil.which("mpiexec", path=os.pathsep.join([f"{sys.prefix}/bin", *os.get_exec_path()]))
    return [path, "-launcher", "fork", "-hosts", "127.0.0.1", "-n", str(count), *map(str, program)]


def parse(setup):
    """Returns the kind, the number of workers, and the number of devices on each."""
    kind, _, size = setup.partition(":")
    if kind == "mirrored":
        return kind, 1, int(size)
    workers, _, devices = size.partition("x")
    return kind, int(workers), int(devices or 1)


@functools.cache
def on_workers(setup, cases):
    """Returns each case's result on each worker, or text that says why it has none."""
    kind, workers, _ = parse(setup)
    transport = "mpi" if kind == "mpi" else "collective"
    results, remaining = {}, list(cases)
    while remaining:
        with tempfile.TemporaryDirectory() as folder:
            arguments = ["run", "-n", workers, "--transport", transport, __file__, setup, folder]
            job = launch([*arguments, *remaining])
            while remaining:
                name = remaining.pop(0)
                files = sorted(Path(folder).glob(f"{name}-*.result"))
                if len(files) < workers:  # That ended the job, so the rest get a new one.
                    results[name] = job.stderr[-6000:]
                    break
                results[name] = [pickle.loads(file.read_bytes()) for file in files]
    return results


def assert_same(got, expected):
    if isinstance(got, unittest.SkipTest):
        raise got
    assert not isinstance(got, str), got
    assert got.keys() == expected.keys()
    for key, want in expected.items():
        assert got[key].shape == want.shape, f"{key}: shape {got[key].shape}, not {want.shape}"
        if want.dtype.kind in "fc":
            # Two runs that both diverged prove nothing. To expect NaN, return `np.isnan(value)`.
            np.testing.assert_allclose(
                got[key], want, rtol=2e-4, atol=2e-5, equal_nan=False, err_msg=key
            )
        else:
            np.testing.assert_array_equal(got[key], want, err_msg=key)


def mirrored(count, **options):
    """A strategy in the test process: on its virtual GPUs if it has enough, else on CPUs."""
    import tensorflow as tf

    import strategies

    options = {**OPTIONS, **options}
    kind = "GPU" if len(tf.config.list_logical_devices("GPU")) >= count else "CPU"
    return strategies.MirroredStrategy([f"{kind}:{index}" for index in range(count)], **options)


def main(setup, folder, *cases):
    import tensorflow as tf

    import strategies

    kind, workers, devices = parse(setup)
    if kind == "plain":
        strategy = tf.distribute.get_strategy()
    else:
        device = "GPU" if os.environ.get("TFDIST_TEST_GPU") == "stand-in" else "CPU"
        names = [f"{device}:{index}" for index in range(devices)]
        strategy = strategies.MultiWorkerMirroredStrategy(devices=names, timeout=90, **OPTIONS)
    index = getattr(strategy, "worker_index", 0)
    for name in cases:
        scratch = Path(folder, name)
        scratch.mkdir(exist_ok=True)
        try:
            result = run_case(name, strategy, scratch)
        except unittest.SkipTest as skip:
            result = skip
        except Exception:
            traceback.print_exc()
            raise SystemExit(1) from None
        Path(folder, f"{name}-{index}.result").write_bytes(pickle.dumps(result))
        if workers > 1:
            strategy.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
