"""Starts `worker.py` under each of the systems that are compared."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from strategies.cluster.ports import free_loopback_addresses
from strategies.runtime import allocator

WORKER = str(Path(__file__).with_name("worker.py"))
MPIEXEC = str(Path(sys.executable).with_name("mpiexec"))
DEADLINE = 1800
ENVIRONMENT = {
    **os.environ,
    **{variable: str(value) for variable, (_, value) in allocator.SETTINGS.items()},
    "BENCHMARK_CORES": json.dumps(sorted(os.sched_getaffinity(0))),
    "CUDA_VISIBLE_DEVICES": "",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "1",  # As `tfdist run` sets it, for every system alike.
}


def run(system: str, jobs: Sequence[str], *options: str, workers: int = 2) -> dict:
    """Returns each job's result.

    `system` is alone or xla; ours, sharded, weights or stock followed by /mpi, /tf_config,
    /collective or /devices=N; or horovod or torch followed by a slash and the prefix of an
    environment with it.
    """
    name, _, how = system.partition("/")
    command = [sys.executable, WORKER, name, *jobs, *options]
    if name == "torch":
        script = str(Path(WORKER).with_name("torch_worker.py"))
        command = [f"{how}/bin/python", script, *free_loopback_addresses(1), *jobs]
        settings = {"GLOO_SOCKET_IFNAME": "lo"}
        return collect([(command, {**settings, "BENCHMARK_RANK": str(i)}) for i in range(2)])
    if name == "horovod":
        settings = {
            "HOROVOD_CYCLE_TIME": "0.5",
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "OMPI_MCA_rmaps_base_oversubscribe": "1",
            "PATH": f"{how}/bin{os.pathsep}{os.environ['PATH']}",
        }
        launch = [f"{how}/bin/mpiexec", "-n", "2", f"{how}/bin/python"]
        return collect([([*launch, *command[1:]], settings)])
    if how.startswith("devices="):
        return collect([([*command, f"--{how}"], {})])
    if name == "weights":  # That strategy's own settings of the allocator are part of its cost.
        unset = [word for variable in allocator.SETTINGS for word in ("-u", variable)]
        command = ["env", *unset, *command]
    if how not in ("tf_config", "collective"):
        return collect([([MPIEXEC, "-n", str(workers), *command], {})])
    transport = {"TFDIST_TRANSPORT": "collective" if how == "collective" else "mpi"}
    return collect([(command, own | transport) for own in cluster(free_loopback_addresses(2))])


def cluster(addresses: Sequence[str]) -> list[dict[str, str]]:
    """Returns each worker's variables."""
    configs = [
        {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
        for index in range(len(addresses))
    ]
    return [{"TF_CONFIG": json.dumps(c), "BENCHMARK_RANK": str(i)} for i, c in enumerate(configs)]


def collect(commands: Sequence[tuple[list[str], dict[str, str]]]) -> dict:
    """Runs the processes together, and returns what the first reports."""
    processes = [
        subprocess.Popen(
            command,
            env={**ENVIRONMENT, **settings},
            text=True,
            stdout=subprocess.DEVNULL if position else subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        for position, (command, settings) in enumerate(commands)
    ]
    try:
        output = processes[0].communicate(timeout=DEADLINE)[0]
    finally:
        for process in processes:
            process.terminate()
            process.wait()
    if "RESULT " not in output:
        raise RuntimeError(f"{commands[0][0]} failed:\n{output[-3000:]}")
    return json.loads(output.partition("RESULT ")[2].splitlines()[0])
