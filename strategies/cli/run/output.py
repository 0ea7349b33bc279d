"""Merges the workers' output: the chief's untouched, the others' as whole lines with a prefix."""

import os
import select
import time

_ERASE_LINE = b"\r\x1b[K"
_HOLD_SECONDS = 10.0
_MAX_BYTES = 1 << 20  # The most that is kept back, in any one buffer.


class Screen:
    """One destination, where the chief may be in the middle of a line such as a progress bar.

    On a terminal, other lines go above that line, which is then drawn again. Elsewhere nothing can
    be erased, so they wait for its end, but not so long that a warning would be missed.
    """

    def __init__(self, is_terminal: bool) -> None:
        self._is_terminal = is_terminal
        self._open_line = b""
        self._open_line_fd = 1
        self._held: list[tuple[int, bytes]] = []
        self._held_bytes = 0
        self._held_since = 0.0

    def show_chief(self, fd: int, data: bytes) -> None:
        """Writes the chief's bytes at once."""
        finished, newline, rest = data.rpartition(b"\n")
        if newline:
            _write(fd, finished + newline)
            self._open_line = b""
            self._write_held()
        if rest:
            _write(fd, rest)
            line = self._open_line + rest
            self._open_line = line[max(line.rfind(b"\r", 0, -1), 0) :][-_MAX_BYTES:]
            self._open_line_fd = fd

    def show_lines(self, fd: int, lines: bytes) -> None:
        """Writes whole lines as soon as that leaves the chief's line intact."""
        if not self._held:
            self._held_since = time.monotonic()
        self._held.append((fd, lines))
        self._held_bytes += len(lines)
        self.show_due_lines()

    def show_due_lines(self) -> None:
        """Writes the lines that need not, or can no longer, wait."""
        overdue = time.monotonic() > self._held_since + _HOLD_SECONDS
        can_wait = not (self._is_terminal or overdue or self._held_bytes > _MAX_BYTES)
        if not self._held or (self._open_line and can_wait):
            return
        if self._open_line:
            _write(self._open_line_fd, _ERASE_LINE if self._is_terminal else b"\n")
        self._write_held()
        _write(self._open_line_fd, self._open_line)

    def finish(self, *, end_line: bool = False) -> None:
        """Writes what is held. Adds a newline to the chief's output only if more must follow."""
        if self._open_line and (self._held or end_line):
            self.show_chief(self._open_line_fd, b"\n")

    def _write_held(self) -> None:
        held, self._held, self._held_bytes = self._held, [], 0
        for fd, lines in held:
            _write(fd, lines)


class Console:
    """The launcher's standard output and error, which often lead to one place."""

    def __init__(self) -> None:
        out = Screen(os.isatty(1))
        self.screens = {1: out, 2: out if os.path.sameopenfile(1, 2) else Screen(os.isatty(2))}

    def say(self, message: str) -> None:
        """Writes one of the launcher's own messages."""
        self.screens[2].finish(end_line=True)
        _write(2, f"tfdist: {message}\n".encode(errors="replace"))


class LineSplitter:
    """Cuts a stream into lines, and keeps only the last state of a line that is drawn again."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, data: bytes) -> list[bytes]:
        """Returns the lines that `data` completes."""
        *lines, rest = (self._unfinished + data).split(b"\n")
        self._unfinished = rest[rest.rstrip(b"\r").rfind(b"\r") + 1 :]
        lines = [_last_state(line) for line in lines]
        return lines + self.flush() if len(self._unfinished) > _MAX_BYTES else lines

    def flush(self) -> list[bytes]:
        """Returns the unfinished line, if there is one."""
        line, self._unfinished = _last_state(self._unfinished), b""
        return [line] if line else []


def _last_state(line: bytes) -> bytes:
    return line.rstrip(b"\r").rpartition(b"\r")[2].replace(b"\b", b"")


def _write(fd: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:  # Another program made the shared descriptor non-blocking.
            select.select([], [fd], [])
