"""Trains for long, and then through seeded faults, and prints what leaked, hung or was lost.

python benchmarks/soak.py --steps 20000 --faults 50 --seed 0
"""

import argparse
import contextlib
import dataclasses
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil

STEPS_PER_EPOCH, BATCH = 20, 12
EPOCHS_PER_FAULT = 3
HANG_SECONDS = 180
MAX_GROWTH_MIB, MAX_NEW_THREADS, MAX_GAP = 4, 2, 1e-4
TRANSPORTS = ("mpi", "collective")
KILL, TERM, TERM_LAUNCHER = "SIGKILL to a worker", "SIGTERM to a worker", "SIGTERM to the launcher"

Event = dict[str, Any]


@dataclasses.dataclass
class Attempt:
    """One start of the job.

    Attributes:
        after: How many steps this attempt makes before it starts the timer of its fault.
        at_save: Whether it then waits for the end of the epoch, where a backup is written.
        delay: The timer's length, as a fraction of the time of a step or of a backup.
    """

    workers: int
    transport: str
    epochs: int
    seed: int
    backs_up: bool = True
    fault: str = ""
    victim: int = 0
    after: int = 0
    at_save: bool = False
    delay: float = 0.0


def record(kind: str, **fields: Any) -> None:
    with open("events", "a") as file:
        file.write(json.dumps({"kind": kind, "time": time.time(), **fields}) + "\n")


def train(attempt: Attempt) -> None:
    """A worker."""
    import keras
    import numpy as np

    import strategies

    strategy = strategies.MultiWorkerMirroredStrategy()
    me = strategy.worker_index
    keras.utils.set_random_seed(attempt.seed)
    with strategy.scope():
        layers = [keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile("adam", "mse")

    def strike() -> None:
        record("fault")
        is_launcher = attempt.fault == TERM_LAUNCHER
        pid = int(Path("launcher").read_text()) if is_launcher else os.getpid()
        os.kill(pid, signal.SIGKILL if attempt.fault == KILL else signal.SIGTERM)

    class Watch(keras.callbacks.Callback):
        steps, is_armed = 0, not attempt.fault or me != attempt.victim

        def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
            self.epoch, process = epoch, psutil.Process()
            mib, threads = process.memory_info().rss / 2**20, process.num_threads()
            record("epoch", worker=me, epoch=epoch, mib=mib, threads=threads)

        def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
            self.began = time.monotonic()

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            self.steps += 1
            if attempt.backs_up:
                record("step", step=self.epoch * STEPS_PER_EPOCH + batch, loss=logs["loss"])
            if not attempt.at_save:
                self.arm(time.monotonic() - self.began)
            if attempt.fault and self.steps > (EPOCHS_PER_FAULT - 1) * STEPS_PER_EPOCH:
                time.sleep(0.1)  # The fault is late: do not run past the last epoch.

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            self.arm(0.05)

        def arm(self, seconds: float) -> None:
            if not self.is_armed and self.steps >= attempt.after:
                self.is_armed = True
                threading.Timer(attempt.delay * seconds, strike).start()

    rows = np.random.default_rng(attempt.seed).normal(size=(BATCH * STEPS_PER_EPOCH, 5))
    x, y = rows[:, :4], np.sin(rows[:, :1]) + rows[:, 4:] / 4
    callbacks = [Watch(), *[keras.callbacks.BackupAndRestore("backup")] * attempt.backs_up]
    model.fit(x, y, BATCH, attempt.epochs, verbose=0, callbacks=callbacks)
    record("end", weights=np.concatenate([w.ravel() for w in model.get_weights()]).tolist())


def run(attempt: Attempt, folder: str) -> list[Event]:
    """Returns the attempt's events. Exits if it hangs, or ends in another way than it should."""
    events, log = Path(folder, "events"), Path(folder, "log")
    events.write_text("")
    command = [sys.executable, "-m", "strategies.cli", "run", "-n", str(attempt.workers)]
    command += ["--transport", attempt.transport, os.path.abspath(__file__)]
    command += ["--worker", json.dumps(dataclasses.asdict(attempt))]
    with log.open("w") as output:
        job = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
    try:
        Path(folder, "launcher").write_text(str(job.pid))
        while job.poll() is None and time.time() - events.stat().st_mtime < HANG_SECONDS:
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(1)
        code = job.returncode
    finally:
        job.terminate()
        job.wait()
    if code != {"": 0, KILL: 137}.get(attempt.fault, 143):
        end = "hung" if code is None else f"ended with {code}"
        sys.exit(f"{log.read_text()[-4000:]}\n{attempt} {end}.")
    seen = [json.loads(line) for line in events.read_text().splitlines()]
    return [*seen, {"kind": "exit", "time": time.time()}]


def run_all(attempts: list[Attempt]) -> list[list[Event]]:
    with tempfile.TemporaryDirectory(prefix="tfdist-soak-") as folder:
        results = []
        for number, attempt in enumerate(attempts):
            if len(attempts) > 1:
                print(f"{number + 1} of {len(attempts)}: {attempt}", file=sys.stderr, flush=True)
            results.append(run(attempt, folder))
        return results


def select(events: list[Event], kind: str, **fields: Any) -> list[Event]:
    return [e for e in events if e["kind"] == kind and fields.items() <= e.items()]


def stays_flat(transport: str, steps: int, seed: int) -> bool:
    epochs, flat = -(-steps // STEPS_PER_EPOCH), True
    # Keras's own save_weights keeps some memory at each call, which would hide a leak of ours.
    (events,) = run_all([Attempt(2, transport, epochs + 1, seed, backs_up=False)])
    for worker in range(2):
        samples = select(events, "epoch", worker=worker)
        warm, last = samples[max(1, epochs // 10)], samples[-1]
        print(
            f"{transport}, worker {worker}, step {warm['epoch'] * STEPS_PER_EPOCH} to "
            f"{last['epoch'] * STEPS_PER_EPOCH}: {warm['mib']:.1f} to {last['mib']:.1f} MiB, "
            f"{warm['threads']} to {last['threads']} threads, {last['time'] - warm['time']:.0f} s"
        )
        flat &= last["mib"] - warm["mib"] <= MAX_GROWTH_MIB
        flat &= last["threads"] - warm["threads"] <= MAX_NEW_THREADS
    return flat


def draw_fault(dice: random.Random, uninterrupted: Attempt, transport: str) -> Attempt:
    workers = dice.randint(1, 4)
    return dataclasses.replace(
        uninterrupted,
        workers=workers,
        transport=transport,
        fault=dice.choice([KILL, KILL, TERM, TERM_LAUNCHER]),
        victim=dice.randrange(workers),
        after=dice.randint(2, STEPS_PER_EPOCH),
        at_save=dice.random() < 0.3,
        delay=dice.random(),
    )


def report_losses(attempts: list[Attempt], results: list[list[Event]]) -> bool:
    """Prints what each kind of fault cost, and returns whether that is within the promise."""
    costs: dict[tuple[str, int], list[tuple[int, float, float]]] = {}
    for attempt, before, after in zip(attempts, results, results[1:], strict=False):
        fault, first = select(before, "fault")[0]["time"], select(after, "step")[0]
        redone = max(e["step"] for e in select(before, "step")) + 1 - first["step"]
        key = attempt.fault, int(attempt.fault == KILL)
        if attempt.fault == KILL and attempt.workers == 1:
            key = "SIGKILL to the only worker", STEPS_PER_EPOCH
        costs.setdefault(key, []).append(
            (redone, before[-1]["time"] - fault, first["time"] - fault)
        )
    kept = True
    for (name, allowed), rows in sorted(costs.items()):
        steps, exits, recoveries = zip(*rows, strict=True)
        print(
            f"{len(rows)} times {name}: {sum(steps)} finished steps redone (at most {max(steps)}), "
            f"{statistics.median(exits):.1f} s to exit (at most {max(exits):.1f}), "
            f"{statistics.median(recoveries):.1f} s to train again (at most {max(recoveries):.1f})"
        )
        kept &= all(0 <= count <= allowed for count in steps)
    return kept


def survives_faults(transports: list[str], faults: int, seed: int) -> bool:
    dice = random.Random(seed)
    uninterrupted = Attempt(1, transports[0], EPOCHS_PER_FAULT * faults + 1, seed)
    attempts = [
        draw_fault(dice, uninterrupted, transports[i % len(transports)]) for i in range(faults)
    ]
    results = run_all([*attempts, dataclasses.replace(uninterrupted, workers=2)])
    (expected,) = run_all([uninterrupted])
    kept = report_losses(attempts, results)
    # Training forgets an early mistake, so each step's loss is compared too.
    losses = {e["step"]: e["loss"] for e in select(expected, "step")}
    steps = [e for events in results for e in select(events, "step")]
    loss_gap = max(abs(e["loss"] - losses[e["step"]]) for e in steps)
    weights = [select(events, "end")[0]["weights"] for events in (results[-1], expected)]
    gap = max(abs(ours - theirs) for ours, theirs in zip(*weights, strict=True))
    print(
        f"No hang. Over {len(losses)} steps, the gap to one uninterrupted worker is at most "
        f"{loss_gap:.1e} in any step's loss, and {gap:.1e} in the last weights."
    )
    return kept and max(gap, loss_gap) <= MAX_GAP


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000, help="0 skips the long run")
    parser.add_argument("--faults", "--kills", type=int, default=50, help="0 skips the faults")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--transport", choices=TRANSPORTS, help="by default both, in turn")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        train(Attempt(**json.loads(options.worker)))
        return 0
    transports = [options.transport] if options.transport else list(TRANSPORTS)
    checks = [stays_flat(t, options.steps, options.seed) for t in transports if options.steps]
    if options.faults:
        checks.append(survives_faults(transports, options.faults, options.seed))
    print("passed" if all(checks) else "FAILED")
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
