"""One run of a job, from starting its workers to the end of the last process."""

import contextlib
import copy
import dataclasses
import errno
import json
import os
import secrets
import selectors
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from strategies.cli.run import mpiexec, processes, root_cause, stack_dumps, supervisor
from strategies.cli.run.evidence import Evidence
from strategies.cli.run.output import Console
from strategies.cli.run.ranks import Ranks
from strategies.cli.run.relay import Relay
from strategies.cli.run.resources import Allocation
from strategies.cli.run.root_cause import Failure
from strategies.cli.run.script_runner import STACK_SIGNAL
from strategies.cli.run.signals import Interrupts
from strategies.cluster.discovery import MPI_TF_CONFIG, TOKEN, TRANSPORT
from strategies.cluster.ports import free_loopback_addresses

_POLL_SECONDS = 0.05
_LAST_WORDS_SECONDS = 5.0  # After a failure, for the others to end with their own message.
_BACKUP_SECONDS = 300.0
_TERMINATE_SECONDS = 1.5
_STACK_SECONDS = 0.3
_RELEASE_SECONDS = 2.0  # For mpiexec to remove its own files.
_SCRIPT_RUNNER = str(Path(__file__).absolute().with_name("script_runner.py"))


class _OpenPortError(Exception):
    """The job could only run with a port open to other hosts."""


@dataclasses.dataclass(frozen=True)
class Job:
    """What to start.

    Attributes:
        command: The script and its arguments.
        allocations: The workers on this host, by their index in the whole group.
        addresses: For TF_CONFIG, those of the whole group, or None to take free ports here.
        transport: The one that the user has asked for, if any.
        are_ranks: Whether the workers start as MPI's ranks, so that the script can use MPI too.
        mpiexec: The path of Open MPI's, if that must start them.
        in_front: The worker that gets the launcher's input, and has no prefix on its output.
    """

    command: Sequence[str]
    allocations: Mapping[int, Allocation]
    addresses: Sequence[str] | None
    transport: str | None
    are_ranks: bool
    mpiexec: str | None
    in_front: int = 0


def run_attempt(job: Job, restart: int, console: Console, interrupts: Interrupts) -> Failure | None:
    """Runs the job once, and returns why it failed, if it did. Leaves no process behind."""
    with contextlib.ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="tfdist-")).absolute()
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        try:
            return _Attempt(job, folder, console, interrupts, stack).run(restart)
        except _OpenPortError:
            return Failure(
                "Open MPI's mpiexec listens on every interface, and this system does not let the "
                "launcher close that. Install the mpich extra, pass --transport collective, or "
                "on a network that you trust, run mpiexec yourself.",
                1,
            )
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            return Failure(f"{error.strerror}. If {folder.parent} is full, set TMPDIR.", 1)


def _fifo(path: Path, stack: contextlib.ExitStack) -> int:
    os.mkfifo(path)
    descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
    stack.callback(os.close, descriptor)
    return descriptor


class _Attempt:
    def __init__(
        self,
        job: Job,
        folder: Path,
        console: Console,
        interrupts: Interrupts,
        stack: contextlib.ExitStack,
    ) -> None:
        self._job, self._folder = job, folder
        self._console, self._interrupts = console, interrupts
        self._evidence = Evidence()
        self._ranks = Ranks(len(job.allocations) if job.are_ranks and not job.mpiexec else 0)
        stack.callback(self._ranks.close)
        self._log = stack.enter_context((folder / "supervisors.log").open("a+b"))
        self._exits = _fifo(folder / "exits", stack)
        # Each process that was started here, and the workers that cannot go on without it.
        self._started: dict[subprocess.Popen[bytes], list[int]] = {}
        self._selector = stack.enter_context(selectors.DefaultSelector())
        self._relays: dict[tuple[int, int], Relay] = {}
        self._orders = [_fifo(folder / f"orders-{index}", stack) for index in job.allocations]
        for index in job.allocations:
            for fd in (1, 2):
                relay = Relay(folder, index, fd, console, in_front=index == job.in_front)
                self._relays[index, fd] = relay
                stack.callback(relay.close)
                self._selector.register(relay, selectors.EVENT_READ)

    def run(self, restart: int) -> Failure | None:
        processes.adopt_orphans()
        inherited = processes.children()  # A shell that exec'd the launcher may have left some.
        self._interrupts.pass_to(self._order)
        try:
            if not self._interrupts.received:
                self._start(restart)
            explain = self._supervise()
        finally:
            self._interrupts.pass_to(None)
            self._release()
            processes.kill_descendants(spared=inherited)
        for relay in self._relays.values():
            relay.drain()
        for screen in self._console.screens.values():
            screen.finish()
        return explain()

    def _start(self, restart: int) -> None:
        job = self._job
        variables = {
            "TFDIST_REPORT_DIR": str(self._folder),
            "TFDIST_RESTART": str(restart),
            "PYTHONUNBUFFERED": "1",
        }
        if job.transport:
            variables[TRANSPORT] = job.transport
        if not job.addresses:  # Launchers on several hosts could not agree on one.
            variables[TOKEN] = secrets.token_hex()
        cluster = {"worker": job.addresses or free_loopback_addresses(len(job.allocations))}
        names = ["TF_CONFIG", MPI_TF_CONFIG] if job.are_ranks else ["TF_CONFIG"]
        for index in job.allocations:
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            with self._ranks.handing_over(index) as (of_rank, inherited):
                self._write_plan(index, variables | of_rank | dict.fromkeys(names, config))
                if not job.mpiexec:
                    self._spawn(supervisor.command(self._folder, index), [index], None, inherited)
        if job.mpiexec:
            program = supervisor.command(self._folder)
            command = mpiexec.command(job.mpiexec, len(job.allocations), program)
            self._spawn(command, list(job.allocations), subprocess.DEVNULL, [])
            if not all(map(mpiexec.shut_out_other_hosts, self._started)):
                raise _OpenPortError

    def _write_plan(self, index: int, variables: Mapping[str, str]) -> None:
        allocation, note = self._job.allocations[index], self._folder / f"leaving-{index}.json"
        stack = self._folder / f"stack-{index}"
        # mpiexec would swallow input that the script never asks for, so the worker goes round it.
        stdin = f"/proc/{os.getpid()}/fd/0" if self._job.mpiexec else None
        plan = {
            "command": [sys.executable, _SCRIPT_RUNNER, str(note), str(stack), *self._job.command],
            "variables": {**allocation.variables, **variables},
            "cores": allocation.cores,
            "orders": str(self._folder / f"orders-{index}"),
            "stdin": stdin if index == self._job.in_front else os.devnull,
            "stdout": self._relays[index, 1].path,
            "stderr": self._relays[index, 2].path,
        }
        (self._folder / f"plan-{index}.json").write_text(json.dumps(plan))

    def _spawn(
        self, command: list[str], workers: list[int], stdin: int | None, inherited: list[int]
    ) -> None:
        streams: dict[str, Any] = {"stdin": stdin, "stdout": self._log, "stderr": self._log}
        process = subprocess.Popen(command, start_new_session=True, pass_fds=inherited, **streams)
        self._started[process] = workers

    def _supervise(self) -> Callable[[], Failure | None]:
        """Waits for the job's end. Returns what explains it, to call once all output is in."""
        interrupts = self._interrupts
        self._wait(lambda: bool(interrupts.received or self._has_failed()))
        if interrupts.received:
            self._wait_after_interrupt()
            return self._explain_interrupt
        self._wait_at_most(_LAST_WORDS_SECONDS)
        self._wait_for_backups()
        if self._all_succeeded():
            return self._show_warnings
        # What happens from here on is the launcher's doing, and no evidence of the cause.
        evidence = copy.deepcopy(self._evidence)
        lost_code = next((process.returncode for process in self._lost()), None)
        absent = stack_dumps.absent_workers(evidence, self._job.allocations)
        if absent:
            self._order(STACK_SIGNAL)
            self._wait_at_most(_STACK_SECONDS)
        self._order(signal.SIGTERM)
        self._order(signal.SIGCONT)
        self._wait_at_most(_TERMINATE_SECONDS)

        def explain() -> Failure:
            failure = self._explain_failure(evidence, lost_code)
            stacks = stack_dumps.describe(self._folder, absent)
            return dataclasses.replace(failure, message=failure.message + stacks)

        return explain

    def _wait(self, is_over: Callable[[], bool]) -> None:
        """Relays output until no worker is running, or `is_over()`."""
        while True:
            # In this order, so that a process that has gone has had all its records read.
            for process in self._started:
                process.poll()
            self._evidence.update(self._folder, self._exits)
            self._ranks.add_to(self._evidence)
            if not self._any_running() or is_over():
                return
            next_look = time.monotonic() + _POLL_SECONDS
            while (remaining := next_look - time.monotonic()) > 0:
                ready = {key.fileobj for key, _ in self._selector.select(remaining)}
                for relay in self._relays.values():
                    if relay in ready:
                        relay.pump()
            for relay in self._relays.values():
                relay.match_window_size()
            for screen in self._console.screens.values():
                screen.show_due_lines()

    def _wait_at_most(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._wait(lambda: time.monotonic() > min(deadline, self._interrupts.deadline))

    def _wait_for_backups(self) -> None:
        """Lets the survivors of a `fit` with backups end their step and write one."""
        evidence, deadline = self._evidence, time.monotonic() + _BACKUP_SECONDS

        def is_writing(index: int) -> bool:
            is_blamed = any(report.worker == index for report in evidence.reports.values())
            backs_up = os.path.exists(self._folder / f"backs-up-{index}")
            return backs_up and index not in evidence.exits and not is_blamed

        self._wait(
            lambda: (
                time.monotonic() > min(deadline, self._interrupts.deadline)
                or not any(map(is_writing, self._job.allocations))
            )
        )

    def _wait_after_interrupt(self) -> None:
        interrupts = self._interrupts
        if interrupts.received == signal.SIGINT:
            # A person is waiting, and a worker whose peer has gone may be stuck inside MPI.
            self._wait(lambda: self._has_failed() or time.monotonic() > interrupts.deadline)
            self._wait_at_most(_LAST_WORDS_SECONDS)
        else:
            self._wait(lambda: time.monotonic() > interrupts.deadline)

    def _with_open_workers(self) -> list[subprocess.Popen[bytes]]:
        """Returns the processes that have a worker whose end is not on record."""
        ended = self._evidence.exits.keys()
        return [process for process, workers in self._started.items() if set(workers) - ended]

    def _any_running(self) -> bool:
        return any(process.returncode is None for process in self._with_open_workers())

    def _lost(self) -> list[subprocess.Popen[bytes]]:
        """Returns the supervisors, or the mpiexec, that ended before their workers."""
        return [process for process in self._with_open_workers() if process.returncode is not None]

    def _has_failed(self) -> bool:
        return self._evidence.shows_failure() or bool(self._lost())

    def _all_succeeded(self) -> bool:
        return [end.code for end in self._evidence.exits.values()] == [0] * len(
            self._job.allocations
        )

    def _order(self, number: int) -> None:
        for fifo in self._orders:
            os.write(fifo, bytes([number]))

    def _release(self) -> None:
        self._order(supervisor.RELEASE)
        deadline = time.monotonic() + _RELEASE_SECONDS
        for process in self._started:
            try:
                process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                process.kill()

    def _log_lines(self) -> list[str]:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        return [line for line in lines if line.strip("-= \0")]

    def _show_warnings(self) -> None:
        if lines := self._log_lines():
            self._console.say(root_cause.with_lines("the job succeeded.", "Warnings", lines))

    def _explain_interrupt(self) -> Failure | None:
        number = self._interrupts.received
        if number is None or self._all_succeeded():
            return None
        return Failure(f"stopped by {number.name}.", 128 + number)

    def _explain_failure(self, evidence: Evidence, lost_code: int | None) -> Failure:
        errors = {index: self._relays[index, 2] for index in self._job.allocations}
        if evidence.shows_failure():
            tails = {index: relay.tail for index, relay in errors.items()}
            return root_cause.first_cause(evidence, tails, lost_code or 1)
        if self._job.mpiexec and evidence.exits:
            left = max(evidence.exits, key=lambda index: evidence.exits[index].time)
            message = f"mpiexec ended the job after worker {left} left without finalizing MPI."
            return Failure(message, 1)
        starter = "mpiexec" if self._job.mpiexec else "a worker's parent process"
        message = f"{starter} {root_cause.how_it_ended(lost_code or 0)} while workers were running."
        message = root_cause.with_lines(message, "It said", self._log_lines()[-12:])
        last = max(errors, key=lambda index: errors[index].last_heard)
        if errors[last].tail:
            message = root_cause.with_lines(
                f"{message}\n ", f"From worker {last}", errors[last].tail
            )
        return Failure(message, root_cause.shell_code(lost_code or 1))
