"""Says where in the user's program a process is, for a peer that has timed out waiting for it."""

import os
import sysconfig
import threading
import traceback

from strategies.runtime.frames import read

HEADING = "The stack of worker"
_MOST_FRAMES = 12
_MOST_THREADS = 3
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_LAUNCHER = os.path.join(_PACKAGE, "cli", "")
_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    *(_PACKAGE + os.sep, os.path.join(os.path.dirname(_PACKAGE), "tfdist_values", "")),
    "<frozen ",
)


def _is_users(frame: traceback.FrameSummary) -> bool:
    return not frame.filename.startswith(_LIBRARIES)


def format_stack(frames: list[traceback.FrameSummary]) -> str:
    """Returns the user's own frames and the innermost few, which are last."""
    frames = [frame for frame in frames if not frame.filename.startswith(_LAUNCHER)]
    kept = [f for i, f in enumerate(frames, -len(frames)) if _is_users(f) or i >= -3]
    return "".join(traceback.format_list(kept[-_MOST_FRAMES:])).rstrip()


def of_this_process() -> str:
    """Returns the main thread's stack, and those of other threads that run the user's code."""
    parts: list[str] = []
    for thread in threading.enumerate():
        frames = list(read(thread, traceback.extract_stack) or [])
        if thread is threading.main_thread():
            parts.insert(0, format_stack(frames))
        elif any(map(_is_users, frames)):
            parts.append(f"and in its thread {thread.name!r}:\n{format_stack(frames)}")
    return "\n".join(parts[:_MOST_THREADS])


def describe(stacks: dict[int, str]) -> str:
    """Returns lines to follow a message. Workers that are in one place are named together."""
    places: dict[str, list[str]] = {}
    for worker, stack in sorted(stacks.items()):
        if stack:
            places.setdefault(stack, []).append(str(worker))
    return "".join(
        f"\n{HEADING} {', '.join(workers)} (most recent call last):\n{stack}"
        for stack, workers in list(places.items())[:_MOST_THREADS]
    )
