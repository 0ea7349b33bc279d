"""Projects a step's time to more workers than were measured."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np


@dataclasses.dataclass(frozen=True)
class Network:
    """An all-reduce of s MiB over n workers takes latency·log2(n) + 2·s·per_mib·(n-1)/n."""

    latency_ms: float
    ms_per_mib: float

    @classmethod
    def fit(cls, times_on_two_workers: Mapping[float, float]) -> "Network":
        """Fits milliseconds by MiB, weighted so that the small sizes count too."""
        sizes, times = np.array(list(times_on_two_workers.items())).T
        slope, intercept = np.polyfit(sizes, times, 1, w=1 / times)
        return cls(float(intercept), float(slope))

    def all_reduce_ms(self, mib: float, workers: int, buckets: int = 1) -> float:
        rounds = buckets * math.ceil(math.log2(workers))
        return self.latency_ms * rounds + 2 * mib * self.ms_per_mib * (workers - 1) / workers

    def efficiency(self, compute_ms: float, mib: float, workers: int, buckets: int) -> float:
        """The share of perfect scaling, with the same rows on each worker and no overlap."""
        return compute_ms / (compute_ms + self.all_reduce_ms(mib, workers, buckets))
