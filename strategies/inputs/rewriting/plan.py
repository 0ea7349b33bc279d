"""Splits a pipeline into the stages that every worker runs on tickets, and the work on those."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from strategies.collectives.host import Workers
from strategies.inputs import stages
from strategies.inputs.rewriting import copies, draws, loading, readers, work
from strategies.inputs.rewriting.agreement import Agreement, IndivisibleError
from strategies.inputs.rewriting.functions import Body
from strategies.inputs.rewriting.loading import Division, Stream
from strategies.inputs.stages import Effect

# These make one element of each, so they can be put off.
_ELEMENT_WISE = stages.MAPS | {"DenseToRagged", "Restructured"}
_JOINS = frozenset({"Zip", "Concatenate", "DirectedInterleave"})
# Any other stage chooses or orders rows by what they hold, so the maps before it cannot wait.
_BLIND = _ELEMENT_WISE | _JOINS | stages.BATCHES | stages.POSITIONAL | {"Cache"}
_ENDLESS = 1 << 62


@dataclasses.dataclass(frozen=True)
class Plan:
    """A pipeline in the parts that run in different places.

    Attributes:
        stream: The tickets of the global batches, and the work that turns them into batches.
        division: What one worker loads.
        final: Maps of whole batches that can only run once the workers have joined their rows.
        origins: The user's stage for each shuffle and cache among the tickets' stages, by id.
        variables: The handle and dtype of each variable that counts a map's random draws.
        is_worthwhile: Whether dividing the work saves more than it costs.
        undivided: Says why every worker runs a costly map on all rows nevertheless, if one does.
    """

    stream: Stream
    division: Division
    final: Sequence[Any]
    origins: dict[int, Any]
    variables: Sequence[tuple[tf.Tensor, tf.DType]]
    is_worthwhile: bool
    undivided: str | None


class _UndividedCacheError(Exception):
    """The rows of a cache cannot stay on one worker each, as they could not be joined again."""


def make_plan(
    dataset: tf.data.Dataset, agreement: Agreement, workers: Workers, as_released: bool = False
) -> Plan:
    """Plans a pipeline. This makes no exchange, and gives the same answers on every worker.

    Args:
        dataset: The user's.
        agreement: What the workers have settled about it.
        workers: Those that divide it.
        as_released: Whether to build the very stages that commit f455b45 did for a pipeline over
            files. An iterator checkpoint that it wrote fits no others.

    Raises:
        IndivisibleError: The workers cannot be made to go through the same tickets.
    """
    try:
        return _Planner(dataset, agreement, workers, as_released, workers.size > 1).plan()
    except _UndividedCacheError:
        return _Planner(dataset, agreement, workers, as_released, divides_caches=False).plan()


class _Planner:
    """Gives each stage a `Stream`, from the sources on."""

    def __init__(
        self,
        dataset: tf.data.Dataset,
        agreement: Agreement,
        workers: Workers,
        as_released: bool,
        divides_caches: bool,
    ) -> None:
        self._agreement, self._workers, self._as_released = agreement, workers, as_released
        self._divides_caches = divides_caches
        self._stages = self._upstream(readers.hoisted(stages.unwrapped(dataset)))
        self._later = stages.later_kinds(self._stages[-1], inputs=self._inputs)
        self._origins: dict[int, Any] = {}
        # For each stage that every worker runs on all rows, the first later one that needs that.
        self._needed_by: dict[int, Any] = {}
        for stage in self._stages:
            for source in self._inputs_needed_by(stage):
                for each in self._upstream(source):
                    self._needed_by.setdefault(id(each), stage)

    def _inputs(self, stage: Any) -> list[Any]:
        return [] if id(stage) in self._agreement.filled else readers.hoisted_inputs(stage)

    def _upstream(self, stage: Any) -> list[Any]:
        return stages.walk(stage, inputs=self._inputs)

    def _reads_files(self, stage: Any) -> bool:
        found = self._upstream(stage)
        return any(stages.reads_files(s) or id(s) in self._agreement.filled for s in found)

    def _inputs_needed_by(self, stage: Any) -> list[Any]:
        """Returns the inputs of a stage whose elements cannot be replaced by tickets."""
        kind, inputs = stages.kind(stage), self._inputs(stage)
        if kind == "Cache":
            is_cheap = all(map(stages.is_arithmetic, self._upstream(stage)))
            is_whole = not self._divides_caches or (_JOINS - {"Zip"}) & self._later[id(stage)]
            return inputs if is_whole or (is_cheap and not self._reads_files(stage)) else []
        return inputs[:1] if kind == "DirectedInterleave" else [] if kind in _BLIND else inputs

    def plan(self) -> Plan:
        if not self._as_released:
            self._check_shuffles()
        streams: dict[int, Stream] = {}
        for stage in self._stages:
            stream = self._stream(stage, [streams[id(source)] for source in self._inputs(stage)])
            kind = stages.kind(stream.tickets)
            if kind in ("Shuffle", "Random", "Cache") and kind == stages.kind(stage):
                self._origins[id(stream.tickets)] = stage
            streams[id(stage)] = stream
        nodes = stream.work.nodes()
        division, final, batch = self._division(stream.work)
        is_cheap = all(stages.is_arithmetic(node.stage) for node in nodes if node.stage is not None)
        pays = division is Division.SLICES or not is_cheap or self._reads_files(self._stages[-1])
        return Plan(
            Stream(stream.tickets, batch),
            division,
            final,
            self._origins,
            [v for node in nodes if isinstance(node, work.Drawn) for v in node.draws.variables],
            is_worthwhile=pays and not isinstance(stream.work, work.Ready),
            undivided=next(filter(None, map(self._why_undivided, self._stages)), None),
        )

    def _check_shuffles(self) -> None:
        """Raises where a shuffle's order depends on how far each worker has read ahead."""
        paths = {id(self._stages[-1]): 1}
        for stage in reversed(self._stages):
            for source in self._inputs(stage):
                paths[id(source)] = paths.get(id(source), 0) + paths[id(stage)]
            if stages.reshuffles(stage) and paths[id(stage)] > 1:
                raise IndivisibleError("several branches take their orders from one shuffle")
            earlier = self._upstream(stage) if stages.kind(stage) == "Cache" else []
            if any(map(stages.reshuffles, earlier)):
                later = self._later[id(stage)]
                may_stay_unfilled = stages.splits(later) or later & _JOINS
                if may_stay_unfilled or stages.RESTARTS & set(map(stages.kind, earlier)):
                    raise IndivisibleError("it caches a shuffle that may run more than once")

    def _stream(self, stage: Any, inputs: list[Stream]) -> Stream:
        kind = stages.kind(stage)
        if id(stage) not in self._needed_by and id(stage) not in self._agreement.filled:
            is_ready = all(isinstance(stream.work, work.Ready) for stream in inputs)
            if kind in _ELEMENT_WISE:
                return self._mapped(stage, inputs[0])
            if kind == "Tensor":
                return Stream(tf.data.Dataset.range(1), work.Constant(stage=stage))
            if id(stage) in self._agreement.indexed and not self._as_released:
                return Stream(readers.indexed(self._copy(stage, inputs)), work.Record())
            # Batching records on their own worker lets the workers compare them first.
            if kind in stages.BATCHES and (not is_ready or self._reads_files(stage)):
                return self._batched(stage, inputs[0])
            if kind in _JOINS and not is_ready:
                return _joined(stage, inputs)
            if kind == "Cache" and not is_ready:
                if _batches_since_cache(inputs[0].work):
                    raise _UndividedCacheError
                inputs = [loading.for_cache(inputs[0], stage.element_spec, self._workers)]
            if not is_ready:
                return Stream(self._copy(stage, inputs), inputs[0].work)
        stream = Stream(self._copy(stage, inputs), work.Ready(self._reads_files(stage)))
        if self._as_released and id(stage) in self._agreement.filled:
            kinds = set(map(stages.kind, stages.chain(stage)))
            if kinds & (stages.MAPS | stages.BATCHES):
                return loading.for_cache(stream, stage.element_spec, self._workers)
        return stream

    def _copy(self, stage: Any, inputs: list[Stream]) -> Any:
        """Returns the version of a stage that every worker runs, with the chief's settings."""
        kind, agreement = stages.kind(stage), self._agreement
        if id(stage) in agreement.filled or _is_counter(stage) or kind in ("Range", "Tensor"):
            return stage
        if not copies.can_copy(stage):
            raise IndivisibleError(f"it has a {kind} stage")
        if (effects := stages.effects(stage)) and not self._as_released:
            effect = next(each for each in Effect if each in effects)
            raise IndivisibleError(
                f"{stages.describe(stage)} {effect.value} before the batches are formed"
            )
        changes: dict[str, Any] = {}
        if (order := agreement.row_orders.get(id(stage))) is not None:
            columns = [tf.gather(column, order) for column in stages.columns(stage)]
            changes = {"filenames": columns[0]} if kind == "Csv" else {"tensors": columns}
        if kind in stages.INTERLEAVES and agreement.cycle_length and stage._cycle_length < 0:
            changes["cycle_length"] = tf.constant(agreement.cycle_length, tf.int64)
        if (path := stages.cache_file(stage)) and self._workers.size > 1:
            own = stages.own_cache(path, self._workers.index, self._workers.size)
            changes["filename"] = tf.constant(own)
        tickets = [stream.tickets for stream in inputs]
        is_same = [*map(id, tickets)] == [*map(id, stages.inputs(stage))] and not changes
        is_parallel = kind.startswith("Parallel")  # Its copy has a deterministic order.
        return stage if is_same and not is_parallel else copies.copy(stage, tickets, **changes)

    def _mapped(self, stage: Any, stream: Stream) -> Stream:
        tickets, effects = stream.tickets, stages.effects(stage)
        may_fuse = stages.kind(tickets) == "Shuffle" and "Repeat" in self._later[id(stage)]
        if may_fuse and not self._as_released and not _is_identity(stage):
            # tf.data would fuse the two where no map parts them, and then draw other seeds.
            tickets = tickets.take(_ENDLESS)
        if Effect.SEEDED in effects and (self._as_released or not draws.is_repeatable(stage)):
            stage = draws.reseeded(stage, self._workers.index)
        has_state = effects & {Effect.SEEDED, Effect.WRITE} and not self._as_released
        if not has_state or not (drawn := draws.Draws(stage)):
            return Stream(tickets, work.Mapped([stream.work], stage))
        if not drawn.is_separable:
            raise IndivisibleError(
                f"what {stages.describe(stage)} draws or stores depends on the rows before"
            )
        tickets = work.each(tickets, lambda ticket: (ticket, *drawn.draw()))
        return Stream(tickets, work.Drawn(stream.work, stage, drawn))

    def _batched(self, stage: Any, stream: Stream) -> Stream:
        tickets, rows = stream.tickets, stream.work
        spec = tickets.element_spec
        if not self._as_released and not all(map(_has_one_shape, tf.nest.flatten(spec))):

            def packed(ticket: Any) -> tuple[Any, ...]:
                owner = stream.work.owners(ticket) if stream.work.is_cached else 0
                return stream.work.mark(ticket), owner, work.pack(spec, ticket)

            if _batches_since_cache(rows):
                raise _UndividedCacheError
            tickets, rows = work.each(tickets, packed), work.Packed(rows, spec, rows.is_cached)
        batches = tickets.batch(stage._batch_size, stage._drop_remainder)
        return Stream(batches, work.Batched(rows, stage, are_full=self._as_released))

    def _division(self, whole: work.Work) -> tuple[Division, list[Any], work.Work]:
        """Returns what one worker loads, the final maps, and the work before those."""
        batch, maps = whole, list[work.Work]()
        while isinstance(batch, (work.Mapped, work.Drawn)):
            batch, maps = batch.parts[0], [batch, *maps]
        specs, is_plain = [], isinstance(batch, work.Batched)
        if is_plain:  # The widths of a padded or sparse batch depend on all of its rows.
            specs = tf.nest.flatten(batch.stage.element_spec)
            is_plain = stages.kind(batch.stage) != "PaddedBatch"
            is_plain &= not any(isinstance(spec, tf.SparseTensorSpec) for spec in specs)
        if self._as_released:
            is_plain &= sum(isinstance(node, work.Batched) for node in whole.nodes()) == 1
        if not (depth := _batches_since_cache(whole)):
            is_sliced = is_plain and not maps and not whole.is_cached
            return Division.SLICES if is_sliced else Division.BATCHES, [], whole
        final = [node.stage for node in maps]
        are_pure = self._as_released or all(
            stages.kind(stage) in stages.MAPS and stages.effects(stage) <= {Effect.READ}
            for stage in final
        )
        is_dense = all(isinstance(spec, tf.TensorSpec) for spec in specs)
        if depth > 1 or not (is_plain and is_dense and are_pure):
            raise _UndividedCacheError
        return Division.ROWS, final, batch

    def _why_undivided(self, stage: Any) -> str | None:
        if readers.has_work(stage):
            return f"the work in {stages.describe(stage)} cannot be moved out of it"
        needer = self._needed_by.get(id(stage))
        if needer is None or stages.kind(stage) not in stages.MAPS or stages.is_arithmetic(stage):
            return None
        if stages.reads_files(needer):  # The map makes the names of files, of which there are few.
            return None
        return f"a {stages.kind(needer)} stage needs the results of {stages.describe(stage)}"


def _joined(stage: Any, inputs: list[Stream]) -> Stream:
    if stages.kind(stage) == "Zip":
        if sum(stream.work.is_cached for stream in inputs) > 1:
            raise _UndividedCacheError
        tickets = tf.data.Dataset.zip(tuple(stream.tickets for stream in inputs))
        return Stream(tickets, work.Zipped([stream.work for stream in inputs], stage))
    branches = inputs if stages.kind(stage) == "Concatenate" else inputs[1:]
    chosen = work.Chosen([b.work for b in branches], [b.tickets.element_spec for b in branches])
    alike = [
        work.each(branch.tickets, functools.partial(chosen.ticket, index))
        for index, branch in enumerate(branches)
    ]
    if stages.kind(stage) == "Concatenate":
        return Stream(alike[0].concatenate(alike[1]), chosen)
    spec = alike[0].element_spec
    return Stream(copies.copy(stage, [inputs[0].tickets, *alike], element_spec=spec), chosen)


def _batches_since_cache(node: work.Work) -> int:
    """Counts the batches that join rows which are cached on different workers."""
    below = [_batches_since_cache(part) for part in node.parts if part.is_cached]
    return max(below) + isinstance(node, work.Batched) if below else 0


def _has_one_shape(spec: Any) -> bool:
    return isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined()


def _is_counter(stage: Any) -> bool:
    """Whether a stage is the range that `enumerate` zips with, which TensorFlow hides."""
    if stages.kind(stage) != "Variant" or stage.element_spec != tf.TensorSpec([], tf.int64):
        return False
    return (count := int(stage.cardinality())) == tf.data.INFINITE_CARDINALITY or count >= _ENDLESS


def _is_identity(stage: Any) -> bool:
    """Whether tf.data drops a map, because it returns its arguments."""
    if stages.kind(stage) not in stages.MAPS:
        return stages.kind(stage) == "Restructured"
    body = Body(stage)
    results = list(body.results)
    for index in range(len(results)):
        while results[index][0].op.type == "Identity":
            results[index] = results[index][0].inputs[0]
    return results == body.arguments and not stages.effects(stage)
