"""Trains for long, and then through seeded kills, and prints what leaked, hung or was lost.

python benchmarks/soak.py --steps 20000 --kills 50 --seed 0 --transport mpi
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil

STEPS_PER_EPOCH = 50
EPOCHS_PER_KILL = 3
HANG_SECONDS = 180
MAX_GROWTH_MIB, MAX_NEW_THREADS = 4, 2

Event = dict[str, Any]


def record(kind: str, **fields: Any) -> None:
    event = {"kind": kind, "time": time.time(), "restart": int(os.environ["TFDIST_RESTART"])}
    with open("events", "a") as file:
        file.write(json.dumps({**event, **fields}) + "\n")


def train(epochs: int, kills: int, seed: int, backs_up: int) -> None:
    """A worker. In each of the first `kills` attempts, a timer kills one."""
    import keras
    import numpy as np

    import strategies

    strategy = strategies.MultiWorkerMirroredStrategy()
    me, restart = strategy.worker_index, int(os.environ["TFDIST_RESTART"])
    dice = random.Random(f"{seed} {restart}")
    victim, fraction, at_save = dice.randrange(2), dice.random(), dice.random() < 0.4
    keras.utils.set_random_seed(seed)
    with strategy.scope():
        layers = [keras.layers.Dense(8), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile("adam", "mse")
    moments: list[float] = []

    def die() -> None:
        record("kill", at_save=at_save)
        os.kill(os.getpid(), signal.SIGKILL)

    def mark() -> None:
        """Marks 0 to 3 are the starts of an epoch, its save, the next epoch and its save."""
        moments.append(time.monotonic())
        if restart >= kills or me != victim:
            return
        if len(moments) == (4 if at_save else 3):
            span = moments[2] - moments[1] if at_save else (moments[1] - moments[0]) / 4
            threading.Timer(fraction * span, die).start()
        if len(moments) == 2 * EPOCHS_PER_KILL - 1:
            time.sleep(HANG_SECONDS)  # The timer is late: do not run past the last epoch.

    def begin(epoch: int, logs: Any) -> None:
        process = psutil.Process()
        mib, threads = process.memory_info().rss / 2**20, process.num_threads()
        record("epoch", worker=me, epoch=epoch, mib=mib, threads=threads)
        mark()

    x = np.random.default_rng(seed).normal(size=(8 * STEPS_PER_EPOCH, 4)).astype("float32")
    clock = keras.callbacks.LambdaCallback(on_epoch_begin=begin, on_epoch_end=lambda *_: mark())
    callbacks = [clock, keras.callbacks.BackupAndRestore("backup")] if backs_up else [clock]
    model.fit(x, x[:, :1], 8, epochs, verbose=0, shuffle=False, callbacks=callbacks)
    record("end", weights=[weight.tolist() for weight in model.get_weights()])


def run_job(
    transport: str, epochs: int, kills: int, seed: int, backs_up: bool = True
) -> list[Event]:
    with tempfile.TemporaryDirectory(prefix="tfdist-soak-") as folder:
        events, log = Path(folder, "events"), Path(folder, "log")
        events.touch()
        command = [sys.executable, "-m", "strategies.launcher", "run", "-n", "2"]
        command += ["--transport", transport, "--max-restarts", str(kills)]
        command += [os.path.abspath(__file__), "--worker"]
        command += map(str, (epochs, kills, seed, int(backs_up)))
        with log.open("w") as output:
            job = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
        try:
            while job.poll() is None and time.time() - events.stat().st_mtime < HANG_SECONDS:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    job.wait(1)
            code = job.returncode
        finally:
            job.terminate()
            job.wait()
            seen = [json.loads(line) for line in events.read_text().splitlines()]
        if code != 0:
            sys.exit(f"{log.read_text()[-4000:]}\nThe job {'hung' if code is None else 'failed'}.")
        return seen


def select(events: list[Event], kind: str, **fields: Any) -> list[Event]:
    return [e for e in events if e["kind"] == kind and fields.items() <= e.items()]


def stays_flat(transport: str, steps: int, seed: int) -> bool:
    epochs = -(-steps // STEPS_PER_EPOCH)
    # Keras's own save_weights keeps some memory at each call, which would hide a leak of ours.
    events, flat = run_job(transport, epochs + 1, 0, seed, backs_up=False), True
    for worker in range(2):
        samples = select(events, "epoch", worker=worker)
        warm, last = samples[max(1, epochs // 10)], samples[-1]
        print(
            f"worker {worker}, step {warm['epoch'] * STEPS_PER_EPOCH} to "
            f"{last['epoch'] * STEPS_PER_EPOCH}: {warm['mib']:.1f} to {last['mib']:.1f} MiB, "
            f"{warm['threads']} to {last['threads']} threads, {last['time'] - warm['time']:.0f} s"
        )
        flat &= last["mib"] - warm["mib"] <= MAX_GROWTH_MIB
        flat &= last["threads"] - warm["threads"] <= MAX_NEW_THREADS
    return flat


def survives_kills(transport: str, kills: int, seed: int) -> bool:
    epochs = EPOCHS_PER_KILL * kills + 1
    events, calm = run_job(transport, epochs, kills, seed), run_job(transport, epochs, 0, seed)
    deaths, lost, recoveries = select(events, "kill"), 0, []
    for death in deaths:
        reached = max(e["epoch"] for e in select(events, "epoch", restart=death["restart"]))
        resumed = select(events, "epoch", restart=death["restart"] + 1)[0]
        lost += resumed["epoch"] < reached
        recoveries.append(resumed["time"] - death["time"])
    same = all(e["weights"] == select(calm, "end")[0]["weights"] for e in select(events, "end"))
    print(
        f"{len(deaths)} kills ({sum(d['at_save'] for d in deaths)} aimed at a save), no hang, "
        f"{lost} lost backups, at most {max(recoveries):.1f} s from a kill to training again, "
        f"weights {'equal' if same else 'UNLIKE'} those of a calm run"
    )
    return same and not lost and len(deaths) == kills


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000, help="0 skips the long run")
    parser.add_argument("--kills", type=int, default=50, help="0 skips the kills")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--transport", choices=("mpi", "collective"), default="mpi")
    parser.add_argument("--worker", type=int, nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        train(*options.worker)
        return 0
    flat = not options.steps or stays_flat(options.transport, options.steps, options.seed)
    safe = not options.kills or survives_kills(options.transport, options.kills, options.seed)
    print("passed" if flat and safe else "FAILED")
    return 0 if flat and safe else 1


if __name__ == "__main__":
    sys.exit(main())
