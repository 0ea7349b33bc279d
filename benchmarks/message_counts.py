"""Counts what a worker sends over MPI, at start-up and in a step, and estimates larger jobs.

As a program, this is one worker of such a count.
"""

import json
import sys
import types
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
import systems

BUCKETS = (8 << 20, 8 << 20)  # The gradients of the mlp.
LATENCY = 20e-6  # Seconds for each round: TCP within a data centre.


def tally(rounds: Sequence[Sequence[tuple[np.ndarray, int]]]) -> list[int]:
    """Returns the rounds, the messages and the bytes, given what each round has sent."""
    sizes = [array.nbytes for sends in rounds for array, _ in sends]
    return [len(rounds), len(sizes), sum(sizes)]


def measured() -> tuple[list[str], list[list[str]]]:
    """Returns a table of the worst worker's counts, on real workers."""
    rows = []
    for count in (2, 4, 8, 16):
        command = [systems.MPIEXEC, "-n", str(count), sys.executable, __file__]
        phases = systems.collect([(command, {})])
        cells = [
            f"{rounds} / {sent} / {size / 2**20:.1f}" for rounds, sent, size in phases.values()
        ]
        rows.append([str(count), *cells])
    return ["Workers", *(f"{name}: rounds / messages / MiB" for name in phases)], rows


def estimated() -> tuple[list[str], list[list[Any]]]:
    """Returns a table of the time that the mlp's exchanges would take, from the same code."""
    from strategies.transport.mpi import MpiTransport

    rows = []
    for count in (64, 512):
        transport, rounds = MpiTransport(types.SimpleNamespace(rank=0, size=count), print), []

        def transfer(sends: Any, receives: Any, _: float = 0, rounds: Any = rounds) -> None:
            rounds.append(sends)
            for array, _source in receives:
                array.fill(0)

        with mock.patch.object(transport, "_transfer", transfer):
            transport.begin(0, print)  # The workers agree on the batch.
            transport.gather(np.zeros(64, np.uint8))
            for size in BUCKETS:
                transport.begin(0, print)
                transport.sum(np.zeros(size // 4, "float32"))
        waits, _, size = tally(rounds)
        times = [1e3 * (waits * LATENCY + 8 * size / rate) for rate in (10e9, 100e9)]
        rows.append([str(count), str(waits), size / 2**20, *times])
    return ["Workers", "Rounds", "MiB sent", "ms at 10 Gbit/s", "ms at 100 Gbit/s"], rows


def main() -> None:
    import keras

    import strategies
    from strategies.transport.mpi import MpiTransport

    rounds: list[Any] = []
    transfer, marks = MpiTransport._transfer, []

    def counting(self: Any, sends: Any, *rest: Any) -> None:
        rounds.append(sends)
        transfer(self, sends, *rest)

    with mock.patch.object(MpiTransport, "_transfer", counting):
        strategy = strategies.MultiWorkerMirroredStrategy()
        with strategy.scope():
            layers = [keras.layers.Dense(1024, "tanh") for _ in range(4)]
            model = keras.Sequential([keras.Input((1024,)), *layers])
            model.compile("sgd", "mse")
        x = np.ones((3 * 32, 1024), "float32")
        mark = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs: marks.append(len(rounds))
        )
        model.fit(x, x, batch_size=32, verbose=0, callbacks=[mark])
    own = [tally(rounds[: marks[0]]), tally(rounds[marks[1] : marks[2]])]
    worst = np.max(strategy.all_gather_object(own), axis=0).tolist()
    if strategy.is_chief:
        print("RESULT", json.dumps(dict(zip(("Start-up", "A step"), worst, strict=True))))


if __name__ == "__main__":
    main()
