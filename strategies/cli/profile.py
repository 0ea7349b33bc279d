"""Turns the spans that the workers recorded into one timeline and a table."""

import collections
import contextlib
import itertools
import json
import statistics
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from strategies.runtime.timeline import COMPUTING, EXCHANGING, INPUT

WAITING, OTHER = "waiting", "other"
_COLUMNS = (INPUT, COMPUTING, EXCHANGING, WAITING, OTHER)
# Where spans overlap, as a step does with the exchanges in it, the first of these counts.
_PRECEDENCE = (WAITING, EXCHANGING, INPUT, COMPUTING)
_STRAGGLING = 0.1  # The part of their time that the others must lose to a worker.
_MOST_EVENTS = 200_000  # For each worker. A viewer cannot open many more.
_EXCUSES = {
    INPUT: "waiting for its input",
    COMPUTING: "computing",
    OTHER: "outside the steps, as in a callback",
}


class Span(NamedTuple):
    kind: str
    start: float
    end: float
    name: str = ""


def spans_path(folder: Path, worker: int) -> Path:
    return folder / f"worker-{worker}.spans"


def discard(folder: Path, workers: Iterable[int]) -> None:
    for worker in workers:
        spans_path(folder, worker).unlink(missing_ok=True)


def report(folder: Path, workers: Iterable[int]) -> str:
    """Replaces the workers' files with one timeline, and returns the table."""
    recorded = {worker: _read(spans_path(folder, worker)) for worker in workers}
    discard(folder, recorded)
    first_worker = min(recorded)
    recorded = {worker: spans for worker, spans in recorded.items() if spans}
    if not recorded:
        return "there is no profile, as no worker ran a step under a strategy."
    tracks = {worker: _flattened(spans) for worker, spans in _with_waits(recorded).items()}
    # Launchers on several hosts may share the folder.
    path = folder / (f"timeline-from-{first_worker}.json" if first_worker else "timeline.json")
    path.write_text(json.dumps({"traceEvents": list(_events(tracks)), "displayTimeUnit": "ms"}))
    totals = {w: _totals(track, *_window(recorded[w])) for w, track in tracks.items()}
    lines = ["seconds from the end of the first step to the end of the last:"]
    lines.append("  worker" + "".join(f"{name:>16}" for name in _COLUMNS))
    for worker, row in totals.items():
        whole = sum(row.values()) or 1.0
        cells = (f"{row[name]:.3f} {row[name] / whole:4.0%}" for name in _COLUMNS)
        lines.append(f"{worker:8}" + "".join(f"{cell:>16}" for cell in cells))
    lines += [f"  {_straggler(totals)}", f"  Open {path} in Perfetto for the timeline."]
    return "\n".join(lines)


def _read(path: Path) -> list[Span]:
    spans = []
    # A worker may have recorded nothing, or have been killed in the middle of a line.
    with contextlib.suppress(OSError, ValueError), path.open() as file:
        for line in file:
            spans.append(Span(*json.loads(line)))
    return spans


def _with_waits(recorded: Mapping[int, list[Span]]) -> dict[int, list[Span]]:
    """Adds the waits. The worker that comes last to an exchange spends the least time in it."""
    exchanges = [[s for s in spans if s.kind == EXCHANGING] for spans in recorded.values()]
    results = {worker: list(spans) for worker, spans in recorded.items()}
    for sides in zip(*exchanges, strict=False):
        least = min(side.end - side.start for side in sides)
        for worker, side in zip(recorded, sides, strict=True):
            results[worker].append(Span(WAITING, side.start, side.end - least, side.name))
    return results


def _flattened(spans: list[Span]) -> list[Span]:
    """Returns spans in order that do not overlap."""
    edges = sorted(
        (time, starts, position)
        for position, span in enumerate(spans)
        if span.end > span.start
        for time, starts in ((span.start, True), (span.end, False))
    )
    active: set[int] = set()
    track: list[Span] = []
    for (time, starts, position), (until, _, _) in itertools.pairwise(edges):
        (active.add if starts else active.remove)(position)
        if active and until > time:
            top = spans[min(active, key=lambda each: _PRECEDENCE.index(spans[each].kind))]
            if track and track[-1] == (top.kind, track[-1].start, time, top.name):
                time = track.pop().start
            track.append(top._replace(start=time, end=until))
    return track


def _window(spans: list[Span]) -> tuple[float, float]:
    """Leaves out start-up and the first step, which is traced and optimized."""
    steps = [span for span in spans if span.kind == COMPUTING] or spans
    # Spans are in the order of their ends, so a step comes just after the exchanges in it.
    with_exchanges = (
        span
        for before, span in itertools.pairwise(spans)
        if (before.kind, span.kind) == (EXCHANGING, COMPUTING) and span.start <= before.start
    )
    first, end = next(with_exchanges, steps[0]), max(step.end for step in steps)
    return first.end if first.end < end else first.start, end


def _totals(track: list[Span], start: float, end: float) -> dict[str, float]:
    totals: dict[str, float] = collections.defaultdict(float)
    for span in track:
        totals[span.kind] += max(min(span.end, end) - max(span.start, start), 0.0)
    totals[OTHER] = max(end - start - sum(totals.values()), 0.0)
    return totals


def _straggler(totals: Mapping[int, Mapping[str, float]]) -> str:
    worker = min(totals, key=lambda each: totals[each][WAITING])
    own, others = totals[worker], [row for each, row in totals.items() if each != worker]

    def excess(kind: str) -> float:
        return own[kind] - statistics.median(row[kind] for row in others)

    if not others or -excess(WAITING) <= _STRAGGLING * sum(own.values()):
        return "No worker holds up the others."
    kind = max(_EXCUSES, key=excess)
    return (
        f"The straggler is worker {worker}: the others wait {-excess(WAITING):.2f} s longer, and "
        f"it spends {excess(kind):.2f} s more than they do {_EXCUSES[kind]}."
    )


def _events(tracks: Mapping[int, list[Span]]) -> Iterator[dict[str, object]]:
    """Yields the tracks in Chrome's trace event format, with times in microseconds."""
    zero = min((track[0].start for track in tracks.values() if track), default=0.0)
    # Perfetto puts each id after its name, and takes 0 for the idle process.
    yield {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "job"}}
    for worker, track in tracks.items():
        place, name = {"pid": 1, "tid": worker + 1}, f"worker {worker}, track"
        yield {"ph": "M", "name": "thread_name", **place, "args": {"name": name}}
        for span in track[:_MOST_EVENTS]:
            start, end = (round((time - zero) * 1e6) for time in (span.start, span.end))
            details = {"args": {"exchange": span.name}} if span.name else {}
            yield {"ph": "X", "name": span.kind, **place, "ts": start, "dur": end - start} | details
