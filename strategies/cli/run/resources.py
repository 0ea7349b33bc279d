"""Divides this host's cores and GPUs among its workers."""

import dataclasses
import itertools
import resource
from collections.abc import Mapping, Sequence
from pathlib import Path

from strategies.cluster.addresses import brief
from strategies.cluster.gpus import uuids
from strategies.runtime.cores import usable

_MOST_WORKERS = 1024
_FILES_PER_WORKER = 5
_ONEDNN = "TF_ENABLE_ONEDNN_OPTS"
_THREAD_VARIABLES = (
    "TF_NUM_INTRAOP_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
)


@dataclasses.dataclass(frozen=True)
class Allocation:
    """The cores that a worker may run on, and the variables that tell it what it may use."""

    cores: list[int]
    variables: dict[str, str]


def check_count(count: int) -> None:
    """Raises ValueError if this host's launcher cannot have that many workers."""
    if count > _MOST_WORKERS:
        raise ValueError(
            f"{brief(count)} workers are too many for one host, which takes at most "
            f"{_MOST_WORKERS}. Start one for each core or GPU, or fewer."
        )
    needed, allowed = _FILES_PER_WORKER * count + 32, resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if 0 <= allowed < needed:
        raise ValueError(
            f"{count} workers need {needed} open files, but the limit is {allowed}. "
            f"Run `ulimit -n {needed}` first, or start fewer."
        )


def allocate(
    count: int, cores: Sequence[int], gpus: Sequence[str], environ: Mapping[str, str]
) -> list[Allocation]:
    """Returns each worker's allocation. Thread counts that the user has set are left alone."""
    kernels = {} if _ONEDNN in environ or not _has_avx2() else {_ONEDNN: "1"}
    if count == 1:
        return [Allocation(list(cores), kernels)]
    # Workers need equally many replicas, and NCCL refuses two workers on one GPU.
    gpus_each = len(gpus) // count
    allocations = []
    for slot in range(count):
        if count <= len(cores):
            own = cores[slot * len(cores) // count : (slot + 1) * len(cores) // count]
            threads = len(own)
        else:  # Pinning would make the workers that share a core hold up the rest.
            own, threads = cores, 1
        counts = dict.fromkeys(_THREAD_VARIABLES, threads)
        # An op that waits for a peer holds its thread, so other ops need a second one.
        # With one, a `tf.function` that is called inside a `tf.py_function` would also hang.
        counts["TF_NUM_INTEROP_THREADS"] = max(threads, 2)
        variables = {name: str(value) for name, value in counts.items() if name not in environ}
        if gpus:
            own_gpus = gpus[slot * gpus_each : (slot + 1) * gpus_each]
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(own_gpus)
        allocations.append(Allocation(list(own), variables | kernels))
    return allocations


def _has_avx2() -> bool:
    """oneDNN's kernels are faster with that, though TensorFlow chooses them only on newer CPUs."""
    try:
        return "avx2" in Path("/proc/cpuinfo").read_text().split()
    except OSError:
        return False


def usable_cores() -> list[int]:
    """Returns the cores that this process may use, with those that share hardware adjacent."""
    return sorted(usable(), key=_place_in_machine)


def _place_in_machine(core: int) -> tuple[int, ...]:
    topology = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    try:
        place = [int((topology / name).read_text()) for name in ("physical_package_id", "core_id")]
    except (OSError, ValueError):
        place = []
    return (*place, core)


def visible_gpus(environ: Mapping[str, str]) -> list[str]:
    """Returns the GPUs that workers may use, named as CUDA_VISIBLE_DEVICES names them."""
    if "CUDA_VISIBLE_DEVICES" in environ:
        names = (name.strip() for name in environ["CUDA_VISIBLE_DEVICES"].split(","))
        # CUDA ignores everything from the first invalid entry, such as -1, onwards.
        return list(
            itertools.takewhile(lambda n: n.isdecimal() or n[:4] in ("GPU-", "MIG-"), names)
        )
    return uuids()  # Not by number: the driver and CUDA may count the GPUs differently.
