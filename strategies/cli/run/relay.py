"""Carries one of a worker's output streams to the launcher's console."""

import collections
import fcntl
import os
import termios
import time
import tty
from pathlib import Path

from strategies.cli.run.output import Console, LineSplitter

_TAIL_LINES = 12
_CHUNK_BYTES = 1 << 16
_MAX_CHUNKS_LEFT = 64


class Relay:
    """A FIFO that the worker writes to, or a pseudo-terminal where it would have a real one.

    The worker `in_front`, as a rule the chief, has its output passed on untouched.

    Attributes:
        path: What the worker's supervisor opens.
        tail: The last lines that were not blank.
        last_heard: When the stream last carried anything.
    """

    def __init__(self, folder: Path, index: int, fd: int, console: Console, in_front: bool) -> None:
        self._fd = fd
        self._screen = console.screens[fd]
        self._prefix = None if in_front else f"[worker {index}] ".encode()
        self._splitter = LineSplitter()
        self._terminal: int | None = None
        self.tail: collections.deque[str] = collections.deque(maxlen=_TAIL_LINES)
        self.last_heard = 0.0
        # The writing end is held open here too, so that reading never reaches an end of file.
        if in_front and os.isatty(fd):
            self._reader, self._terminal = os.openpty()
            tty.setraw(self._terminal)  # The real terminal translates the newlines.
            self.path = os.ttyname(self._terminal)
            self.match_window_size()
        else:
            self.path = str(folder / f"output-{index}-{fd}")
            os.mkfifo(self.path)
            self._reader = os.open(self.path, os.O_RDWR)
        os.set_blocking(self._reader, False)

    def fileno(self) -> int:
        """Returns the descriptor that is readable when there is output."""
        return self._reader

    def match_window_size(self) -> None:
        """Gives the pseudo-terminal the real one's size."""
        if self._terminal is not None and os.isatty(self._fd):
            size = fcntl.ioctl(self._fd, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, size)

    def pump(self) -> bool:
        """Passes on some output, and returns whether there was any."""
        try:
            data = os.read(self._reader, _CHUNK_BYTES)
        except BlockingIOError:
            return False
        self.last_heard = time.monotonic()
        if self._prefix is None:
            self._screen.show_chief(self._fd, data)
        self._take(self._splitter.feed(data))
        return bool(data)

    def drain(self) -> None:
        """Passes on all that an ended worker left."""
        for _ in range(_MAX_CHUNKS_LEFT):
            if not self.pump():
                break
        self._take(self._splitter.flush())

    def close(self) -> None:
        """Closes both ends."""
        os.close(self._reader)
        if self._terminal is not None:
            os.close(self._terminal)

    def _take(self, lines: list[bytes]) -> None:
        worded = [line for line in lines if line.strip()][-_TAIL_LINES:]
        self.tail.extend(line.decode(errors="replace") for line in worded)
        if self._prefix and lines:
            self._screen.show_lines(self._fd, b"".join(self._prefix + x + b"\n" for x in lines))
