"""Decides how a dataset of global batches is divided among the workers."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from strategies.collectives.communicator import Communicator
from strategies.collectives.host import Workers
from strategies.inputs import batch_spec as batches
from strategies.inputs import stages
from strategies.inputs.batch_spec import Layout
from strategies.inputs.division import DividedInput, warn_undivided
from strategies.inputs.feeds.base import IDLE, Feed, Route, different_lists, padded, retyped
from strategies.inputs.feeds.global_batches import GlobalBatches
from strategies.inputs.feeds.replica_batches import ReplicaBatches
from strategies.inputs.inspection import Pipeline, file_keys, names_digest, sharded
from strategies.inputs.rewriting import copies
from strategies.runtime.logs import logger
from tfdist_values import _tf

_Policy = tf.data.experimental.AutoShardPolicy

# The names of routes. Iterator checkpoints hold them, so they must not change.
PLAIN, DIVIDED = "iterator", "divided"
_RECORDS, _UNDIVIDED, _IDLE = "records", "undivided", "idle"


@dataclasses.dataclass
class Shards:
    """This worker's way to its input.

    Attributes:
        feed: What turns the pipeline's elements into steps.
        steps: Their number, or tf.data's constant for an infinite or unknown number.
        routes: By name, what makes each version of the pipeline that an iterator may read.
        choose: Names the route for a new iterator, given whether a graph makes that. It may be a
            collective.
        divided: What rewrites the pipeline, if the policy allows that.
    """

    feed: Feed
    steps: int
    routes: dict[str, Callable[[], Route]]
    choose: Callable[[bool], str] = lambda in_graph: PLAIN
    divided: DividedInput | None = None


def divide(
    dataset: tf.data.Dataset, pipeline: Pipeline, communicator: Communicator, options: Any
) -> Shards:
    """Follows the dataset's `auto_shard_policy`. This makes no exchange."""
    Layout(dataset.element_spec).require_rows()
    workers = communicator.workers
    policy = dataset.options().experimental_distribute.auto_shard_policy
    if policy == _Policy.AUTO and isinstance(dataset._variant_tensor, _tf.ops.EagerTensor):
        return _by_row(dataset, pipeline, communicator, options)
    if workers.size == 1:
        return _everything(dataset, communicator, options)
    if policy == _Policy.OFF:
        return _own(dataset, 0, communicator, options)
    if policy == _Policy.HINT:
        shard = sharded(_with_own_caches(dataset, workers), policy, workers.size, workers.index)
        return _own(shard, 0, communicator, options)
    if policy == _Policy.FILE:
        return _by_file(dataset, pipeline, communicator, options)
    return _everything(dataset, communicator, options)


def prepared(
    feed: Feed, leaves: Sequence[tf.data.Dataset], mark: int | None, options: Any
) -> Route:
    feed.place(options)
    return Route(feed, [feed.prepare(each, mark, feed.buffer(options)) for each in leaves])


def cardinality(dataset: tf.data.Dataset) -> int:
    known = tf.get_static_value(dataset.cardinality())
    return int(tf.data.UNKNOWN_CARDINALITY if known is None else known)


def _everything(
    dataset: tf.data.Dataset,
    communicator: Communicator,
    options: Any,
    to_run: Callable[[], tf.data.Dataset] | None = None,
) -> Shards:
    """Every worker runs the whole pipeline, but only the chief while that would write files.

    If `to_run` is given, it is called for the first iterator, and returns a version of `dataset`.
    """
    workers, layout = communicator.workers, Layout(dataset.element_spec)
    feed = GlobalBatches(communicator, layout)
    feed.place(options)

    @functools.cache
    def plain() -> Route:
        leaves = layout.flatten(to_run() if to_run else dataset)
        return prepared(feed, [leaves], None if workers.size > 1 else 0, options)

    @functools.cache
    def idle() -> Route:
        fillers = padded(None, IDLE, layout.specs, 1)
        # A filler's own shapes are narrower.
        return Route(feed, [retyped(fillers, plain().datasets[0].element_spec)])

    if to_run is None:
        plain()  # A dataset that a graph has made can only be extended in that graph.
    shards = Shards(feed, cardinality(dataset), {PLAIN: plain})
    found = stages.walk(dataset) if workers.index > 0 else []
    caches = list(filter(None, map(stages.cache_file, found)))
    has_snapshot = "Snapshot" in map(stages.kind, found)
    if caches or has_snapshot:
        shards.routes[_IDLE] = idle
        shards.choose = lambda in_graph: (
            PLAIN if all(map(stages.is_filled, caches)) and not has_snapshot else _IDLE
        )
    return shards


def _by_row(
    dataset: tf.data.Dataset, pipeline: Pipeline, communicator: Communicator, options: Any
) -> Shards:
    """Each row is loaded on one worker, if the first iterator finds that the pipeline allows it."""
    divided = DividedInput(dataset, pipeline, communicator, options)
    shards = _everything(dataset, communicator, options, divided.whole)
    shards.divided, choose_whole, whole = divided, shards.choose, PLAIN
    shards.routes |= {DIVIDED: divided.open, _RECORDS: divided.open_as_released}
    workers = communicator.workers
    if workers.size > 1 and len(names := pipeline.file_names() or []) >= workers.size:
        # Iterator checkpoints of commit c8a08e0 have that name for a division by file.
        whole, plain = _UNDIVIDED, shards.routes[PLAIN]

        def by_file() -> Route:
            try:
                shard = sharded(dataset, _Policy.FILE, workers.size, workers.index)
            except (tf.errors.NotFoundError, tf.errors.InvalidArgumentError):
                return plain()
            return _own(shard, names_digest(names), communicator, options).routes[PLAIN]()

        shards.routes |= {_UNDIVIDED: plain, PLAIN: by_file}

    def choose(in_graph: bool) -> str:
        if divided.is_used(in_graph):
            return DIVIDED
        return _IDLE if choose_whole(in_graph) == _IDLE else whole

    shards.choose = choose
    return shards


def _own(shard: tf.data.Dataset, mark: int, communicator: Communicator, options: Any) -> Shards:
    """Each worker has global batches of its own."""
    layout = Layout(shard.element_spec)
    feed = ReplicaBatches(communicator, layout, endless=False)
    route = prepared(feed, [_in_slices(layout.flatten(shard), communicator)], mark, options)
    endless = cardinality(shard) == tf.data.INFINITE_CARDINALITY
    steps = tf.data.INFINITE_CARDINALITY if endless else tf.data.UNKNOWN_CARDINALITY
    return Shards(feed, int(steps), {PLAIN: lambda: route})


def _by_file(
    dataset: tf.data.Dataset, pipeline: Pipeline, communicator: Communicator, options: Any
) -> Shards:
    workers, names = communicator.workers, pipeline.file_names(any_stage=True)
    if names is None:
        raise ValueError(
            "auto_shard_policy is FILE, but the dataset does not start from a list of files that "
            "it reads. Use AUTO or DATA."
        )
    if len(names) < workers.size:
        warn_undivided(workers, f"it has {len(names)} file(s) for {workers.size} workers")
        return _everything(dataset, communicator, options)
    shard = sharded(_with_own_caches(dataset, workers), _Policy.FILE, workers.size, workers.index)
    shards = _own(shard, names_digest(names), communicator, options)

    @functools.cache
    def compare_lists() -> str:
        keys = file_keys(pipeline.listed_files())
        digests = workers.gather_json(
            "the start of a list of files", zlib.crc32(ascii(keys).encode())
        )
        for worker, digest in enumerate(digests):
            if digest != digests[0]:
                raise different_lists(worker)
        return PLAIN

    shards.choose = lambda in_graph: compare_lists()
    return shards


def _with_own_caches(dataset: tf.data.Dataset, workers: Workers) -> tf.data.Dataset:
    """Gives each worker's shard its own cache files, as the named one would hold other rows."""
    chain = stages.chain(dataset)
    first = next((i for i, stage in enumerate(chain) if stages.cache_file(stage)), len(chain))
    if first == len(chain):
        return dataset
    if unknown := {stages.kind(stage) for stage in chain[first:] if not copies.can_copy(stage)}:
        logger.warning(
            "The cache %s cannot be renamed for each worker, as a %s stage follows it. Each "
            "worker must name a file of its own, or rows will be repeated.",
            stages.cache_file(chain[first]),
            min(unknown),
        )
        return dataset
    dataset = chain[first - 1]
    for stage in chain[first:]:
        path = stages.cache_file(stage)
        own = tf.constant(stages.own_cache(f"{path}.shard", workers.index, workers.size))
        dataset = copies.copy(stage, [dataset], **({"filename": own} if path else {}))
    return dataset


def _in_slices(leaves: tf.data.Dataset, communicator: Communicator) -> tf.data.Dataset:
    """Cuts a worker's own global batches for several steps, each of which is then a whole batch."""
    count, rotation = communicator.num_replicas, communicator.first_replica

    def slices(*batch: Any) -> tf.data.Dataset:
        return tf.data.Dataset.range(count).map(
            lambda index: tuple(batches.slice_rows(leaf, index, count, rotation) for leaf in batch)
        )

    def has_any_row(*leaves: Any) -> tf.Tensor:
        return tf.reduce_any([batches.count_rows(v) > 0 for v in leaves if batches.has_rows(v)])

    return leaves.flat_map(slices).filter(has_any_row)
