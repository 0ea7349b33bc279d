"""`tfdist run`: turns the command line into a job, and restarts the job when it fails."""

import argparse
import dataclasses
import importlib.util
import os
import signal
import tempfile
from collections.abc import Callable, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from strategies.cli import profile
from strategies.cli.run import hosts, mpiexec, resources
from strategies.cli.run.job import Job, run_attempt
from strategies.cli.run.output import Console
from strategies.cli.run.root_cause import Failure
from strategies.cli.run.signals import Interrupts
from strategies.cluster import mpi_library
from strategies.cluster.mpi_library import MpiUnavailableError
from strategies.runtime import timeline

_INTERACTIVE_SECONDS = 24 * 3600  # The other workers wait while one is at a breakpoint.


def main(argv: Sequence[str]) -> int:
    """Runs the job and returns its exit code."""
    parser = _parser()
    options = parser.parse_args(argv)
    console = Console()
    try:
        job = _plan(options, console)
    except (ValueError, MpiUnavailableError) as error:
        parser.error(str(error))
    try:
        return _run_with_restarts(job, options.max_restarts, options.profile, console)
    except BrokenPipeError:  # As in `tfdist run ... | head`.
        return 128 + signal.SIGPIPE


def _run_with_restarts(job: Job, max_restarts: int, folder: Path | None, console: Console) -> int:
    def attempt() -> Failure | None:
        if folder is None:
            return run_attempt(job, restart, console, interrupts)
        profile.discard(folder, job.allocations)
        failure = run_attempt(job, restart, console, interrupts)
        try:
            console.say(profile.report(folder, job.allocations))
        except OSError as error:
            console.say(f"the profile could not be written: {error}")
        return failure

    restart = 0
    with Interrupts() as interrupts:
        while failure := attempt():
            console.say(failure.message)
            if restart == max_restarts or interrupts.received:
                return failure.exit_code
            restart += 1
            console.say(f"restarting the job ({restart} of {max_restarts}).")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tfdist run",
        usage="%(prog)s -n N [options] (script.py | -m MODULE) [ARGS ...]",
        description="Starts a Python script on N workers on this host.",
        allow_abbrev=False,
    )
    add_job_arguments(parser)
    parser.add_argument(
        "--max-restarts",
        type=at_least(0),
        default=0,
        metavar="K",
        help="restart all workers after a failure, at most K times (default: 0)",
    )
    parser.add_argument(
        "--hosts",
        metavar="HOST:PORT,...|FILE",
        help="every host of the job, the chief's first; a host's workers use N ports from PORT up",
    )
    parser.add_argument(
        "--node-rank", type=at_least(0), metavar="R", help="this host's place in --hosts, from 0"
    )
    parser.add_argument(
        "--profile",
        type=Path,
        metavar="DIR",
        help="say where each worker's time goes, and write a timeline of them all to DIR",
    )
    parser.add_argument(
        "--interactive",
        type=at_least(0),
        metavar="K",
        help="give worker K the terminal, so that breakpoint() works in it",
    )
    return parser


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds those that say what to run, and on how many workers."""
    parser.add_argument(
        "-n", type=_worker_count, required=True, help="the number of workers on this host"
    )
    parser.add_argument(
        "--transport",
        choices=("mpi", "collective"),
        help="MPI or TensorFlow's collectives (default: MPI where it is installed)",
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def at_least(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(
                f"expected a whole number from {minimum} up, got {text[:80]!r}"
            )
        return int(text)

    return parse


def _worker_count(text: str) -> int:
    try:
        resources.check_count(count := at_least(1)(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return count


def _plan(options: argparse.Namespace, console: Console) -> Job:
    command, first, addresses = command_of(options), 0, None
    if options.hosts is not None or options.node_rank is not None:
        addresses = _addresses_on_hosts(options)
        first = options.node_rank * options.n
    job = plan_job(command, options.n, options.transport, console, addresses, first)
    if options.interactive is not None:
        job = _interactive(job, options.interactive)
    if options.profile is not None:
        _record_timelines(job, options.profile)
    return job


def _interactive(job: Job, worker: int) -> Job:
    if worker not in job.allocations:
        raise ValueError(
            f"--interactive {worker} names no worker of this host, which has "
            f"{min(job.allocations)} to {max(job.allocations)}."
        )
    timeout = os.environ.get("TFDIST_TIMEOUT") or str(_INTERACTIVE_SECONDS)
    for allocation in job.allocations.values():
        allocation.variables["TFDIST_TIMEOUT"] = timeout
    return dataclasses.replace(job, in_front=worker)


def _record_timelines(job: Job, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"--profile needs a folder that it can write to ({error}).") from None
    for index, allocation in job.allocations.items():
        path = profile.spans_path(folder.absolute(), index)
        allocation.variables[timeline.VARIABLE] = str(path)


def plan_job(
    command: Sequence[str],
    count: int,
    transport: str | None,
    console: Console,
    addresses: Sequence[str] | None = None,
    first: int = 0,
) -> Job:
    """Chooses the transport and divides this host among `count` workers, from `first` up."""
    library, open_mpiexec = None, None
    if addresses is None and transport != "collective":
        try:
            found = mpi_library.find()
            open_mpiexec = mpiexec.find(found) if found.is_open_mpi else None
            library = found
        except MpiUnavailableError:
            if transport == "mpi":
                raise
    if library:
        library.check_shared_memory(count)
    gpus = resources.visible_gpus(os.environ)
    if 0 < len(gpus) < count:
        console.say(
            f"{count} workers cannot each have one of {len(gpus)} GPU(s), so they use the CPU. "
            f"Pass -n {len(gpus)} to train on GPUs."
        )
    allocations = resources.allocate(count, resources.usable_cores(), gpus, os.environ)
    workers = dict(enumerate(allocations, start=first))
    return Job(command, workers, addresses, transport, library is not None, open_mpiexec)


def command_of(options: argparse.Namespace) -> list[str]:
    """Returns `SCRIPT ARGS...` or `-m MODULE ARGS...`, or raises ValueError."""
    if options.module is not None:
        # argparse ends an option's arguments at "--".
        command = ["-m", *options.module, *options.command]
        _check_module(command[1] if len(command) > 1 else "")
        return command
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    _check_script(command)
    return command


def _check_module(name: str) -> None:
    """Looks only for the outermost package, as finding the rest would run the user's code here."""
    if not name or name.endswith(".py") or "/" in name or "" in name.split("."):
        raise ValueError(f"-m takes a module's name, as in `-m package.train`, not {name!r}.")
    top = name.partition(".")[0]
    if not (PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top)):
        raise ValueError(f"there is no module named {top!r}, here or installed.")


def _check_script(command: Sequence[str]) -> None:
    if not command:
        raise ValueError("name the script to run, as in `tfdist run -n 2 train.py`.")
    script = command[0]
    if os.path.basename(script).rstrip("0123456789.") == "python":
        raise ValueError(f"leave out {script!r}: write `tfdist run -n 2 train.py`.")
    if not os.path.isfile(script):
        raise ValueError(f"the script {script!r} is not a file. Give the path of a Python script.")


def _addresses_on_hosts(options: argparse.Namespace) -> list[str]:
    addresses = [] if options.hosts is None else hosts.worker_addresses(options.hosts, options.n)
    if options.hosts is None or options.node_rank is None:
        raise ValueError(
            "--hosts and --node-rank go together: give every host the same --hosts, and its own "
            "place in that list, from 0, as --node-rank."
        )
    host_count = len(addresses) // options.n
    if options.node_rank >= host_count:
        raise ValueError(
            f"--node-rank {options.node_rank} is out of range: --hosts lists {host_count}, so use "
            f"0 to {host_count - 1}."
        )
    return addresses
