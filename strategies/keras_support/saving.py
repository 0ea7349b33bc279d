"""Has one worker write a model's files."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from strategies.checkpoint import atomic_writes
from strategies.extended import Extended
from strategies.keras_support import metrics
from strategies.keras_support.optimizers import holding
from strategies.keras_support.scope import extended_of


def save(original: Callable[..., Any], model: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    extended = extended_of(model)
    if (
        extended is None
        or not isinstance(filepath, (str, os.PathLike))
        or atomic_writes.is_writing()
    ):
        return original(model, filepath, *args, **kwargs)
    path = os.fspath(filepath)

    def write() -> None:
        with atomic_writes.staging(path) as (draft, publish):
            original(model, draft, *args, **kwargs)
            publish()

    with whole_accumulators(extended, model):
        return atomic_writes.write_once(extended._communicator.workers, path, write)


def export(
    original: Callable[..., Any], self: Any, filepath: Any, *args: Any, **kwargs: Any
) -> Any:
    extended = extended_of(self)
    if extended is None or not isinstance(filepath, (str, os.PathLike)):
        return original(self, filepath, *args, **kwargs)
    workers, path = extended._communicator.workers, os.fspath(filepath)
    return atomic_writes.write_once(
        workers, path, lambda: original(self, filepath, *args, **kwargs)
    )


def make_folder(
    original: Callable[..., Any], self: Any, epoch: Any, batch: Any, logs: Any, filepath: str
) -> Any:
    """Keras looks for the folder and then makes it, which fails if another worker was quicker."""
    should_save, folder = original(self, epoch, batch, logs, filepath), os.path.dirname(filepath)
    if (
        should_save
        and extended_of(self.model) is not None
        and folder
        and atomic_writes.is_local(folder)
    ):
        os.makedirs(folder, exist_ok=True)
    return should_save


def _spread_variables(model: Any) -> list[Any]:
    optimizer = getattr(model, "optimizer", None)
    return metrics.summed_on_read([*model.weights, *getattr(optimizer, "variables", ())])


def read_accumulators(extended: Extended, model: Any) -> None:
    """Every worker then knows their totals, and one may go on to save them alone."""
    extended._variables.group.read_totals([v._value for v in _spread_variables(model)])


@contextlib.contextmanager
def whole_accumulators(extended: Extended, model: Any) -> Iterator[None]:
    """Reads what is spread over the workers while they are all here. Only one goes on to write."""
    spread = _spread_variables(model)
    if not spread or extended._communicator.workers.size == 1:
        yield
        return
    totals = extended._variables.group.read_all_for_saving([v._value for v in spread])
    with holding(spread, totals):
        yield
