"""Takes one of Keras's epoch iterators through steps that an earlier run has made."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from strategies.inputs import stages
from strategies.inputs.in_turn import HandedOutRows
from strategies.inputs.stages import Effect
from strategies.runtime.patching import setting


def seed_variables(dataset: tf.data.Dataset) -> list[tf.Variable]:
    """Returns the states of the random layers and generators that a pipeline's functions call."""
    functions = [each.function for stage in _last_first(dataset) for each in stage._functions()]
    names = ("seed_generator_state", "StateVar")
    return [v for name in names for f in functions for v in f.variables if name in v.name]


def _last_first(dataset: Any) -> Iterator[Any]:
    """Yields the stages in the order in which backups hold their variables."""
    yield (stage := stages.unwrapped(dataset))
    for source in stage._inputs():
        yield from _last_first(source)


class Replay:
    """Follows an epoch iterator. A pass is the life of one iterator over its dataset.

    Keras's own loop is run, so that its counters and a `PyDataset`'s hooks move on. The batches are
    only counted, and then skipped together. Those of a finished pass are not needed at all, unless
    the state of a shuffle, a cache or Python code depends on them.

    Attributes:
        source: The `PyDataset`, if that is the input.
        calls_python: Whether Python's and NumPy's random numbers may decide the batches.
        is_certain: Whether the batches are sure to be those of the earlier run.
        iterator: That of the step that Keras was last given.
        is_on: Whether to skip any batches.
    """

    def __init__(self, epochs: Any) -> None:
        self.epochs, self.shared = epochs, epochs._distributed_dataset
        self.source = getattr(epochs.data_adapter, "py_dataset", None)
        if (divided := self.shared._shards.divided) is not None:
            divided.will_skip = True
        # In a divided pipeline, the maps that call Python or draw unseeded numbers choose no rows.
        is_divided = divided is not None and divided.is_used(False)
        found = stages.walk(self.shared._pipeline._dataset)
        effects = set() if is_divided else set().union(*map(stages.effects, found))
        self.calls_python = Effect.PYTHON in effects
        are_seeded = all(stages.is_seeded(stage) for stage in found if stages.has_seeds(stage))
        is_loose = any(getattr(stage, "_deterministic", None) == "false" for stage in found)
        self.is_certain = are_seeded and not is_loose and not effects - {Effect.READ, Effect.WRITE}
        # Batches that the workers load in turn follow from their indices, or else are compared.
        self.is_certain |= isinstance(self.shared._feed, HandedOutRows)

        def moves_on(last: Any) -> bool:
            return any(
                stages.has_seeds(stage) or (self.calls_python and stages.calls_python(stage))
                for stage in stages.walk(last)
            )

        def fills_for_good(cache: Any) -> bool:
            return moves_on(cache) or any(map(stages.effects, stages.walk(cache)))

        kinds = [(stages.kind(stage), stage) for stage in found]
        self._starts_passes = moves_on(found[-1])
        self._reads_first_pass = any(k == "Cache" and fills_for_good(s) for k, s in kinds)
        self._reads_all_passes = any(k in stages.RESTARTS and moves_on(s) for k, s in kinds)
        self.iterator: Any = None
        self.is_on, self._passes, self._owed = True, 0, 0

    def steps(self) -> Iterator[Any]:
        """Is Keras's loop over one epoch's steps."""
        for step in type(self.epochs)._enumerate_iterator(self.epochs):
            self._passes += step[-1] is not self.iterator
            self.iterator = step[-1]
            yield step

    def finished_epoch(self, calls: int | None, is_needed: bool) -> None:
        """Goes through an epoch.

        Args:
            calls: How many calls of the step function it had, or None for as many as Keras makes.
            is_needed: Whether to skip all of its batches, whatever depends on them.
        """
        epochs, previous = self.epochs, self.iterator
        is_open_ended = calls is None and epochs.num_batches is None
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.replaying())
            if self.source is not None and not is_needed:
                # Its workers would keep for later the batches that are not read.
                stack.enter_context(setting(epochs.data_adapter, enqueuer=None))
            stack.enter_context(type(epochs).catch_stop_iteration(epochs))
            for call, _ in enumerate(self.steps()):
                is_first = self._reads_first_pass and self._passes == 1
                if is_needed or is_first or self._reads_all_passes:
                    self.skip(sys.maxsize >> 1 if is_open_ended else epochs.steps_per_execution)
                elif not call and self.iterator is not previous and self.source is None:
                    self.skip(self._starts_passes)  # A shuffle takes its order once it is read.
                if call == calls or is_open_ended:  # The data ran out here.
                    raise StopIteration
        if not epochs.steps_per_epoch or epochs._current_iterator is not self.iterator:
            self.settle(is_abandoned=True)

    def skip(self, count: int) -> None:
        self._owed += count * self.is_on
        if self.calls_python:  # Its hooks and its draws must come in their old order.
            self.settle(is_abandoned=False)

    def settle(self, is_abandoned: bool) -> None:
        """Has the iterator drop the batches that have been counted. This is a collective."""
        owed, self._owed = self._owed, 0
        if owed:
            self.iterator._skip(owed, is_abandoned)

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Ends each pass before Keras starts the next, which takes the shuffles' next orders."""

        def dataset() -> Any:
            self.settle(is_abandoned=True)
            return self.shared

        self.epochs._get_iterator = dataset
        try:
            yield
        finally:
            del self.epochs._get_iterator
