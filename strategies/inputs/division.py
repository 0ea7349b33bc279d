"""The route on which each row is loaded by one worker, and a row that is skipped by none."""

import functools
import json
import secrets
import weakref
from typing import Any

import tensorflow as tf

from strategies.collectives.communicator import Communicator
from strategies.collectives.host import Workers
from strategies.inputs import stages
from strategies.inputs.batch_spec import Layout
from strategies.inputs.feeds.base import Feed, Route, padded, retyped
from strategies.inputs.feeds.loaded import JoinedBatches, LoadedBatches, OwnSlices
from strategies.inputs.inspection import Pipeline
from strategies.inputs.rewriting import agreement, copies, readers, seeding
from strategies.inputs.rewriting.agreement import IndivisibleError
from strategies.inputs.rewriting.loading import Division, Loader
from strategies.inputs.rewriting.passes import Passes, Start
from strategies.inputs.rewriting.plan import Plan, make_plan
from strategies.runtime.logs import logger
from tfdist_values import _tf


def warn_undivided(workers: Workers, reason: str, may_silence: bool = True) -> None:
    """Says once for the job why dividing a dataset saves no work."""
    if workers.index == 0 and workers.size > 1:
        advice = " To load less, change or move that stage. auto_shard_policy DATA silences this."
        _warn_once(f"{reason}. The batches are those of one device.{advice * may_silence}")


@functools.cache
def _warn_once(text: str) -> None:
    logger.warning("Every worker loads all of a dataset's rows, because %s", text)


class DividedInput:
    """A user's dataset under the policy AUTO. The workers first compare theirs when one is read.

    Attributes:
        will_skip: Whether steps may have to be skipped. Otherwise one worker gains nothing here.
    """

    def __init__(
        self, dataset: tf.data.Dataset, pipeline: Pipeline, communicator: Communicator, options: Any
    ) -> None:
        self._dataset, self._pipeline = dataset, pipeline
        self._communicator, self._workers = communicator, communicator.workers
        self._options, self.will_skip = options, False

    def is_used(self, in_graph: bool) -> bool:
        """Whether a new iterator takes this route. The first call is a collective."""
        if self._workers.size == 1 and not self.will_skip:
            return False
        try:
            pipeline = self._rewritten
            if pipeline is None or not pipeline.plan.is_worthwhile:
                return False
            if reason := self._agreement.python_draws:
                raise IndivisibleError(reason)
            if in_graph and pipeline.passes.runs_ahead:  # They could not agree on each start.
                raise IndivisibleError("a tf.function makes the iterator of a repeated shuffle")
        except IndivisibleError as error:
            self._warn(str(error))
            return False
        return True

    @property
    def feed(self) -> Feed:
        return self._required().feed

    def whole(self) -> tf.data.Dataset:
        """Returns the dataset for every worker to run, with the same seeds in its shuffles."""
        if self._workers.size == 1:
            return self._dataset
        return seeding.seeded([self._dataset], self._introduction[1], lasting=False)[0]

    def open(self) -> Route:
        """Starts the next pass. This is a collective."""
        pipeline = self._required()
        return pipeline.open(pipeline.passes.next_start(), skip=0)

    def restore(self, encoded: str | bytes) -> Route:
        """Goes on from what `Cursor.encode` returned, on any number of workers."""
        saved, pipeline = json.loads(encoded), self._required()
        start, own = Start(*saved["start"]), pipeline.passes.next_start()
        if list(map(len, start)) != list(map(len, own)):
            raise ValueError(
                "The iterator's checkpoint is of a dataset with other shuffles or random layers. "
                "Build the dataset as before, or restore without the iterator."
            )
        return pipeline.open(start, saved["steps"])

    def open_as_released(self) -> Route:
        """Starts a pass into which an iterator checkpoint of commit f455b45 can be restored."""
        plan = make_plan(self._dataset, self._agreement, self._workers, as_released=True)
        pipeline = _Rewritten(self, plan, as_released=True)
        return pipeline.open(pipeline.passes.next_start(), skip=0)

    @functools.cached_property
    def _introduction(self) -> tuple[bool, int]:
        """Whether the workers' pipelines have the same stages, and the chief's random number."""
        mine = [list(map(stages.kind, readers.walk(self._dataset))), secrets.randbits(62) + 1]
        everyone = self._workers.gather_json("the start of a dataset", mine)
        return all(kinds == mine[0] for kinds, _ in everyone), everyone[0][1]

    @functools.cached_property
    def _agreement(self) -> agreement.Agreement:
        return agreement.agree(self._dataset, self._workers)

    @functools.cached_property
    def _rewritten(self) -> "_Rewritten | None":
        try:
            if not self._introduction[0]:
                raise IndivisibleError("the workers' pipelines have different stages")
            found = readers.walk(self._dataset)
            if not any(stages.kind(s) in stages.MAPS or stages.reads_files(s) for s in found):
                return None
            plan = make_plan(self._dataset, self._agreement, self._workers)
        except IndivisibleError as error:
            self._warn(str(error))
            return None
        if plan.undivided:
            self._warn(plan.undivided)
        return _Rewritten(self, plan, as_released=False)

    def _required(self) -> "_Rewritten":
        if self._rewritten is None:
            raise ValueError(
                "The iterator's checkpoint is of a dataset with other stages. Build the dataset as "
                "before, or restore without the iterator."
            )
        return self._rewritten

    def _warn(self, reason: str) -> None:
        """Only maps that cost something are worth a warning."""
        found = readers.walk(self._dataset)
        maps = [s for s in found if stages.kind(s) in stages.MAPS or readers.has_work(s)]
        if not all(map(stages.is_arithmetic, maps)):
            warn_undivided(self._workers, reason)


class _Rewritten:
    """This worker's version of a planned pipeline."""

    def __init__(self, source: DividedInput, plan: Plan, as_released: bool) -> None:
        communicator, workers = source._communicator, source._workers
        self.plan, self.passes, self.pipeline = plan, Passes(plan, workers), source._pipeline
        layout = Layout(source._dataset.element_spec)
        loaded = Layout(plan.final[0]._input_dataset.element_spec) if plan.final else layout
        loader = Loader(plan.stream.work, loaded, communicator, as_released)
        self.feed: Feed
        if workers.size == 1:
            self.feed = LoadedBatches(communicator, layout)
            self._load, self._filler_mark = loader.everything, 0
        elif plan.division is Division.SLICES:
            self.feed = OwnSlices(communicator, layout)
            self._load, self._filler_mark = loader.slices, communicator.first_replica
        else:
            self.feed = JoinedBatches(communicator, layout, loaded, plan.final)
            self._load = functools.partial(loader.parts, division=plan.division)
            self._filler_mark = workers.index
        self.feed.place(source._options)
        # The user's own prefetch now holds tickets, so this one is a step longer. Workers that load
        # batches in turn only do so at the same time if each looks a whole round ahead.
        turns = workers.size if plan.division is Division.BATCHES else 1
        self._buffer = (turns + 1) * self.feed.buffer(source._options)
        self._unskipped: tf.data.Dataset | None = None

    def open(self, start: Start, skip: int) -> Route:
        cursor = Cursor(self, start)
        self.passes.begin(start, cursor)
        return cursor.skipping(skip)

    def dataset(self, tickets: tf.data.Dataset | None = None) -> tf.data.Dataset:
        """Returns the feed's elements for some of the plan's tickets, by default all."""
        if tickets is None:
            if self._unskipped is None:
                self._unskipped = self.dataset(self.plan.stream.tickets)
            return self._unskipped
        elements = copies.in_order(self._load(tickets))
        if not isinstance(self.feed, JoinedBatches):
            # Only here is it known whether the slices have one size.
            elements = retyped(elements, (*elements.element_spec[:2], self.feed._specs))
        return padded(elements, self._filler_mark, elements.element_spec[2], self._buffer)


class Cursor:
    """How far one iterator has got in its pass.

    Attributes:
        pipeline: What the iterator's feed reports each step to.
        steps: How many it has read or skipped.
        mark_name: The name under which a backup holds `mark`.
    """

    mark_name = "mark"

    def __init__(self, rewritten: _Rewritten, start: Start) -> None:
        self._rewritten, self._start, self.steps = rewritten, start, 0
        self._mark: int | None = None
        self._skipped: tf.Variable | None = None
        # Weakly, as a cycle would keep the pipeline's memory until the next collection.
        note = functools.partial(Cursor._note_step, weakref.proxy(self))
        self.pipeline = rewritten.pipeline.reporting_to(note)
        self.count_passes = rewritten.passes.count_passes

    def _note_step(self, mark: int) -> None:
        self.steps, self._mark = self.steps + 1, mark

    @property
    def mark(self) -> int | None:
        """A fingerprint of the last batch's tickets, if it is the same on any number of workers."""
        origins = self._rewritten.plan.origins.values()
        return None if "Cache" in map(stages.kind, origins) else self._mark

    @property
    def skipped_mark(self) -> int | None:
        """The `mark` of the last batch that was skipped, once a later one has been read."""
        return None if self._skipped is None or self.mark is None else int(self._skipped)

    def encode(self) -> str:
        return json.dumps({"start": self._start, "steps": self.steps})

    def skipping(self, count: int) -> Route:
        """Returns this pass without its first batches. It must be the last that was opened."""
        rewritten, self.steps = self._rewritten, count
        tickets, work = rewritten.plan.stream
        if not count:
            return Route(rewritten.feed, [rewritten.passes.copy_of(rewritten.dataset())], self)
        with tf.device(rewritten.feed.workers.host):  # No strategy's scope distributes this class.
            skipped = _tf.resource_variable_ops.ResourceVariable(0, False, dtype=tf.int64)
        self._skipped = skipped

        def is_wanted(index: tf.Tensor, ticket: Any) -> tf.Tensor:
            tf.cond(index == 0, lambda: skipped.assign(work.mark(ticket)), skipped.read_value)
            return index > 0

        rest = tickets.skip(count - 1).enumerate().filter(is_wanted).map(lambda _, ticket: ticket)
        rewritten.passes.rewind(self._start)
        return Route(rewritten.feed, [rewritten.passes.copy_of(rewritten.dataset(rest))], self)

    def run_tickets(self, count: int) -> None:
        """Moves the shuffles on as reading `count` batches would, and loads none of them."""
        passes = self._rewritten.passes
        passes.rewind(self._start)
        tickets = passes.copy_of(self._rewritten.plan.stream.tickets)
        next(iter(copies.in_order(tickets.skip(count))), None)
