"""`tfdist run`: turns the command line into a job, and restarts the job when it fails."""

import argparse
import os
import signal
from collections.abc import Callable, Sequence

from strategies.launcher import hosts, resources
from strategies.launcher.job import Job, run_attempt
from strategies.launcher.mpiexec import MpiUnavailableError, find_mpiexec
from strategies.launcher.output import Console
from strategies.launcher.signals import Interrupts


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
        return _run_with_restarts(job, options.max_restarts, console)
    except BrokenPipeError:  # As in `tfdist run ... | head`.
        return 128 + signal.SIGPIPE


def _run_with_restarts(job: Job, max_restarts: int, console: Console) -> int:
    restart = 0
    with Interrupts() as interrupts:
        while failure := run_attempt(job, restart, console, interrupts):
            console.say(failure.message)
            if restart == max_restarts or interrupts.received:
                return failure.exit_code
            restart += 1
            console.say(f"restarting the job ({restart} of {max_restarts}).")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tfdist run",
        usage="%(prog)s -n N [options] script.py [ARGS ...]",
        description="Starts a Python script on N workers on this host.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-n", type=_at_least(1), required=True, help="the number of workers on this host"
    )
    parser.add_argument(
        "--transport",
        choices=("mpi", "collective"),
        help="MPI or TensorFlow's collectives (default: MPI where it is installed)",
    )
    parser.add_argument(
        "--max-restarts",
        type=_at_least(0),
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
        "--node-rank", type=_at_least(0), metavar="R", help="this host's place in --hosts, from 0"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _at_least(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(
                f"expected a whole number from {minimum} up, got {text!r}"
            )
        return int(text)

    return parse


def _plan(options: argparse.Namespace, console: Console) -> Job:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    _check_script(command)
    count, first, addresses, mpiexec = options.n, 0, None, None
    if options.hosts is not None or options.node_rank is not None:
        addresses = _addresses_on_hosts(options)
        first = options.node_rank * count
    elif options.transport != "collective":
        try:
            mpiexec = find_mpiexec()
        except MpiUnavailableError:
            if options.transport == "mpi":
                raise
    if mpiexec:
        mpiexec.check_shared_memory(count)
    gpus = resources.visible_gpus(os.environ)
    if 0 < len(gpus) < count:
        console.say(
            f"{count} workers cannot each have one of {len(gpus)} GPU(s), so they use the CPU. "
            f"Pass -n {len(gpus)} to train on GPUs."
        )
    allocations = resources.allocate(count, resources.usable_cores(), gpus, os.environ)
    return Job(command, dict(enumerate(allocations, start=first)), mpiexec, addresses)


def _check_script(command: Sequence[str]) -> None:
    if not command:
        raise ValueError("name the script to run, as in `tfdist run -n 2 train.py`.")
    script = command[0]
    if os.path.basename(script).rstrip("0123456789.") == "python":
        raise ValueError(f"leave out {script!r}: write `tfdist run -n 2 train.py`.")
    if not os.path.isfile(script):
        raise ValueError(f"the script {script!r} is not a file. Give the path of a Python script.")


def _addresses_on_hosts(options: argparse.Namespace) -> list[str]:
    if options.hosts is None or options.node_rank is None:
        raise ValueError(
            "--hosts and --node-rank go together: give every host the same --hosts, and its own "
            "place in that list, from 0, as --node-rank."
        )
    if options.transport == "mpi":
        raise ValueError(
            "--hosts uses TensorFlow's collectives. For MPI across hosts, use mpiexec itself."
        )
    addresses = hosts.worker_addresses(options.hosts, options.n)
    host_count = len(addresses) // options.n
    if options.node_rank >= host_count:
        raise ValueError(
            f"--node-rank {options.node_rank} is out of range: --hosts lists {host_count}, so use "
            f"0 to {host_count - 1}."
        )
    return addresses
