"""Runs a script as `python SCRIPT ARGS...` would, and notes the moment that it fails.

A failed process may never exit: MPI_Finalize waits for peers that are waiting for it. The note
tells the launcher which worker failed first, and with what code.

Usage: python script_runner.py NOTE SCRIPT ARGS...
"""

import builtins
import contextlib
import os
import sys
import time
import types


def _run_as_main(script: str) -> None:
    path = os.path.abspath(script)
    module = types.ModuleType("__main__")
    vars(module).update(__file__=path, __cached__=None, __builtins__=builtins)
    sys.modules["__main__"] = module
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    with open(path, "rb") as file:
        source = file.read()
    exec(compile(source, path, "exec"), vars(module))


def _exit_code(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return (error.code or 0) % 256
    return 130 if isinstance(error, KeyboardInterrupt) else 1


def _write_note(path: str, code: int) -> None:
    with contextlib.suppress(OSError), open(path, "w") as file:
        file.write(f'{{"time": {time.time()}, "code": {code}}}')


if __name__ == "__main__":
    note, worker_pid = sys.argv[1], os.getpid()
    del sys.argv[:2]
    try:
        _run_as_main(sys.argv[0])
    except BaseException as error:
        if _exit_code(error) and os.getpid() == worker_pid:  # Not in a child that it forked.
            _write_note(note, _exit_code(error))
        # Start the traceback in the user's script.
        while error.__traceback__ and error.__traceback__.tb_frame.f_globals is globals():
            error.__traceback__ = error.__traceback__.tb_next
        raise
