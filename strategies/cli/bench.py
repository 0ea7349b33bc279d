"""`tfdist bench`: all-reduce latency and bandwidth on the cluster that it is started in."""

import argparse
import json
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="tfdist bench",
        description="Times an all-reduce of float32 at each size. Start it on every worker, as "
        "you would a training script, or give -n to start local workers.",
    )
    parser.add_argument("-n", type=int, metavar="N", help="start N workers on this machine")
    parser.add_argument("--transport", choices=["mpi", "collective"])
    parser.add_argument(
        "--sizes",
        type=_sizes,
        default="4,1K,64K,1M,16M,64M",
        help="bytes, with K, M or G, separated by commas (default: %(default)s)",
    )
    parser.add_argument("--seconds", type=float, default=1.0, help="the time for each size")
    parser.add_argument("--json", action="store_true", help="print JSON, not a table")
    args = parser.parse_args(argv)
    if args.n is not None:
        return _launch(args)

    import strategies

    strategy = strategies.MultiWorkerMirroredStrategy(transport=args.transport)
    if strategy.num_replicas_in_sync == 1:
        parser.error("there is only one replica here. Give -n 2, or start it on every worker.")
    rows = []
    for position, size in enumerate(args.sizes, 1):
        if strategy.is_chief:
            print(f"[{position}/{len(args.sizes)}] {size} bytes", file=sys.stderr, flush=True)
        rows.append(_measure(strategy, size, args.seconds))
    if strategy.is_chief:
        print(_as_json(strategy, rows) if args.json else _as_table(strategy, rows))
    return 0


def _sizes(text: str) -> list[int]:
    sizes = []
    for word in text.split(","):
        match = re.fullmatch(r"(\d+)\s*([KMG]?)(?:I?B)?", word.strip().upper())
        if not match or (size := int(match[1]) * _UNITS[match[2]]) < 4:
            raise argparse.ArgumentTypeError(f"{word!r} is not 4 bytes or more, as in 64K or 16M")
        sizes.append(size - size % 4)
    return sizes


def _launch(args: argparse.Namespace) -> int:
    from strategies.cli.run import command

    transport = ["--transport", args.transport] if args.transport else []
    options = ["--sizes", ",".join(map(str, args.sizes)), "--seconds", str(args.seconds)]
    options += ["--json"] if args.json else []
    return command.main(["-n", str(args.n), *transport, "-m", __name__, *options])


def _measure(strategy: Any, size: int, seconds: float) -> dict[str, float]:
    import tensorflow as tf

    values = strategy.run(lambda: tf.ones(size // 4))

    @tf.function
    def all_reduce(values: Any) -> Any:
        return strategy.run(
            lambda x: tf.distribute.get_replica_context().all_reduce("SUM", x)[0], (values,)
        )

    def once() -> None:
        # Fetching the result also waits for a GPU.
        total = strategy.experimental_local_results(all_reduce(values))[0].numpy()
        if total != strategy.num_replicas_in_sync:
            raise RuntimeError(f"The sum of {strategy.num_replicas_in_sync} ones is {total}.")

    estimate = min(_times(once, 3))
    count = strategy.broadcast_object(max(3, min(1000, int(seconds / estimate))))
    latency = max(strategy.all_gather_object(statistics.median(_times(once, count))))
    replicas = strategy.num_replicas_in_sync
    return {
        "bytes": size,
        "latency_ms": latency * 1e3,
        # What each connection carries in a ring, so that clusters of any size compare.
        "bus_gb_per_s": size * 2 * (replicas - 1) / replicas / latency / 1e9,
    }


def _times(function: Callable[[], None], count: int) -> list[float]:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return times


def _as_json(strategy: Any, rows: list[dict[str, float]]) -> str:
    process_group = strategy._workers.process_group
    return json.dumps(
        {
            "workers": strategy.num_workers,
            "replicas": int(strategy.num_replicas_in_sync),
            "transport": process_group.transport.name if process_group else "local",
            "results": rows,
        }
    )


def _as_table(strategy: Any, rows: list[dict[str, float]]) -> str:
    lines = [repr(strategy), f"{'bytes':>12} {'latency ms':>12} {'bus GB/s':>10}"]
    lines += ["{bytes:>12} {latency_ms:>12.3f} {bus_gb_per_s:>10.3f}".format(**row) for row in rows]
    return "\n".join(lines)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
