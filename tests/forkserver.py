"""Runs scripts in forks of one process that has imported TensorFlow, which takes five seconds.

`[sys.executable, *forked(SCRIPT, ARGS...)]` replaces `python SCRIPT ARGS...` under any launcher.
That small client hands the fork its environment, streams, namespaces and connection to MPI's
launcher, and each ends when the other does. Unlike a child of multiprocessing, the fork goes
through Python's whole shutdown, where some of the faults under test happen.

Forks share a hash seed. A test of whether workers trace the same graph needs fresh processes.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import json
import os
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_NAMESPACES = ("/proc/self/ns/net", "/proc/self/ns/mnt")  # The second has the network's /sys.


def forked(*command, record=False):
    """Returns the arguments that make Python run the command in a fork.

    With `record`, worker I leaves its output in log-I, its process id in pid-I, and its exit code
    and the time of its end in end-I, in the working folder.
    """
    return [__file__, "record" if record else "run", _server(), *map(str, command)]


@functools.cache
def _server():
    folder = tempfile.mkdtemp(prefix="tfdist-test-")
    server = subprocess.Popen(
        [sys.executable, __file__, "serve", f"{folder}/socket"],
        # TensorFlow reads this once. Its warnings and errors count as unclean output.
        env={**os.environ, "TF_CPP_MIN_LOG_LEVEL": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    atexit.register(shutil.rmtree, folder)
    atexit.register(server.communicate)
    assert server.stdout.readline() == b"ready\n"
    return f"{folder}/socket"


def _request(mode, address, *command):
    """The client: asks for a fork, and ends as it does."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    descriptors = [0, 1, 2, *(os.open(path, os.O_RDONLY) for path in _NAMESPACES)]
    descriptors += [int(os.environ["PMI_FD"])] if "PMI_FD" in os.environ else []
    socket.send_fds(connection, [b"!"], descriptors)
    request = [mode == "record", command, dict(os.environ), os.getcwd()]
    connection.sendall(json.dumps(request).encode() + b"\n")
    code = int(connection.recv(16) or 1)
    with contextlib.suppress(OSError):
        connection.sendall(b"!")
        connection.recv(1)  # Returns once the fork's end is on file.
    if code < 0:
        os.kill(os.getpid(), -code)
    sys.exit(code)


def _serve(address):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen(16)
    import strategies.multi_worker  # noqa: F401

    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print("ready", flush=True)
    # Standard input ends when the tests do.
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            return _start(connection)
        connection.close()
    os._exit(0)


def _start(connection):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()  # As under `tfdist run`. Linux shares the cores out by session.
    descriptors = socket.recv_fds(connection, 1, 6)[1]
    streams, namespaces, to_launcher = descriptors[:3], descriptors[3:5], descriptors[5:]
    with connection.makefile() as lines:
        record, sys.argv, environment, folder = json.loads(lines.readline())
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in zip(namespaces, _NAMESPACES, strict=True):
        if os.fstat(descriptor).st_ino != os.stat(path).st_ino:
            assert ctypes.CDLL(None).setns(descriptor, 0) == 0
    os.chdir(folder)
    index = sys.modules["strategies.cluster.discovery"].discover().index if record else None
    if pid := os.fork():
        for descriptor in descriptors:
            os.close(descriptor)
        _supervise(pid, index, connection, bool(to_launcher))
    connection.close()
    if record:
        streams[1:] = [os.open(f"log-{index}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)] * 2
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
    for descriptor in to_launcher:
        os.environ["PMI_FD"] = str(descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.modules["numpy"].random.seed()  # Each fork would draw the same numbers.
    sys.path[:1] = [os.path.dirname(sys.argv[0]), *environment["PYTHONPATH"].split(os.pathsep)]
    runpy.run_path(sys.argv[0], run_name="__main__")


def _supervise(pid, index, connection, has_launcher):
    if index is not None:
        Path(f"pid-{index}").write_text(str(pid))
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if select.select([connection], [], [], 0.02)[0]:
            os.kill(pid, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(ended[1])
    # The fork outlives mpiexec's kill for a moment, in which MPI may crash for want of mpiexec.
    if not _pass_on(code, connection) and code and has_launcher:
        code = -signal.SIGKILL
    try:
        if index is not None:
            Path(f"ending-{index}").write_text(json.dumps([code, time.time()]))
            os.replace(f"ending-{index}", f"end-{index}")
    finally:
        os._exit(0)


def _pass_on(code, connection):
    """Tells the client how to end, and returns whether it was still alive."""
    with contextlib.suppress(OSError):
        connection.sendall(str(code).encode())
        return bool(connection.recv(1))
    return False


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        _serve(sys.argv[2])
    else:
        _request(*sys.argv[1:])
