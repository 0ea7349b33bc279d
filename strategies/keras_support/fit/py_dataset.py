"""Has the workers load a `PyDataset`'s batches in turn.

That gives one device's batches only if a batch follows from its index, and from random generators
that no two workers have seeded alike. So at the start of each epoch, every worker but the chief
also loads its neighbour's first batch, with that neighbour's random states. If any gets something
else, the chief loads all batches from then on, as one device would.
"""

import collections
import concurrent.futures
import contextlib
import functools
import itertools
import pickle
import sys
import weakref
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from strategies.checkpoint import nests
from strategies.collectives.host import Workers
from strategies.inputs import in_turn, shard_policy
from strategies.inputs.dataset import DistributedDataset
from strategies.inputs.division import warn_undivided
from strategies.inputs.rewriting import python_code
from strategies.keras_support.resume import python_state
from strategies.runtime.logs import logger
from strategies.runtime.patching import setting
from tfdist_values import _tf

_ENDLESS = range(sys.maxsize)
_in_loader_process: Any = None


def loaded_in_turn(adapter: Any, whole: DistributedDataset) -> DistributedDataset | None:
    """Returns the steps of Keras's adapter, or None if every worker has to run that as it is.

    This is a collective.
    """
    source, workers = adapter.py_dataset, whole._feed.workers
    mine = [source.num_batches, python_code.describe_objects([source])]
    lengths, reports = zip(*workers.gather_json("the start of a PyDataset", mine), strict=True)
    if len(set(lengths)) > 1:
        return None
    if python_code.repeat_draws(reports):
        name = f"{type(source).__name__}.__getitem__"
        warn_undivided(workers, f"{name} {python_code.SEEDED_ALIKE}", may_silence=False)
        return None
    batches = _Batches(adapter, whole)
    routes = {shard_policy.PLAIN: lambda: _Pass(batches).route()}
    shards = shard_policy.Shards(batches.feed, whole._steps, routes)
    return DistributedDataset(shards, whole._pipeline, whole._transformed)


class _Indices:
    """Stands for a `PyDataset` while Keras's adapter says in which order it would index it."""

    def __init__(self, count: int) -> None:
        self.num_batches = count

    def __getitem__(self, index: int) -> tuple[int]:
        return (index,)


class _Batches:
    """What the passes over one `PyDataset` share.

    Attributes:
        epoch: How many epochs have begun. Their hooks may change what an index stands for.
        is_divided: Whether the workers load in turn, or None until they have first compared.
    """

    def __init__(self, adapter: Any, whole: DistributedDataset) -> None:
        self.source, self._adapter, self.pipeline = adapter.py_dataset, adapter, whole._pipeline
        self.feed = in_turn.HandedOutRows(whole._feed._communicator, whole._feed.layout)
        self.epoch = 0
        self.is_divided: bool | None = None
        adapter.enqueuer, adapter.on_epoch_begin = None, self._begin_epoch

    def _begin_epoch(self) -> None:
        type(self._adapter).on_epoch_begin(self._adapter)
        self.epoch += 1

    def leaves(self, batch: Any) -> tuple[Any, ...]:
        """Converts a batch to tensors, as the generator does that feeds one device."""
        batch, signature = self._adapter._standardize_batch(batch), self._adapter._output_signature
        return self.feed.layout.leaves(_tf.structure.normalize_element(batch, signature))

    def order(self) -> Sequence[int]:
        """Returns the indices of a new pass, in the chief's order. This is a collective."""
        if (count := self.source.num_batches) is None:
            return _ENDLESS
        with setting(self._adapter, py_dataset=_Indices(count)):
            own = np.array([index for (index,) in self._adapter._get_iterator()], np.int64)
        return self.feed.workers.broadcast_arrays("the order of a PyDataset", [own])[0].tolist()

    def compare(self, indices: Sequence[int]) -> dict[int, Any]:
        """Sets `is_divided`, given each worker's first index. Returns the batch that it loaded."""
        workers, source = self.feed.workers, self.source
        _take_chiefs_orders(workers, source)
        generators = python_code.generators([source])
        states, loaded = [python_state.stream(each) for each in generators], {}
        report = python_code.describe_objects([source])
        if workers.index < len(indices):
            loaded[indices[workers.index]] = source[indices[workers.index]]
        digests = [zlib.crc32(nests.encode(state).data) for state in states]
        after = [zlib.crc32(nests.encode(python_state.stream(each)).data) for each in generators]
        report["streams"] += [old for old, new in zip(digests, after, strict=True) if old != new]
        kinds = [type(each).__name__ for each in generators]
        mine = [states, kinds, report, [_digest(batch) for batch in loaded.values()]]
        rows = workers.gather_arrays("a PyDataset's first batches", [nests.encode(mine)])
        everyone = [nests.decode(data) for (data,) in rows]
        reports = [row[2] for row in everyone]
        is_same = python_code.have_same_data(reports) and not python_code.repeat_draws(reports)
        if is_same and 0 < workers.index <= len(indices):
            theirs, their_kinds, _, (digest,) = everyone[workers.index - 1]
            is_same = kinds == their_kinds
            if is_same:
                with _in_states(generators, theirs):
                    is_same = _digest(source[indices[workers.index - 1]]) == digest
        self.is_divided = all(workers.gather_json("the comparison of a PyDataset", is_same))
        if not self.is_divided and workers.index == 0:
            _warn_of_differences(type(source).__name__)
        return loaded


class _Pass(in_turn.Pass):
    """Goes through the batches once. Nothing is loaded before the first is asked for."""

    def __init__(self, batches: _Batches) -> None:
        super().__init__(batches.feed, batches.pipeline)
        self._batches, self._workers = batches, batches.feed.workers
        self._position, self._epoch, self._skipped_in = 0, -1, -1
        self._loader: _Loader | None = None

    @functools.cached_property
    def _order(self) -> Sequence[int]:
        return self._batches.order()

    def take(self) -> list[np.ndarray] | None:
        batches, workers = self._batches, self._workers
        if self._skipped_in == batches.epoch:  # A backup has its fingerprint, to compare with.
            self._position, self._skipped_in = self._position - 1, -1
            self._drop(1)
        if self._position >= len(self._order):
            return None
        # What the chief has loaded ahead by itself may have moved the dataset's state on.
        is_current = batches.is_divided is False and not batches.source.use_multiprocessing
        if self._loader is None or (self._epoch != batches.epoch and not is_current):
            self._start()
        if not self.received:
            left = len(self._order) - self._position
            loaders = range(min(workers.size if batches.is_divided else 1, left))
            assert self._loader is not None
            own = batches.leaves(self._loader.next()) if workers.index in loaders else None
            self.received.extend(self.feed.hand_out(loaders, own))
        self._position += 1
        return self.received.popleft()

    def skip(self, count: int) -> None:
        if self._batches.is_divided is None and self._order:
            self._start()
        if not self._batches.is_divided:
            return self._drop(count)
        self._stop()
        self._position = min(self._position + count, len(self._order))
        self._skipped_in = self._batches.epoch

    def _drop(self, count: int) -> None:
        for taken in itertools.islice(self, count):
            self.mark = self.skipped_mark = int(taken[0][0])

    def _start(self) -> None:
        self._stop()
        batches, workers, rest = self._batches, self._workers, self._order[self._position :]
        loaded = {} if batches.is_divided is False else batches.compare(rest[: workers.size])
        own = rest[workers.index :: workers.size]
        if not batches.is_divided:
            own = rest if workers.index == 0 else ()
        self._loader, self._epoch = _Loader(batches.source, own, loaded), batches.epoch

    def _stop(self) -> None:
        if self._loader is not None:
            self._loader.close()
        self._loader = None
        self.received.clear()


class _Loader:
    """Loads batches ahead, on the threads or processes that the dataset asks for."""

    def __init__(
        self, source: keras.utils.PyDataset, indices: Sequence[int], loaded: dict[int, Any]
    ) -> None:
        self._source, self._indices, self._loaded = source, iter(indices), loaded
        self._executor: concurrent.futures.Executor
        count = max(source.workers, 1)
        if source.use_multiprocessing and source.workers:
            self._executor = concurrent.futures.ProcessPoolExecutor(count, None, _adopt, (source,))
            self._load = _load_in_process
        else:
            self._executor = concurrent.futures.ThreadPoolExecutor(count, "tfdist-loading")
            self._load = source.__getitem__
        weakref.finalize(self, self._executor.shutdown, wait=False, cancel_futures=True)
        self._ahead: collections.deque[tuple[int, Any]] = collections.deque()
        self._ask_for(max(source.max_queue_size, count) if count > 1 else 2)

    def _ask_for(self, count: int) -> None:
        for index in itertools.islice(self._indices, count):
            future = None
            with contextlib.suppress(concurrent.futures.BrokenExecutor):
                future = None if index in self._loaded else self._executor.submit(self._load, index)
            self._ahead.append((index, future))

    def next(self) -> Any:
        self._ask_for(1)
        index, future = self._ahead.popleft()
        # A SIGTERM to the whole job ends the processes, and the last step must still be made.
        with contextlib.suppress(concurrent.futures.BrokenExecutor):
            if future is not None:
                return future.result()
        return self._loaded.pop(index) if index in self._loaded else self._source[index]

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)


def _adopt(source: keras.utils.PyDataset) -> None:
    global _in_loader_process
    _in_loader_process = source


def _load_in_process(index: int) -> Any:
    return _in_loader_process[index]


def _take_chiefs_orders(workers: Workers, source: keras.utils.PyDataset) -> None:
    """Many datasets shuffle a list of indices between epochs, with no seed."""
    own = nests.encode(python_state.attributes(source)["orders"])
    (chiefs,) = workers.broadcast_arrays("the order of a PyDataset's rows", [own])
    if not np.array_equal(own, chiefs):
        python_state.set_attributes(source, {"streams": {}, "orders": nests.decode(chiefs)})


@contextlib.contextmanager
def _in_states(generators: Sequence[Any], states: Sequence[Any]) -> Iterator[None]:
    own = list(map(python_state.stream, generators))
    try:
        list(map(python_state.set_stream, generators, states))
        yield
    finally:
        list(map(python_state.set_stream, generators, own))


def _digest(batch: Any) -> int:
    return zlib.crc32(pickle.dumps(batch, protocol=4))


@functools.cache
def _warn_of_differences(name: str) -> None:
    logger.warning(
        "The workers' batches differ, so the chief loads all of %s and the others use its rows. To "
        "share that work, make each batch follow from its index, and shuffle only an array of "
        "indices. If each worker is meant to have data of its own, use "
        "strategy.distribute_datasets_from_function.",
        name,
    )
