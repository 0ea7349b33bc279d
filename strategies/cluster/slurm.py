"""Reads a cluster from the variables that Slurm's `srun` gives each task."""

import dataclasses
import itertools
import math
import re
from collections.abc import Mapping

from strategies.cluster.addresses import brief, check_worker_count
from strategies.cluster.environment import read_count
from strategies.cluster.membership import Membership

# Below Linux's ephemeral range, where any outgoing connection could hold the port.
_PORTS = range(20000, 32000)
_NODE_PATTERN = r"(?:[\w.-]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+"


def in_job_step(environ: Mapping[str, str]) -> bool:
    """Whether this is one of several tasks. A batch script's shell has no SLURM_STEP_ count."""
    return read_count(environ, "SLURM_STEP_NUM_TASKS", 1) > 1


def from_slurm(environ: Mapping[str, str]) -> Membership | None:
    """Returns this task's membership, or None outside a job step of several tasks."""
    if not in_job_step(environ):
        return None
    size = read_count(environ, "SLURM_STEP_NUM_TASKS")
    check_worker_count(size, "SLURM_STEP_NUM_TASKS")
    nodes = expand_node_list(environ.get("SLURM_STEP_NODELIST", ""))
    counts = _expand_task_counts(environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    if len(nodes) != len(counts) or sum(counts) != size:
        raise ValueError(
            f"Slurm's variables disagree: SLURM_STEP_NODELIST has {len(nodes)} nodes and "
            f"SLURM_STEP_NUM_TASKS is {size}, but SLURM_STEP_TASKS_PER_NODE gives {counts}. "
            "Describe the cluster in TF_CONFIG instead."
        )
    # Workers are numbered node by node. Unlike SLURM_PROCID, that tells each of them where all
    # the others are, whatever --distribution dealt the tasks out.
    seats = [(node, slot) for node, count in enumerate(counts) for slot in range(count)]
    node, slot = read_count(environ, "SLURM_NODEID"), read_count(environ, "SLURM_LOCALID")
    if (node, slot) not in seats:
        raise ValueError(
            f"Slurm's variables disagree: SLURM_NODEID is {node} and SLURM_LOCALID is {slot}, but "
            f"SLURM_STEP_TASKS_PER_NODE gives {counts}. Describe the cluster in TF_CONFIG instead."
        )
    first_port = _first_port(environ, max(counts))
    addresses = tuple(f"{nodes[n]}:{first_port + s}" for n, s in seats)
    found = Membership.of_workers(addresses, seats.index((node, slot)), "Slurm")
    job_id = ".".join(environ.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    return dataclasses.replace(found, job_id=job_id)


def expand_node_list(text: str) -> list[str]:
    """Expands `gpu[08-10],head` to gpu08, gpu09, gpu10 and head."""
    patterns = re.findall(_NODE_PATTERN, text)
    if not patterns or ",".join(patterns) != text:
        raise ValueError(
            f"Cannot read SLURM_STEP_NODELIST={brief(text)}: expected a list like n[01-04],head. "
            "Describe the cluster in TF_CONFIG instead."
        )
    nodes: list[str] = []
    for pattern in patterns:
        pieces = re.split(r"\[(.*?)\]", pattern)
        choices = [_expand_ranges(piece) if i % 2 else [piece] for i, piece in enumerate(pieces)]
        check_worker_count(len(nodes) + math.prod(map(len, choices)), "SLURM_STEP_NODELIST")
        nodes += map("".join, itertools.product(*choices))
    return nodes


def _expand_ranges(text: str) -> list[str]:
    numbers: list[str] = []
    for span in text.split(","):
        first, _, last = span.partition("-")
        start, stop = int(first), int(last or first) + 1
        check_worker_count(len(numbers) + stop - start, "SLURM_STEP_NODELIST")
        numbers += (str(n).zfill(len(first)) for n in range(start, stop))
    return numbers


def _expand_task_counts(text: str) -> list[int]:
    """Expands `2(x3),1` to 2, 2, 2 and 1."""
    counts: list[int] = []
    for item in text.split(","):
        match = re.fullmatch(r"(\d+)(?:\(x(\d+)\))?", item)
        if match is None:
            raise ValueError(
                f"Cannot read SLURM_STEP_TASKS_PER_NODE={brief(text)}: expected counts such as "
                "2(x3),1. Describe the cluster in TF_CONFIG instead."
            )
        check_worker_count(len(counts) + int(match[2] or 1), "SLURM_STEP_TASKS_PER_NODE")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def _first_port(environ: Mapping[str, str], tasks_per_node: int) -> int:
    """Picks ports that all tasks agree on, and that neighbouring jobs and steps do not pick."""
    if chosen := environ.get("TFDIST_BASE_PORT", "").strip():
        if not chosen.isdecimal() or not 0 < int(chosen) <= 65536 - tasks_per_node:
            raise ValueError(
                f"TFDIST_BASE_PORT is {chosen!r}. Use a port from 1 to {65536 - tasks_per_node}."
            )
        return int(chosen)
    blocks = _PORTS[: -tasks_per_node : max(16, tasks_per_node)]
    job, step = read_count(environ, "SLURM_JOB_ID"), read_count(environ, "SLURM_STEP_ID", 0)
    return blocks[(job * 37 + step) % len(blocks)]
