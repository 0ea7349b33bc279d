"""Picks out a failed job's first cause from the errors that followed it."""

import dataclasses
import signal
from collections.abc import Iterable, Mapping, Sequence

from strategies.cli.run.evidence import Evidence, Exit, Report

# Peers can see a killed worker's connections close before its supervisor sees it end.
_DEATH_LAG_SECONDS = 2.0


@dataclasses.dataclass(frozen=True)
class Failure:
    """What the launcher says last, the code that it exits with, and the worker at fault."""

    message: str
    exit_code: int
    worker: int | None = None


def first_cause(
    evidence: Evidence, tails: Mapping[int, Sequence[str]], fallback_code: int = 1
) -> Failure:
    """Explains evidence that shows a failure.

    Args:
        evidence: As it stood before the launcher signalled any worker.
        tails: The last lines of each worker's standard error.
        fallback_code: The exit code to use if no worker has one.
    """
    # A script's own failure counts for more than a crash on the way out.
    ends = {i: end for i, end in evidence.exits.items() if end.code} | evidence.leaving
    left_early = {i: evidence.exits[i] for i in evidence.early_exits()}
    times = {i: _time_of_cause(end) for i, end in (ends | left_early).items()}
    for index, report in evidence.reports.items():
        times[index] = min(report.time, times.get(index, report.time))
    first = min(times, key=times.__getitem__)
    if first in left_early and first in evidence.in_mpi and first not in evidence.reports:
        return Failure(f"worker {first} left without finalizing MPI.", 1, first)
    if first in left_early and first not in evidence.in_mpi:
        message = (
            f"worker {first} ended without joining the others, who wait for it. "
            "Every worker must create the strategy."
        )
        return Failure(message, 1, first)
    if first not in evidence.reports:
        return _ended(first, ends[first], tails)
    report = min(evidence.reports.values(), key=lambda report: report.time)
    culprit = report.worker
    if culprit in ends and culprit not in evidence.reports and ends[culprit].code < 0:
        return _ended(culprit, ends[culprit], tails)
    return _reported(report, ends, fallback_code)


def with_lines(message: str, heading: str, lines: Iterable[str]) -> str:
    """Appends some output, indented, if there is any."""
    quoted = "".join(f"\n    {line}" for line in lines)
    return f"{message} {heading}:{quoted}" if quoted else message


def shell_code(code: int) -> int:
    """Returns the exit code that a shell would show."""
    return 128 - code if code < 0 else code


def how_it_ended(code: int) -> str:
    """Words an exit code, to follow a process's name."""
    if code >= 0:
        return f"exited with code {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')} (exit code {shell_code(code)})"


def _time_of_cause(end: Exit) -> float:
    # SIGABRT is how TensorFlow ends a worker whose peer has failed.
    was_killed = end.code < 0 and end.code != -signal.SIGABRT
    return end.time - _DEATH_LAG_SECONDS if was_killed else end.time


def _ended(index: int, end: Exit, tails: Mapping[int, Sequence[str]]) -> Failure:
    message = f"worker {index} {how_it_ended(end.code)}."
    if end.code == -signal.SIGKILL:
        message += " If nobody killed it, the system may have run out of memory."
    else:
        message = with_lines(message, "Its last lines", tails[index])
    return Failure(message, shell_code(end.code), index)


def _reported(report: Report, ends: Mapping[int, Exit], fallback_code: int) -> Failure:
    if report.worker is not None and report.worker in ends:
        code = ends[report.worker].code
        message = f"worker {report.worker} {how_it_ended(code)}: {report.cause}"
        return Failure(message, shell_code(code), report.worker)
    code = min(ends.values(), key=lambda end: end.time).code if ends else fallback_code
    subject = "the job" if report.worker is None else f"worker {report.worker}"
    return Failure(f"{subject} failed: {report.cause}", shell_code(code), report.worker)
