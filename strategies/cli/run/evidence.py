"""Reads what the workers and their supervisors leave in an attempt's folder.

joined-<index>         the library, when the worker starts to join the group
backs-up-<index>       the library, while the worker would write a backup after a failure
died-<index>           its supervisor, for the other workers, if it has ended with a failure
failure-<index>.json   the library: {"time", "worker" at fault or null, "cause"}
leaving-<index>.json   the script runner, when the script fails: {"time", "code"}
stack-<index>          the script runner, when it is asked: where its threads are
exits                  a FIFO, with a line from each supervisor: [index, time, code]

The files only explain a failure. The FIFO, which decides whether there was one, is open from the
start, and so works in a folder that has filled up or been removed.
"""

import contextlib
import dataclasses
import json
import os
import re
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Exit:
    """A worker's end. The code is negative for a signal."""

    time: float
    code: int


@dataclasses.dataclass(frozen=True)
class Report:
    """The library's account of a failure."""

    time: float
    worker: int | None
    cause: str


@dataclasses.dataclass
class Evidence:
    """Everything read so far, by the index of the worker that it came from."""

    joined: set[int] = dataclasses.field(default_factory=set)
    in_mpi: set[int] = dataclasses.field(default_factory=set)  # Started it, and did not finalize.
    reports: dict[int, Report] = dataclasses.field(default_factory=dict)
    leaving: dict[int, Exit] = dataclasses.field(default_factory=dict)
    exits: dict[int, Exit] = dataclasses.field(default_factory=dict)
    is_complete: bool = True  # Whether a worker that left no file can be taken to have tried none.

    def update(self, folder: Path, exits: int) -> None:
        """Reads what is new in the folder and the FIFO. A half-written file is read next time."""
        with contextlib.suppress(BlockingIOError):
            for index, *fields in map(json.loads, os.read(exits, 1 << 20).splitlines()):
                self.exits[index] = Exit(*fields)
                self.is_complete &= _is_intact(folder)
        with contextlib.suppress(OSError):
            for name in os.listdir(folder):
                if joined := re.fullmatch(r"joined-(\d+)", name):
                    self.joined.add(int(joined[1]))
                elif record := re.fullmatch(r"(failure|leaving)-(\d+)\.json", name):
                    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                        self._read(folder / name, record[1], int(record[2]))

    def early_exits(self) -> list[int]:
        """Returns the workers that ended well, but that the others wait for to join or finalize."""
        ended = [index for index, end in self.exits.items() if end.code == 0]
        absent = [i for i in ended if self.joined and self.is_complete and i not in self.joined]
        return absent + [index for index in ended if index in self.in_mpi]

    def shows_failure(self) -> bool:
        """Whether the job can no longer be expected to finish."""
        has_bad_exit = any(end.code for end in self.exits.values())
        return bool(self.reports or self.leaving or has_bad_exit or self.early_exits())

    def _read(self, path: Path, kind: str, index: int) -> None:
        if index in (self.reports if kind == "failure" else self.leaving):
            return
        fields = json.loads(path.read_bytes())
        if kind == "failure":
            self.reports[index] = Report(float(fields["time"]), fields["worker"], fields["cause"])
        else:
            self.leaving[index] = Exit(fields["time"], fields["code"])


def _is_intact(folder: Path) -> bool:
    """Whether the folder has not been emptied, and still takes a new file."""
    try:
        (folder / "trial").touch()
        (folder / "trial").unlink()
    except OSError:
        return False
    return (folder / "exits").exists()
