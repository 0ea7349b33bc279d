"""`tfdist doctor`: reports on the installation, tries each transport, and says how to fix it.

TensorFlow and MPI are loaded only in other processes, since a broken one can crash or hang.
"""

import argparse
import dataclasses
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from strategies.cli.run import resources
from strategies.cluster import mpi_library
from strategies.cluster.discovery import discover
from strategies.cluster.mpi_library import MpiUnavailableError

_PACKAGES = ("tfdist-values", "tensorflow", "keras", "numpy", "mpi4py", "mpich")
_PROBE = str(Path(__file__).absolute().with_name("probe.py"))
_GPU_PROBE = str(Path(_PROBE).with_name("gpu_probe.py"))
_FIXES = {
    "collective": "Check that a firewall allows TCP on 127.0.0.1.",
    "mpi": "Check that `mpiexec -n 2 python -m mpi4py.bench helloworld` prints ranks 0 and 1 of 2. "
    "If not, reinstall mpi4py and its MPI. Meanwhile, use `tfdist run --transport collective`.",
}


@dataclasses.dataclass(frozen=True)
class _Finding:
    topic: str
    text: str
    fix: str = ""
    failed: bool = False


def main(argv: Sequence[str]) -> int:
    """Prints each finding as it is made. Returns 1 if something that is installed fails."""
    parser = argparse.ArgumentParser(
        prog="tfdist doctor", description="Checks the installation, and says how to fix it."
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=90,
        metavar="SECONDS",
        help="the time allowed for each check (default: 90)",
    )
    parser.add_argument(
        "--gpu",
        action="store_true",
        help="also train small models on all GPUs and on one, and time a step beside "
        "tf.distribute. Paste the report into a bug",
    )
    options = parser.parse_args(argv)
    timeout = options.timeout
    if not 0 < timeout <= 86400:
        parser.error(f"--timeout must be between 0 and 86400 seconds, got {timeout:g}.")
    failures = 0
    for finding in _examine(timeout, options.gpu):
        text = f"FAILED: {finding.text}" if finding.failed else finding.text
        text += f"\nTo fix: {finding.fix}" if finding.fix else ""
        print(f"{finding.topic:<15}{textwrap.indent(text, ' ' * 15).lstrip()}", flush=True)
        failures += finding.failed
    print(f"\n{failures} check(s) failed." if failures else "\nAll that is installed works.")
    return 1 if failures else 0


def _examine(timeout: float, gpu: bool) -> Iterator[_Finding]:
    yield _Finding("python", f"{platform.python_version()} ({sys.executable})")
    for package in _PACKAGES:
        yield _Finding(package, _version(package))
    yield _cluster()
    yield _devices(timeout)
    yield _all_reduce("collective", "TensorFlow's collectives", timeout)
    yield from _mpi(timeout)
    if gpu:
        yield from _gpus(3 * timeout)


def _gpus(timeout: float) -> list[_Finding]:
    worked, output = _run_python([_GPU_PROBE], timeout)
    if not worked:
        return [_Finding("GPUs", output, failed=True)]
    return [_Finding(topic, text, failed=failed) for topic, text, failed in json.loads(output)]


def _version(package: str) -> str:
    # TensorFlow is also distributed under other names.
    for name in (package, f"{package}-cpu", package.replace("tensorflow", "tf-nightly")):
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return "not installed as a package"


def _cluster() -> _Finding:
    try:
        found = discover()
    except (ValueError, ImportError) as error:
        return _Finding("cluster", str(error), failed=True)
    if not found.size_is_known:
        return _Finding("cluster", f"rank {found.index}, from {found.source}; MPI knows the others")
    if found.size == 1 and found.sign_of_peers:
        return _Finding("cluster", f"a lone worker, in spite of {found.sign_of_peers}")
    if found.size == 1:
        return _Finding("cluster", f"a lone worker ({found.source})")
    over = "mpi if all can start it" if found.transport == "either" else found.transport
    text = f"worker {found.index} of {found.size}, from {found.source}, over {over}"
    return _Finding("cluster", "\n".join([text, *found.addresses]))


def _devices(timeout: float) -> _Finding:
    worked, output = _run_python([_PROBE, "devices"], timeout)
    if not worked:
        fix = "Make `python -c 'import tensorflow'` work: try `pip install --upgrade tensorflow`."
        return _Finding("devices", output, fix, failed=True)
    text = f"{output} ({len(resources.usable_cores())} cores)"
    if resources.visible_gpus(os.environ) and "GPU" not in output:
        fix = "To use the GPUs, run `pip install 'tensorflow[and-cuda]'` and check the driver."
        return _Finding("devices", f"{text}; TensorFlow sees none of this host's GPUs", fix)
    return _Finding("devices", text)


def _mpi(timeout: float) -> Iterator[_Finding]:
    try:
        mpi_library.require_mpi4py()
        library = mpi_library.find()
        library.check_shared_memory(2)
    except ImportError:
        yield _Finding("mpi", "not available: mpi4py is not installed", mpi_library.INSTALL_HINT)
    except MpiUnavailableError as error:
        yield _Finding("mpi", str(error), failed=True)
    else:
        yield _all_reduce("mpi", str(library), timeout)
        try:
            library.check_shared_memory(len(resources.usable_cores()))
        except MpiUnavailableError as error:
            yield _Finding("/dev/shm", f"too small for a worker on each core: {error}")


def _all_reduce(transport: str, description: str, timeout: float) -> _Finding:
    launch = ["-m", "strategies.cli", "run", "-n", "2", "--transport", transport]
    worked, output = _run_python([*launch, _PROBE, transport], timeout)
    if worked:
        return _Finding(transport, f"{description}: a two-worker all-reduce works")
    return _Finding(transport, f"{description}: {output}", _FIXES[transport], failed=True)


def _run_python(arguments: Sequence[str], timeout: float) -> tuple[bool, str]:
    """Returns whether the command worked, with its last line or else its last errors."""
    try:
        # A launcher that is killed at the timeout takes its workers with it.
        result = subprocess.run(
            [sys.executable, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        return False, f"no answer in {timeout:g} s. On a slow machine, raise --timeout."
    if result.returncode == 0:
        return True, result.stdout.strip().rpartition("\n")[2]
    lines = result.stderr.splitlines()
    causes = [i for i, line in enumerate(lines) if line.startswith("tfdist: ")]
    return False, "\n".join(lines[causes[-1] :] if causes else lines[-5:]) or "it crashed"
