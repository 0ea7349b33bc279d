"""Starts each pass over a planned pipeline in the same state on every worker: the chief's."""

from typing import Any, NamedTuple

import tensorflow as tf

from strategies.collectives.host import Workers
from strategies.inputs import stages
from strategies.inputs.rewriting import copies
from strategies.inputs.rewriting.plan import Plan
from strategies.inputs.rewriting.shuffles import Orders, SeedGenerator, with_seeds

_CACHES = "_tfdist_caches"


class Start(NamedTuple):
    """All that decides the tickets of a pass, in a form that JSON can hold.

    Attributes:
        shuffles: For each shuffle, its two seeds and the passes that it has made.
        variables: The value of each variable that counts random draws.
    """

    shuffles: list[list[int]]
    variables: list[Any]


class Passes:
    """Makes the copies of a planned pipeline that iterators read.

    Attributes:
        runs_ahead: Whether a shuffle starts again within a pass. An unfinished iterator
            has then prefetched its way into an unknown number of orders.
    """

    def __init__(self, plan: Plan, workers: Workers) -> None:
        self._plan, self._workers = plan, workers
        self._later = stages.later_kinds(plan.stream.tickets)
        found = stages.walk(plan.stream.tickets)
        self._shuffles = [s for s in found if stages.has_seeds(s) and id(s) in plan.origins]
        self.runs_ahead = any(
            self._moves_on(stage) and stages.RESTARTS & self._later[id(stage)]
            for stage in self._shuffles
        )
        self._seeds: dict[int, tuple[int, int]] = {}
        self._generators: dict[int, SeedGenerator] = {}
        self._copies: dict[int, tuple[tf.data.Dataset, tf.data.Dataset]] = {}

    def _moves_on(self, shuffle: Any) -> bool:
        return stages.reshuffles(shuffle) and "Cache" not in self._later[id(shuffle)]

    def _orders(self, shuffle: Any) -> Orders:
        return Orders.of(self._plan.origins[id(shuffle)])

    def next_start(self) -> Start:
        """Returns where the user's pipeline stands on the chief. This is a collective."""
        mine = None
        if self._workers.index == 0:
            orders = map(self._orders, self._shuffles)
            values = [_read(*variable) for variable in self._plan.variables]
            mine = [[[*each.seeds, each.passes()] for each in orders], values]
        if not self._shuffles and not self._plan.variables:
            return Start([], [])
        return Start(*self._workers.gather_json("the start of a pass over a dataset", mine)[0])

    def begin(self, start: Start, user: object) -> None:
        """Puts the shuffles and variables in a state, for an iterator that `user` stands for."""
        pairs = list(zip(self._shuffles, start.shuffles, strict=True))
        seeds = {id(stage): (seed, seed2) for stage, (seed, seed2, _) in pairs}
        if self.runs_ahead or seeds != self._seeds:  # An earlier iterator keeps its own generators.
            self._seeds, self._copies = seeds, {}
            moving = filter(self._moves_on, self._shuffles)
            self._generators = {id(s): SeedGenerator.create(seeds[id(s)]) for s in moving}
        user = user if self.runs_ahead else self  # A graph may go on making iterators of the copy.
        for stage, (_, _, passes) in pairs if self._workers.index == 0 else ():
            self._orders(stage).seeds = seeds[id(stage)]
            if id(stage) in self._generators:
                self._orders(stage).lend(self._generators[id(stage)], passes, user)
        self.rewind(start)
        for (handle, dtype), value in zip(self._plan.variables, start.variables, strict=True):
            if _read(handle, dtype) != value:
                tf.raw_ops.AssignVariableOp(resource=handle, value=tf.constant(value, dtype))

    def rewind(self, start: Start) -> None:
        """Takes the shuffles back to `start`, with which the last pass began."""
        for stage, (_, _, passes) in zip(self._shuffles, start.shuffles, strict=True):
            if id(stage) in self._generators:
                self._generators[id(stage)].passes = passes

    def count_passes(self) -> None:
        """Moves the user's own shuffles on as far as their copies have gone."""
        for stage in filter(self._moves_on, self._shuffles) if self._workers.index == 0 else ():
            self._orders(stage).passes()

    def copy_of(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """Returns a dataset that ends the plan's tickets, with the shuffles of the last `begin`."""
        if id(dataset) not in self._copies:  # tf.data optimizes each new dataset, which takes time.
            self._copies[id(dataset)] = dataset, copies.rewrite([dataset], self._changed)[0]
        return self._copies[id(dataset)][1]

    def _changed(self, stage: Any, inputs: list[Any]) -> Any:
        if id(stage) not in self._plan.origins:
            return None
        if stages.kind(stage) == "Cache":
            return self._cache(stage, inputs)
        seeds = self._seeds[id(stage)]
        if generator := self._generators.get(id(stage)):
            return with_seeds(stage, inputs, seeds, seed_generator=generator.handle)
        if stages.reshuffles(stage):
            # A pass that is left near its end may have filled the cache on only some workers.
            first = SeedGenerator.create(seeds).seeds_of_next_pass
            return with_seeds(stage, inputs, first, reshuffle_each_iteration=False)
        is_same = seeds == (int(stage._seed), int(stage._seed2))
        return None if is_same else with_seeds(stage, inputs, seeds)

    def _cache(self, stage: Any, inputs: list[Any]) -> Any:
        """The user's stage keeps its copy, so that what one `fit` has cached serves the next."""
        origin = self._plan.origins[id(stage)]
        is_same = [*map(id, inputs)] == [*map(id, stages.inputs(stage))]
        if stage is origin and is_same:
            return stage
        earlier = stages.walk(stage)
        key = (
            *(self._workers.index, self._workers.size, repr(stage.element_spec)),
            *((stages.kind(each), self._seeds.get(id(each))) for each in earlier),
        )
        known = vars(origin).setdefault(_CACHES, {})
        if key not in known:
            known[key] = stage if is_same else copies.copy(stage, inputs)
        return known[key]


def _read(handle: tf.Tensor, dtype: tf.DType) -> Any:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype).numpy().tolist()
