"""Makes the tables and the plots of docs/performance.md.

python benchmarks/compare.py [--horovod PREFIX] [--torch PREFIX] [--rounds 3] [SECTION...]
"""

import argparse
import collections
import functools
import os
import platform
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import message_counts
import network
import numpy as np
import systems
import whole_jobs

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"
LABELS = {"16": "all-reduce, 16 MiB", "64": "all-reduce, 64 MiB"}
STEPS = ("traced:16:12", "traced:64:3", "traced:mlp:60", "traced:deep:200", "traced:embed:60")
EAGER = ("eager:16:5", "eager:64:3", "eager:mlp:3", "eager:deep:3", "eager:embed:5")


def in_turn(rounds: int, runs: dict[str, Callable[[], dict]]) -> dict[str, dict[str, Any]]:
    """Returns each job's median over the rounds, by the name of the run."""
    samples: dict[str, dict[str, list]] = {name: collections.defaultdict(list) for name in runs}
    for position in range(rounds):
        for name, run in runs.items():
            results = run()
            print(f"round {position + 1}, {name}: {results}", flush=True)
            for job, value in results.items():
                samples[name][job].append(value)
    return {
        name: {job: np.median(values, axis=0) for job, values in jobs.items()}
        for name, jobs in samples.items()
    }


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def cell(value: Any) -> str:
        return value if isinstance(value, str) else f"{value:.{1 if value < 100 else 0}f}"

    lines = [header, ["---"] * len(header), *([*map(cell, row)] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def by_job(results: dict[str, dict[str, Any]]) -> str:
    def label(job: str) -> str:
        mode, what = job.split(":")
        return LABELS.get(what, what) + {"traced": "", "first": ", first step"}.get(
            mode, f", {mode}"
        )

    jobs = next(iter(results.values()))
    rows = ([label(job), *(times[job] for times in results.values())] for job in jobs)
    return table(["Job, ms", *results], rows)


def runs_of(names: dict[str, str], jobs: Sequence[str], **options: int) -> dict[str, Callable]:
    return {k: lambda v=v: systems.run(v, jobs, **options) for k, v in names.items()}


def workers(args: argparse.Namespace) -> str:
    names = {"Ours, MPI": "ours/mpi", "Ours, sharded": "sharded/mpi"}
    names |= {"Stock": "stock/collective"}
    names |= {"Horovod": f"horovod/{args.horovod}"} if args.horovod else {}
    names |= {"PyTorch": f"torch/{args.torch}"} if args.torch else {}
    names |= {"Alone": "alone", "Alone, XLA": "xla"}
    results = in_turn(args.rounds, runs_of(names, [*STEPS, "traced:attention:15"]))
    plot(results)
    return by_job(results)


def plot(results: dict[str, dict[str, float]]) -> None:
    from matplotlib.figure import Figure

    figure, jobs = Figure(figsize=(13, 2.8), layout="constrained"), results["Stock"]
    for axes, job in zip(figure.subplots(1, len(jobs), sharey=True), jobs, strict=True):
        colours = ["tab:blue" if name.startswith("Ours") else "tab:gray" for name in results]
        bars = axes.barh(list(results), [times[job] for times in results.values()], color=colours)
        axes.bar_label(bars, fmt="%.3g", padding=2)
        axes.margins(x=0.25)
        what = job.partition(":")[2]
        axes.set(title=LABELS.get(what, what), xlabel="ms")
    axes.invert_yaxis()
    figure.savefig(PAGE.with_suffix(".png"), dpi=90)


def without_onednn(args: argparse.Namespace) -> str:
    names = {"Ours, MPI": "ours/mpi", "Stock": "stock/collective", "Alone": "alone"}
    jobs = ["traced:mlp:60", "traced:deep:200", "traced:attention:15"]
    with mock.patch.dict(systems.ENVIRONMENT, TF_ENABLE_ONEDNN_OPTS="0"):
        return by_job(in_turn(args.rounds, runs_of(names, jobs)))


def one_host(args: argparse.Namespace) -> str:
    names = {"Ours, MPI": "ours/tf_config", "Ours, collectives": "ours/collective"}
    return by_job(in_turn(args.rounds, runs_of(names | {"Stock": "stock/collective"}, STEPS)))


def two_hosts(args: argparse.Namespace) -> str:
    with network.namespaces(None) as names:
        run = functools.partial(network.run_with_tf_config, names, jobs=STEPS)
        runs: dict[str, Callable[[], dict]] = {
            "Ours, MPI": lambda: run("ours", TFDIST_TRANSPORT="mpi"),
            "Ours, collectives": lambda: run("ours", TFDIST_TRANSPORT="collective"),
            "Stock": lambda: run("stock"),
        }
        return by_job(in_turn(args.rounds, runs))


def checks(args: argparse.Namespace) -> str:
    names = {"MPI": "ours/mpi"}
    jobs = ["checks:mlp:20", "checks:deep:200", "checks:embed:1000"]
    results = in_turn(1, runs_of(names, jobs))
    rows = [
        [job.partition(":")[2], *(f"{t[job][1] / t[job][0]:.1%}" for t in results.values())]
        for job in results["MPI"]
    ]
    return table(["The checks' part of a step", *names], rows)


def eager(args: argparse.Namespace) -> str:
    names = {"Ours, MPI": "ours/tf_config", "Stock": "stock/collective"}
    return by_job(in_turn(1, runs_of(names, EAGER)))


def devices(args: argparse.Namespace) -> str:
    names = {"Ours": "ours/devices=2", "Stock": "stock/devices=2"}
    return by_job(in_turn(1, runs_of(names, STEPS + EAGER)))


def first_step(args: argparse.Namespace) -> str:
    names = {"Ours": "ours/devices=8", "Stock": "stock/devices=8"}
    return by_job(in_turn(1, runs_of(names, ["first:deep:1"])))


def fit(args: argparse.Namespace) -> str:
    names = {"MPI": "ours/mpi", "Alone": "alone"}
    results = in_turn(args.rounds, runs_of(names, ["fit:mlp:6", "fit:deep:20", "fit:tiny:30"]))
    rows = [
        [f"{model}, {how}", *(times[f"fit:{model}"][column] for times in results.values())]
        for model in ("mlp", "deep", "tiny")
        for column, how in enumerate(("custom loop", "fit"))
    ]
    return table(["Step, ms", *names], rows)


def backups(args: argparse.Namespace) -> str:
    results = systems.run("ours/mpi", ["backup:mlp:600", "backup:deep:1200", "backup:tiny:2000"])
    rows = (
        [job.partition(":")[2], ms, f"{median:+.1%}", f"{low:+.1%} to {high:+.1%}"]
        for job, (ms, low, median, high) in results.items()
    )
    return table(["Over MPI", "Step, ms", "Added, median", "95% interval"], rows)


def memory(args: argparse.Namespace) -> str:
    names = {"Ours": "ours/mpi", "Ours, sharded": "sharded/mpi", "Alone": "alone"}
    results = in_turn(args.rounds, runs_of(names, ["memory:mlp*16:3"], workers=4))
    return table([*names], [[peaks["memory:mlp*16"] for peaks in results.values()]])


def sharded_steps(args: argparse.Namespace) -> str:
    jobs = ["function:mlp:40", "function:embed*10:100", "function:embed*100:100"]
    runs = runs_of({"Ours": "ours/mpi"}, jobs[:2])
    runs |= runs_of({"Ours, `shard_weights`": "weights/mpi"}, jobs)
    if args.torch:
        runs["PyTorch FSDP2"] = lambda: systems.run(f"torch/{args.torch}", ["fsdp:mlp:40"])
    columns = [[*times.values(), "", ""] for times in in_turn(args.rounds, runs).values()]
    labels = ("mlp", "embed, a million rows", "embed, ten million rows")
    return table(["Step, ms", *runs], zip(labels, *columns, strict=False))


def floors(args: argparse.Namespace) -> str:
    return table(*whole_jobs.floors(args.torch, args.rounds)) if args.torch else ""


def whole(args: argparse.Namespace) -> str:
    return table(*whole_jobs.compare(args.torch, args.rounds, PAGE.with_name("whole-jobs.png")))


def counts(_: argparse.Namespace) -> str:
    return table(*message_counts.measured())


def estimates(_: argparse.Namespace) -> str:
    return table(*message_counts.estimated())


def over_tcp(args: argparse.Namespace) -> str:
    choices = {
        "Buckets of 4 MiB": [f"--bytes-per-pack={4 << 20}"],
        "Buckets of 8 MiB (default)": [],
        "One bucket: no overlap": [f"--bytes-per-pack={1 << 30}"],
        "fp16": ["--compression=fp16"],
        "bf16": ["--compression=bf16"],
    }
    with network.namespaces("1gbit") as names:
        runs = {k: lambda o=o: network.run(names, ["traced:mlp:8"], *o) for k, o in choices.items()}
        results = in_turn(1, runs)
    runs = {
        k: lambda o=o: systems.run("ours/mpi", ["traced:mlp:30"], *o) for k, o in choices.items()
    }
    nearby = in_turn(1, runs)
    rows = ([k, *results[k].values(), *nearby[k].values()] for k in choices)
    return table(["mlp step over MPI, ms", "At 1 Gbit/s", "On one host"], rows)


def hardware(_: argparse.Namespace) -> str:
    from importlib.metadata import version

    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ", ".join(f"{name} {version(name)}" for name in ("tensorflow", "keras", "mpich"))
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {model[1] if model else platform.machine()}; {packages}."


_IN_ORDER = (
    hardware,
    whole,
    floors,
    workers,
    without_onednn,
    one_host,
    two_hosts,
    eager,
    checks,
    devices,
    first_step,
    fit,
    backups,
    memory,
    sharded_steps,
    counts,
    estimates,
    over_tcp,
)
SECTIONS = {section.__name__: section for section in _IN_ORDER}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"some of {', '.join(SECTIONS)}")
    parser.add_argument("--horovod", default="", help="the prefix of an environment with Horovod")
    parser.add_argument("--torch", default="", help="the prefix of an environment with PyTorch")
    parser.add_argument("--rounds", type=int, default=3, help="of the tables that have several")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}")
    for name in args.sections or SECTIONS:
        text = SECTIONS[name](args)
        before, marker, rest = PAGE.read_text().partition(f"<!-- {name} -->\n")
        PAGE.write_text(f"{before}{marker}{text}\n{rest[rest.index('<!-- end -->') :]}")


if __name__ == "__main__":
    main()
