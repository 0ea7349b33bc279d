"""Ends a pipeline of tickets with this worker's share of the work on them."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from strategies.collectives.communicator import Communicator
from strategies.collectives.host import Workers
from strategies.inputs import batch_spec, stages
from strategies.inputs.batch_spec import Layout
from strategies.inputs.rewriting import functions
from strategies.inputs.rewriting.work import (
    Batched,
    Mapped,
    Packed,
    Ready,
    Work,
    each,
    pack,
    unpack,
)
from tfdist_values import _tf


class Stream(NamedTuple):
    """A dataset in two parts: what every worker runs, and what turns that into its elements."""

    tickets: tf.data.Dataset
    work: Work


class Division(enum.Enum):
    """What one worker loads."""

    SLICES = "the rows of its own replicas"
    BATCHES = "whole batches in turn, which it sends to the others"
    ROWS = "a fixed set of rows, which it caches and sends to the others"


class Loader:
    """Builds the end of a pipeline. Its elements are (is data, mark of the tickets, values).

    Args:
        work: What turns a ticket into a global batch.
        layout: That of such a batch.
        communicator: The replicas.
        as_released: As for `plan.make_plan`.
    """

    def __init__(
        self, work: Work, layout: Layout, communicator: Communicator, as_released: bool
    ) -> None:
        self._work, self._layout, self._communicator = work, layout, communicator
        self._as_released = as_released

    def everything(self, tickets: tf.data.Dataset) -> tf.data.Dataset:
        """Returns each global batch's leaves."""

        def load(*parts: Any) -> tf.data.Dataset:
            ticket = stages.element_of(tickets.element_spec, parts)
            mark = self._work.mark(ticket)
            leaves = self._layout.flatten(self._work.apply(_only(ticket, True), True))
            return leaves.map(lambda *values: (True, mark, values))

        return self._for_each(tickets, load)

    def slices(self, tickets: tf.data.Dataset) -> tf.data.Dataset:
        """Returns each local replica's leaves in turn. Those without rows are no data."""
        first, count = self._communicator.first_replica, self._communicator.num_replicas
        work = self._work
        assert isinstance(work, Batched)

        def cut(_: tf.Tensor, ticket: Any) -> tf.data.Dataset:
            mark = work.mark(ticket)

            def own(replica: tf.Tensor) -> Any:
                rows = tf.nest.map_structure(
                    lambda leaf: batch_spec.slice_rows(leaf, replica, count), ticket
                )
                return mark ^ first, rows

            return tf.data.Dataset.range(first, first + len(self._communicator.devices)).map(own)

        def load(mark: tf.Tensor, rows: Any) -> tf.data.Dataset:
            has_rows = batch_spec.count_rows(tf.nest.flatten(rows)[0]) > 0
            leaves = self._leaves(work.apply_to_slice(_only(rows, True)))
            return leaves.map(lambda *values: (has_rows, mark, values))

        return self._for_each(tickets.enumerate().flat_map(cut), load)

    def parts(self, tickets: tf.data.Dataset, division: Division) -> tf.data.Dataset:
        """Returns (the batch's or each row's owner, the leaves of this worker's part of it)."""
        work, index = self._work, self._communicator.workers.index
        dealt, opened = _dealt(Stream(tickets, work), self._communicator.workers)

        def load(*parts: Any) -> tf.data.Dataset:
            marks, owners, ticket = opened(parts)
            if division is Division.ROWS:
                assert isinstance(work, Batched)
                rows = tf.nest.map_structure(lambda v: tf.boolean_mask(v, owners == index), ticket)
                own = work.apply_to_slice(_only(rows, True))
            else:
                own = work.apply(_only(ticket, owners == index), True)
            # Cached rows have owners of their own. Others do not, on another number of workers.
            if work.is_cached or self._as_released:
                marks = batch_spec.fingerprint([marks, owners])
            return self._leaves(own).map(lambda *values: (True, marks ^ index, (owners, values)))

        return self._for_each(dealt, load)

    def _leaves(self, loaded: tf.data.Dataset) -> tf.data.Dataset:
        """Returns the one element's leaves, or fillers if this worker has no part in it."""
        specs = Layout(loaded.element_spec).specs
        return _or_else(self._layout.flatten(loaded), tuple(map(batch_spec.filler, specs)))

    def _for_each(self, dataset: tf.data.Dataset, load: Callable[..., Any]) -> tf.data.Dataset:
        """Loads several batches at once, unless a sequential map calls Python."""
        maps = _maps(self._work)
        sequential = [stage for stage in maps if stages.kind(stage) == "Map"]
        if self._as_released:
            at_once = 4 if maps and not sequential else 1
        else:
            at_once = 1 if any(map(stages.calls_python, sequential)) else 2
        if at_once == 1:
            return dataset.flat_map(load)
        return dataset.interleave(load, at_once, 1, tf.data.AUTOTUNE, deterministic=True)


def for_cache(stream: Stream, spec: Any, workers: Workers) -> Stream:
    """Does the work on a fixed share of the elements, of type `spec`, for a cache to hold."""
    blank = tf.fill([len(_tf.structure.get_flat_tensor_specs(spec))], "")
    dealt, opened = _dealt(stream, workers)
    source, *rest = stream.work.nodes()
    packed = rest[0] if rest and isinstance(rest[0], Packed) else None
    rest = rest[packed is not None :]

    def by_calls(*parts: Any) -> Any:
        mark, owner, ticket = opened(parts)

        def load() -> tf.Tensor:
            element = ticket if packed is None else unpack(packed.spec, ticket[2])
            return pack(spec, functions.called_with(element, _maps(stream.work)))

        return mark, owner, tf.cond(owner == workers.index, load, lambda: blank)

    def by_dataset(*parts: Any) -> tf.data.Dataset:
        mark, owner, ticket = opened(parts)
        own = stream.work.apply(_only(ticket, owner == workers.index), True)
        strings = _or_else(each(own, lambda element: pack(spec, element)), blank)
        return strings.map(lambda value: (mark, owner, value))

    # Calling a map's function takes a tenth of the time that making a dataset for each row does.
    are_calls = all(isinstance(n, Mapped) and stages.kind(n.stage) in stages.MAPS for n in rest)
    if isinstance(source, Ready) and are_calls:
        is_parallel = "ParallelMap" in map(stages.kind, _maps(stream.work))
        tickets = dealt.map(by_calls, tf.data.AUTOTUNE if is_parallel else None)
    else:
        tickets = dealt.flat_map(by_dataset)
    return Stream(tickets, Packed(Ready(is_read=True), spec, is_owned=True))


def _dealt(stream: Stream, workers: Workers) -> tuple[tf.data.Dataset, Callable[[Any], Any]]:
    """Gives the tickets owners in turn, unless a cache has.

    Returns:
        A dataset, and a function from the parts of its element to (mark, owner, ticket).
    """
    tickets, work = stream
    if not work.is_cached:
        dealt = tickets.enumerate().map(lambda i, t: (work.mark(t), i % workers.size, t))
        return dealt, lambda parts: parts

    def opened(ticket: Any) -> Any:
        key = work.key(ticket)
        return key[0] if len(key) == 1 else work.mark(ticket), work.owners(ticket), ticket

    return tickets, opened


def _maps(work: Work) -> list[Any]:
    return [node.stage for node in work.nodes() if stages.kind(node.stage) in stages.MAPS]


def _only(ticket: Any, is_wanted: Any) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensors(ticket).take(tf.cast(is_wanted, tf.int64))


def _or_else(dataset: tf.data.Dataset, default: Any) -> tf.data.Dataset:
    return dataset.concatenate(tf.data.Dataset.from_tensors(default)).take(1)
