"""Rebuilds a pipeline over files so that each record is parsed on one worker only.

Every worker reads all records in one order, and shuffles, repeats and batches them unparsed, which
gives the batches of one device. The maps are put off until it is known whose each record is.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from strategies.collectives.communicator import Communicator
from strategies.inputs import batch_spec as batches
from strategies.inputs import graphs, stages
from strategies.inputs.agreement import Agreement, agree
from strategies.inputs.batch_spec import Layout
from strategies.inputs.inspection import Pipeline
from strategies.inputs.plan import Division, Plan
from tfdist_values import _tf

_STATE = "_tfdist_copy"


@dataclasses.dataclass(frozen=True, eq=False)
class _Stream:
    """Elements, and the work on them that has been put off.

    Attributes:
        dataset: Records, or once `packed` is set (fingerprint, owner, serialized element).
        deferred: The maps and batches that an element has yet to go through.
        packed: The type of the serialized elements, which are empty except on their owner.
    """

    dataset: tf.data.Dataset
    deferred: tuple[Any, ...] = ()
    packed: Any = None


@dataclasses.dataclass
class _Copy:
    """Kept on the user's stage, so that a shuffle or a cache carries on from `fit` to `fit`."""

    key: Any = None
    stream: _Stream | None = None
    seeds: Sequence[int] = ()
    builds: int = 0
    # Prefetching has gone an unknown way into further passes, which differs between workers.
    read_ahead: bool = False


def _copy_of(stage: Any) -> _Copy:
    return vars(stage).setdefault(_STATE, _Copy())


class Records:
    """One worker's version of a planned pipeline."""

    def __init__(self, plan: Plan, pipeline: Pipeline, communicator: Communicator) -> None:
        self._plan, self._pipeline, self._communicator = plan, pipeline, communicator
        self._workers = communicator.workers
        with tf.init_scope():
            divided = [graphs.reseeded(stage, self._workers.index) for stage in plan.divided]
        self._chain = [*plan.common, *divided]
        self._agreement: Agreement | None = None
        self._built: tuple[_Stream, tf.data.Dataset] | None = None
        self.layout = Layout(plan.parsed_spec)
        kinds = list(map(stages.kind, self._chain))
        self._stops_early = "Take" in kinds
        # For each shuffle, the first later stage that decides how often it is run.
        self._runner = {
            position: next((kind for kind in kinds[position:] if kind in ("Repeat", "Cache")), "")
            for position, stage in enumerate(self._chain)
            if stages.reshuffles(stage)
        }
        self._repeated = [
            _copy_of(self._chain[i]) for i, k in self._runner.items() if k == "Repeat"
        ]
        pipeline.on_step = self._note_step

    def _note_step(self, has_data: bool) -> None:
        for shuffle in self._repeated:
            shuffle.read_ahead = has_data or self._stops_early

    def dataset(self) -> tf.data.Dataset:
        """Returns the elements for the plan's feed. The first call is a collective."""
        if self._agreement is None:
            self._agreement = agree(self._chain, self._pipeline.listed_files(), self._workers)
        stream = self._stream(self._agreement)
        if self._built is None or self._built[0] is not stream:
            slices = self._plan.division is Division.SLICES
            elements = self._slices(stream) if slices else self._parts(stream)
            options = tf.data.Options()
            options.deterministic = True
            self._built = stream, elements.with_options(options)
        return self._built[1]

    def _stream(self, agreement: Agreement) -> _Stream:
        stream = None
        for position, stage in enumerate(self._chain):
            copy, common = _copy_of(stage), position < len(self._plan.common)
            # Only these two kinds are copied differently in the common part.
            deferred = not common and stages.kind(stage) in stages.MAPS | stages.BATCHES
            settings = agreement.file_order, agreement.cycle_length, position in agreement.filled
            cached = self._runner.get(position) == "Cache"
            key = (stream, deferred, cached, self._workers.index, self._workers.size, settings)
            if copy.key != key or copy.read_ahead:
                if stream is None:
                    copy.stream = _Stream(_reordered(stage, agreement.file_order))
                else:
                    copy.seeds = copy.seeds or agreement.seeds.get(position, ())
                    copy.stream = self._extended(stream, position, deferred, agreement)
                copy.key, copy.read_ahead, copy.builds = key, False, copy.builds + 1
            stream = copy.stream
        assert stream is not None
        return stream

    def _extended(
        self, stream: _Stream, position: int, deferred: bool, agreement: Agreement
    ) -> _Stream:
        stage = self._chain[position]
        kind, dataset = stages.kind(stage), stream.dataset
        changes: dict[str, Any] = {}
        if deferred:
            if kind in stages.BATCHES:
                dataset = dataset.batch(stage._batch_size, stage._drop_remainder)
            return _Stream(dataset, (*stream.deferred, stage), stream.packed)
        if position in agreement.filled:
            divided = stream.deferred or stream.packed is not None
            return self._packed(_Stream(stage), stage.element_spec) if divided else _Stream(stage)
        if kind == "Cache":
            if stream.deferred:
                stream = self._packed(stream, stage.element_spec)
            if path := stages.cache_file(stage):
                changes["filename"] = own_cache(path, self._workers.index, self._workers.size)
        elif self._runner.get(position) == "Cache":
            # A pass that is left near its end may have completed the cache on only some workers.
            changes = _first_order(_copy_of(stage).seeds)
        elif kind == "Shuffle":
            copy = _copy_of(stage)
            # A new copy starts from its first order, which must not be the last copy's again.
            offset = copy.builds if stages.reshuffles(stage) else 0
            changes = {"seed": copy.seeds[0], "seed2": copy.seeds[1] ^ offset}
        elif kind in stages.INTERLEAVES and agreement.cycle_length and stage._cycle_length < 0:
            changes["cycle_length"] = agreement.cycle_length
        dataset = stages.repeat_on(stream.dataset, stage, **changes)
        return dataclasses.replace(stream, dataset=dataset)

    def _owned(self, stream: _Stream) -> tf.data.Dataset:
        """Returns (fingerprint, owner, element), and deals out what has no owner yet."""
        if stream.packed is not None:
            return stream.dataset
        return stream.dataset.enumerate().map(
            lambda index, value: (_fingerprint(value), index % self._workers.size, value)
        )

    def _packed(self, stream: _Stream, spec: Any) -> _Stream:
        """Does the deferred work for this worker's elements, as a cache comes next."""
        blank = tf.fill([len(_tf.structure.get_flat_tensor_specs(spec))], "")

        def pack(value: Any) -> tf.Tensor:
            tensors = _tf.structure.to_tensor_list(spec, value)
            return tf.stack([tf.io.serialize_tensor(tensor) for tensor in tensors])

        def row(mark: tf.Tensor, owner: tf.Tensor, value: Any) -> Any:
            def parse() -> tf.Tensor:
                unpacked = value if stream.packed is None else _unpack(stream.packed, value)
                return pack(stages.mapped(unpacked, stream.deferred))

            return mark, owner, tf.cond(owner == self._workers.index, parse, lambda: blank)

        def batch(mark: tf.Tensor, owner: tf.Tensor, value: Any) -> tf.data.Dataset:
            own = _parsed(stream, value, owner == self._workers.index)
            data = _or_else(own.map(lambda *element: pack(stages.element_of(spec, element))), blank)
            return data.map(lambda strings: (mark, owner, strings))

        if any(stages.kind(stage) in stages.BATCHES for stage in stream.deferred):
            return _Stream(self._owned(stream).flat_map(batch), packed=spec)
        parallel = any(stages.kind(stage) == "ParallelMap" for stage in stream.deferred)
        calls = tf.data.AUTOTUNE if parallel else None
        return _Stream(self._owned(stream).map(row, num_parallel_calls=calls), packed=spec)

    def _slices(self, stream: _Stream) -> tf.data.Dataset:
        """Returns (has rows, mark, leaves) for each local replica in turn."""
        first, count = self._communicator.first_replica, self._communicator.num_replicas

        def cut(_: tf.Tensor, records: Any) -> tf.data.Dataset:
            mark = _fingerprint(records)

            def cut(replica: tf.Tensor) -> Any:
                own = tf.nest.map_structure(
                    lambda v: batches.slice_rows(v, replica, count), records
                )
                return mark ^ first, own

            return tf.data.Dataset.range(first, first + len(self._communicator.devices)).map(cut)

        def parse(mark: tf.Tensor, records: Any) -> tf.data.Dataset:
            has_rows = batches.count_rows(tf.nest.flatten(records)[0]) > 0
            leaves = self._leaves(_parsed(stream, records, True, whole=False))
            return leaves.map(lambda *values: (has_rows, mark, values))

        return _each(stream.dataset.enumerate().flat_map(cut), parse, stream)

    def _parts(self, stream: _Stream) -> tf.data.Dataset:
        """Returns (True, mark, (the batch's or each row's owner, this worker's leaves))."""
        index = self._workers.index

        def parse(marks: tf.Tensor, owners: tf.Tensor, value: Any) -> tf.data.Dataset:
            if self._plan.division is Division.ROWS:
                own = _parsed(stream, tf.boolean_mask(value, owners == index), True, whole=False)
            else:
                own = _parsed(stream, value, owners == index)
            mark = batches.fingerprint([marks, owners]) ^ index
            return self._leaves(own).map(lambda *values: (True, mark, (owners, values)))

        return _each(self._owned(stream), parse, stream)

    def _leaves(self, parsed: tf.data.Dataset) -> tf.data.Dataset:
        """Returns the one element's leaves, or fillers if this worker has no part in it."""
        specs = Layout(parsed.element_spec).specs
        return _or_else(self.layout.flatten(parsed), tuple(map(batches.filler, specs)))


def own_cache(path: str, index: int, workers: int) -> str:
    """Returns the file for one worker's part of what `cache(path)` would hold."""
    return f"{path}.worker-{index}-of-{workers}"


def _first_order(seeds: Sequence[int]) -> dict[str, Any]:
    """Returns the settings with which a shuffle takes its first order at every pass."""
    numbers = tf.raw_ops.RandomDataset(
        seed=seeds[0], seed2=seeds[1], output_types=[tf.int64], output_shapes=[[]]
    )
    drawn = tf.data.experimental.from_variant(numbers, tf.TensorSpec([], tf.int64))
    seed, seed2 = drawn.take(2).batch(2).get_single_element()
    return {"seed": seed, "seed2": seed2, "reshuffle_each_iteration": False}


def _reordered(source: Any, order: Sequence[int]) -> tf.data.Dataset:
    if not order:
        return source
    if stages.kind(source) == "Csv":
        return stages.csv_reader(source, tf.gather(source._filenames, order))
    columns = [tf.gather(tensor, order) for tensor in source._tensors]
    return tf.data.Dataset.from_tensor_slices(
        tf.nest.pack_sequence_as(source.element_spec, columns)
    )


def _parsed(stream: _Stream, value: Any, wanted: Any, whole: bool = True) -> tf.data.Dataset:
    """Returns a dataset of one element after its deferred work, or of none if it is not wanted."""
    dataset = tf.data.Dataset.from_tensors(value).take(tf.cast(wanted, tf.int64))
    for stage in stream.deferred:
        if stages.kind(stage) in stages.BATCHES:
            dataset = dataset.unbatch()
    if stream.packed is not None:
        dataset = dataset.map(lambda strings: _unpack(stream.packed, strings))
    for stage in stream.deferred:
        if whole or stages.kind(stage) in stages.MAPS:
            dataset = stages.repeat_on(dataset, stage)
        else:
            dataset = dataset.batch(stage._batch_size)  # A part of a batch is no remainder.
    return dataset


def _each(
    dataset: tf.data.Dataset, parse: Callable[..., tf.data.Dataset], stream: _Stream
) -> tf.data.Dataset:
    """Parses several elements at once only if the user let every map run in parallel."""
    maps = [kind for kind in map(stages.kind, stream.deferred) if kind in stages.MAPS]
    if set(maps) != {"ParallelMap"}:
        return dataset.flat_map(parse)
    return dataset.interleave(parse, 4, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)


def _or_else(dataset: tf.data.Dataset, default: Any) -> tf.data.Dataset:
    return dataset.concatenate(tf.data.Dataset.from_tensors(default)).take(1)


def _unpack(spec: Any, strings: tf.Tensor) -> Any:
    flat = _tf.structure.get_flat_tensor_specs(spec)
    tensors = [tf.io.parse_tensor(strings[i], each.dtype) for i, each in enumerate(flat)]
    return graphs.restored(spec, tensors)


def _fingerprint(value: Any) -> tf.Tensor:
    return batches.fingerprint([leaf for leaf in tf.nest.flatten(value) if leaf is not None])
