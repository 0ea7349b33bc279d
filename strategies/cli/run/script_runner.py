"""Runs a script as `python SCRIPT ARGS...` would, and notes the moment that it fails.

A failed process may never exit: MPI_Finalize waits for peers that are waiting for it. The note
tells the launcher which worker failed first, and with what code.

Usage: python script_runner.py NOTE STACK_FILE (SCRIPT | -m MODULE) ARGS...
"""

import builtins
import contextlib
import faulthandler
import os
import runpy
import signal
import sys
import time
import types

# Ignored by default, so it does no harm to a worker's children, which get it too.
STACK_SIGNAL = signal.SIGURG


def run_as_main(command: list[str]) -> None:
    """Runs `SCRIPT ARGS...` or `-m MODULE ARGS...` in this process, as Python itself would."""
    module = types.ModuleType("__main__")
    vars(module).update(__builtins__=builtins)
    sys.modules["__main__"] = module
    is_module, path = command[0] == "-m", os.path.abspath(command[0])
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(path))
    if is_module:
        sys.argv[:] = ["-m", *command[2:]]
        # Unlike `run_module`, this leaves the module in place for threads and exit handlers.
        vars(runpy)["_run_module_as_main"](command[1])
        return
    sys.argv[:] = command
    vars(module).update(__file__=path, __cached__=None)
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
    with contextlib.suppress(OSError):  # This handler works even while C code holds the GIL.
        faulthandler.register(STACK_SIGNAL, os.open(sys.argv[2], os.O_WRONLY | os.O_CREAT, 0o600))
    try:
        run_as_main(sys.argv[3:])
    except BaseException as error:
        if _exit_code(error) and os.getpid() == worker_pid:  # Not in a child that it forked.
            _write_note(note, _exit_code(error))
        # Start the traceback in the user's script.
        while error.__traceback__ and error.__traceback__.tb_frame.f_globals is globals():
            error.__traceback__ = error.__traceback__.tb_next
        raise
