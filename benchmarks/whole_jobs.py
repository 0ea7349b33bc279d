"""Times whole `fit` jobs, input included, beside PyTorch. `compare.py whole` runs this."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import systems
import whole_job_data

from strategies.cluster.ports import free_loopback_addresses

KERAS, TORCH = (str(Path(__file__).with_name(f"whole_job_{n}.py")) for n in ("keras", "torch"))
FLOORS = str(Path(__file__).with_name("floors.py"))
OURS, ALONE, DDP, COMPILED = "Ours", "Keras, no exchange", "PyTorch", "PyTorch, compiled"


def step_ms(system: str, job: str, folder: str, torch: str) -> float:
    """Returns the time of a step in the best epoch of one run."""
    if system == OURS:
        launcher = [sys.executable, "-m", "strategies.cli", "run", "-n", "2"]
        return systems.collect([([*launcher, KERAS, job, folder, "ours"], {})])["ms"]
    if system == ALONE:
        command = [sys.executable, KERAS, job, folder, "alone"]
    else:
        mode = "compiled" if system == COMPILED else "eager"
        command = [f"{torch}/bin/python", TORCH, job, folder, *free_loopback_addresses(1), mode]
    ranks = [{"BENCHMARK_RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"} for rank in range(2)]
    return systems.collect([(command, settings) for settings in ranks])["ms"]


def compare(torch: str, rounds: int, picture: Path) -> tuple[list[str], list[list[Any]]]:
    """Runs the systems in turn, draws their medians, and returns a table."""
    names = [OURS, ALONE, *([DDP, COMPILED] if torch else [])]
    times = {}
    with tempfile.TemporaryDirectory() as folder:
        whole_job_data.write_photos(folder)
        for job in whole_job_data.BATCH:
            runs = [[step_ms(name, job, folder, torch) for name in names] for _ in range(rounds)]
            print(job, runs, flush=True)
            times[job] = np.array(runs)
    plot(names, times, picture)

    def speed(runs: np.ndarray) -> list[str]:
        return list(map(spread, (runs[:, 2:3] / runs[:, :1]).T))

    rows = [[job, *np.median(runs, axis=0), *speed(runs)] for job, runs in times.items()]
    return ["Step, ms", *names, *(["Our speed over PyTorch's"] if torch else [])], rows


def floors(torch: str, rounds: int) -> tuple[list[str], list[list[Any]]]:
    """Runs `floors.py` on both cores, in turn with PyTorch, and returns a table."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        whole_job_data.write_photos(folder)
        for job in ("photos", "clicks"):
            pair = [([sys.executable, FLOORS, job, folder], {"BENCHMARK_RANK": r}) for r in "01"]
            runs = np.array(
                [[*systems.collect(pair), step_ms(DDP, job, folder, torch)] for _ in range(rounds)]
            )
            rows.append([job, *np.median(runs, 0), spread(runs[:, 2] / runs[:, :2].sum(1))])
    return ["Step, ms", "Products", "Decoding, or table rows", DDP, "Speed at the floor"], rows


def spread(ratios: np.ndarray) -> str:
    return f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"


def plot(names: list[str], times: dict[str, np.ndarray], picture: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.2), layout="constrained")
    colours = ["tab:blue" if name == OURS else "tab:gray" for name in names]
    for axes, job in zip(figure.subplots(1, len(times), sharey=True), times, strict=True):
        bars = axes.barh(names, np.median(times[job], axis=0), color=colours)
        axes.bar_label(bars, fmt="%.0f", padding=2)
        axes.margins(x=0.2)
        axes.set(title=job, xlabel="ms a step (less is better)")
    axes.invert_yaxis()
    figure.savefig(picture, dpi=100)
