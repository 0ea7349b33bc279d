"""Has one worker write a model's files."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import keras

from strategies.checkpoint import atomic_writes
from strategies.health import long_work
from strategies.keras_support.adoption import optimizers_of
from strategies.keras_support.scope import workers_of
from strategies.keras_support.sharded_weights import sharded_in
from strategies.keras_support.variables import group_of, holding, summed_on_read
from strategies.runtime.patching import Wrapper
from strategies.variables.sharded import ShardedVariable, read_all


@long_work.in_progress()
def save(original: Wrapper, model: keras.Model, filepath: Any, *args: Any, **kwargs: Any) -> None:
    """Writes a file once, and whole or not at all."""
    workers, is_path = workers_of(model), isinstance(filepath, (str, os.PathLike))
    if workers is None or not is_path or atomic_writes.is_writing():
        return original(model, filepath, *args, **kwargs)
    path = os.fspath(filepath)

    def write() -> None:
        with atomic_writes.staging(path) as (draft, publish):
            original(model, draft, *args, **kwargs)
            publish()

    with whole_variables(model):
        return write_once(model, path, write)


@long_work.in_progress()
def export(original: Wrapper, self: keras.Model, filepath: Any, *args: Any, **kwargs: Any) -> None:
    """Exports to one path once."""
    workers = workers_of(self)
    if workers is None or not isinstance(filepath, (str, os.PathLike)):
        return original(self, filepath, *args, **kwargs)
    return write_once(self, os.fspath(filepath), lambda: original(self, filepath, *args, **kwargs))


def write_once(model: keras.Model, path: str, write: Callable[[], object]) -> None:
    """Has one of the workers that name `path` call `write`, which may read the model's weights."""
    if (weight := next(sharded_in(model), None)) is not None:
        weight.reader.write_once(path, write)
    elif (workers := workers_of(model)) is not None:
        atomic_writes.write_once(workers, path, write)


def _spread_variables(model: keras.Model) -> list[keras.Variable]:
    optimizer = getattr(model, "optimizer", None)
    return summed_on_read([*model.weights, *getattr(optimizer, "variables", ())])


def read_accumulators(model: keras.Model) -> None:
    """Lets every worker know their totals, so that one may go on to save them alone."""
    group_of(model).read_totals([variable._value for variable in _spread_variables(model)])


@contextlib.contextmanager
def whole_variables(model: keras.Model) -> Iterator[None]:
    """Reads what is spread over the workers while they are all here. Only one goes on to write."""
    workers = workers_of(model)
    if workers is None or workers.size == 1:
        yield
        return
    spread = _spread_variables(model)
    slots = [v for o in optimizers_of(model) for v in o.variables]
    slots = list({id(v): v for v in slots if isinstance(v._value, ShardedVariable)}.values())
    totals = group_of(model).read_all_for_saving([v._value for v in spread]) if spread else []
    with holding(spread + slots, totals + read_all([v._value for v in slots])):
        yield
