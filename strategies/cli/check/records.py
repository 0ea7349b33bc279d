"""What the workers of `tfdist check` write down about one run of a script."""

import contextlib
import dataclasses
import pickle
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np


@dataclasses.dataclass
class Update:
    """One step of an optimizer.

    Attributes:
        names: Those of its variables.
        gradients: Theirs, summed over the replicas and not yet clipped. Only the chief keeps them.
        norms: Their values' norms before the step.
        rate: The learning rate.
    """

    names: list[str]
    gradients: list["np.ndarray"]
    norms: list[float]
    rate: float


@dataclasses.dataclass
class Records:
    """One worker's records or, from `read`, the job's.

    Attributes:
        updates: The optimizers' steps, in order.
        logged_losses: What `fit` logged after each of its steps.
        tape_losses: For each replica, the values that its tapes differentiated.
        rows: The number of rows in the first batch that was read.
        checksum: The sum of the magnitudes of that batch's numbers.
        replicas: The number of replicas that trained.
        draws_in_step: Whether a step drew numbers that depend on how the batch is split.
        has_half_precision: Whether layers or the exchange of gradients used 16 bits.
        has_local_batch_norm: Whether a batch normalisation kept to each replica's rows.
        reads_count_at: On one device, where the script first read the number of replicas.
        multiplies_count: On one device, whether it multiplied by that number.
    """

    updates: list[Update] = dataclasses.field(default_factory=list)
    logged_losses: list[float] = dataclasses.field(default_factory=list)
    tape_losses: dict[int, list[float]] = dataclasses.field(default_factory=dict)
    rows: int | None = None
    checksum: float = 0.0
    replicas: int = 1
    draws_in_step: bool = False
    has_half_precision: bool = False
    has_local_batch_norm: bool = False
    reads_count_at: str = ""
    multiplies_count: bool = False

    @property
    def summed_tape_losses(self) -> list[float]:
        return list(map(sum, zip(*self.tape_losses.values(), strict=False)))

    def write(self, folder: Path, worker: int) -> None:
        (draft := folder / f"draft-{worker}").write_bytes(pickle.dumps(self))
        draft.replace(folder / f"records-{worker}")

    @classmethod
    def read(cls, folder: Path) -> "Records":
        """Returns the chief's records, with the other workers' rows and losses added."""
        job = cls()
        with contextlib.suppress(FileNotFoundError):
            job = pickle.loads((folder / "records-0").read_bytes())
        for path in set(folder.glob("records-*")) - {folder / "records-0"}:
            other = pickle.loads(path.read_bytes())
            job.tape_losses |= other.tape_losses
            job.checksum += other.checksum
            if job.rows is not None:
                job.rows += other.rows or 0
        return job
