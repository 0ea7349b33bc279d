"""Decides how a dataset is shared out, and stands for the result."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from strategies.cluster.report import logger
from strategies.cross_device.collectives import Collectives
from strategies.inputs import layout as batches
from strategies.inputs.feeds import Feed, GlobalBatches, ReplicaBatches, WholeBatches
from strategies.inputs.iterator import DistributedIterator
from strategies.inputs.layout import Layout
from strategies.inputs.pipeline import Pipeline, names_digest, sharded
from tfdist_values import _tf

_Policy = tf.data.experimental.AutoShardPolicy


class DistributedDataset(tf.distribute.DistributedDataset):
    """Yields each step's input for this worker's replicas."""

    def __init__(
        self, feed: Feed, datasets: Sequence[tf.data.Dataset], pipeline: Pipeline, steps: int
    ) -> None:
        self._feed, self._datasets, self._pipeline, self._steps = feed, datasets, pipeline, steps

    @property
    def element_spec(self) -> Any:
        return self._feed.element_spec

    @property
    def cardinality(self) -> int:
        """The number of steps, or tf.data's constant for an infinite or unknown number."""
        return self._steps

    def __iter__(self) -> DistributedIterator:
        if tf.inside_function():  # The graph may outlive this object.
            graph = tf.compat.v1.get_default_graph()
            graph._tfdist_inputs = [*getattr(graph, "_tfdist_inputs", ()), self]
        serial = tf.constant(self._pipeline.serial, tf.int64)
        return DistributedIterator(self._feed, list(map(iter, self._datasets)), serial, self)

    def _uncut(self) -> "DistributedDataset | None":
        """Returns the same steps as whole batches, or None if each worker has only its rows."""
        if not isinstance(self._feed, GlobalBatches):
            return None
        uncut = copy.copy(self)
        uncut._feed = WholeBatches(self._feed._collectives, self._feed.layout)
        return uncut

    def reduce(self, initial_state: Any, reduce_func: Callable[[Any, Any], Any]) -> Any:
        """Folds the steps into a state, as `tf.data.Dataset.reduce` does."""
        iterator = iter(self)

        def step(optional: Any, state: Any) -> tuple[Any, Any]:
            state = reduce_func(state, optional.get_value())
            return iterator.get_next_as_optional(), state

        return tf.while_loop(
            lambda optional, _: optional.has_value(),
            step,
            (iterator.get_next_as_optional(), initial_state),
            parallel_iterations=1,
        )[1]


def _for_loop(dataset: DistributedDataset, *loop: Any) -> None:
    _tf.autograph_control_flow.for_stmt(iter(dataset), *loop)


# Autograph would call `reduce`, which allows no `break` or `return`.
_tf.autograph_control_flow.for_loop_registry.register(DistributedDataset, _for_loop)


def distribute(
    dataset: tf.data.Dataset, collectives: Collectives, options: Any
) -> DistributedDataset:
    """Shares out a dataset of global batches."""
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(f"Only a tf.data.Dataset can be distributed, not {type(dataset).__name__}.")
    if _per_replica(options):
        raise ValueError("PER_REPLICA input needs strategy.distribute_datasets_from_function.")
    layout, pipeline = Layout(dataset.element_spec), Pipeline(dataset)
    layout.require_rows()
    several_workers, steps = collectives.workers.size > 1, _cardinality(dataset)
    own = _own_shard(dataset, pipeline, collectives) if several_workers else None
    if own is None:
        feed: Feed = GlobalBatches(collectives, layout)
        leaves, mark = layout.flatten(dataset), None if several_workers else 0
    else:
        shard, mark = own
        feed = ReplicaBatches(collectives, layout, endless=False)
        leaves = _in_shares(layout.flatten(shard), collectives)
        steps = steps if steps == tf.data.INFINITE_CARDINALITY else tf.data.UNKNOWN_CARDINALITY
    return _assemble(feed, [leaves], mark, pipeline, steps, options, collectives)


def from_function(
    dataset_fn: Callable[[tf.distribute.InputContext], tf.data.Dataset],
    collectives: Collectives,
    options: Any,
) -> DistributedDataset:
    workers, local = collectives.workers, len(collectives.devices)
    if _per_replica(options):
        count, ids = collectives.num_replicas, range(local)
        indices = [collectives.first_replica + replica for replica in ids]
    else:
        count, indices = workers.size, [workers.index]
    datasets = [
        dataset_fn(tf.distribute.InputContext(count, index, collectives.num_replicas))
        for index in indices
    ]
    if not isinstance(datasets[0], tf.data.Dataset):
        raise TypeError(f"dataset_fn must return a tf.data.Dataset, not {datasets[0]!r}.")
    layout, lengths = Layout(datasets[0].element_spec), list(map(_cardinality, datasets))
    endless = set(lengths) == {tf.data.INFINITE_CARDINALITY}
    steps = tf.data.INFINITE_CARDINALITY if endless else tf.data.UNKNOWN_CARDINALITY
    if workers.size == 1 and min(lengths) >= 0:
        steps = math.ceil(max(lengths) * len(datasets) / local)
    feed = ReplicaBatches(collectives, layout, endless)
    leaves = list(map(layout.flatten, datasets))
    return _assemble(feed, leaves, 0, Pipeline(datasets[0]), steps, options, collectives)


def agree_on_batch(batch: Any, collectives: Collectives, pipeline: Pipeline) -> Any:
    """Returns the chief's global batch, uncut. `pipeline` stands for wherever it comes from."""
    layout = Layout(
        tf.nest.map_structure(lambda v: v if v is None else tf.type_spec_from_value(v), batch)
    )
    feed, leaves = WholeBatches(collectives, layout), layout.leaves(batch)
    mark = batches.fingerprint(leaves) if collectives.workers.size > 1 else tf.constant(0, tf.int64)
    serial = tf.constant(pipeline.serial, tf.int64)
    return feed.element(feed.share_out(tf.constant(True), mark, serial, leaves)[1])


def _assemble(
    feed: Feed,
    leaves: Sequence[tf.data.Dataset],
    mark: int | None,
    pipeline: Pipeline,
    steps: int,
    options: Any,
    collectives: Collectives,
) -> DistributedDataset:
    options = options or tf.distribute.InputOptions()
    feed.to_device = options.experimental_fetch_to_device
    buffer = options.experimental_per_replica_buffer_size
    if isinstance(feed, ReplicaBatches):
        buffer *= len(collectives.devices)
    datasets = [feed.prepare(dataset, mark, buffer) for dataset in leaves]
    return DistributedDataset(feed, datasets, pipeline, int(steps))


def _per_replica(options: Any) -> bool:
    mode = getattr(options, "experimental_replication_mode", None)
    return mode == tf.distribute.InputReplicationMode.PER_REPLICA


def _cardinality(dataset: tf.data.Dataset) -> int:
    known = tf.get_static_value(dataset.cardinality())
    return int(tf.data.UNKNOWN_CARDINALITY if known is None else known)


def _own_shard(
    dataset: tf.data.Dataset, pipeline: Pipeline, collectives: Collectives
) -> tuple[tf.data.Dataset, int] | None:
    """Returns the part that this worker alone reads and a mark for the whole, if there is one."""
    workers = collectives.workers
    policy = dataset.options().experimental_distribute.auto_shard_policy
    if policy == _Policy.OFF:
        return dataset, 0
    if policy == _Policy.HINT:
        return sharded(dataset, policy, workers.size, workers.index), 0
    if policy == _Policy.DATA:
        return None
    forced = policy == _Policy.FILE
    names = pipeline.file_names(any_stage=forced)
    if names is None and forced:
        raise ValueError(
            "auto_shard_policy is FILE, but the dataset does not start from a list of files that "
            "it reads. Use AUTO or DATA."
        )
    if names is None:
        return None
    if len(names) < workers.size:
        logger.warning(
            "The dataset has %d file(s) for %d workers, so each worker reads all of them and "
            "keeps its rows. With more files, each would read only its own.",
            len(names),
            workers.size,
        )
        return None
    try:
        return sharded(dataset, _Policy.FILE, workers.size, workers.index), names_digest(names)
    except (tf.errors.NotFoundError, tf.errors.InvalidArgumentError):
        if forced:
            raise
        return None  # TensorFlow cannot rewrite this pipeline.


def _in_shares(leaves: tf.data.Dataset, collectives: Collectives) -> tf.data.Dataset:
    """Cuts a worker's own global batches for several steps, each of which is then a whole batch."""
    count, rotation = collectives.num_replicas, collectives.first_replica

    def shares(*batch: Any) -> tf.data.Dataset:
        return tf.data.Dataset.range(count).map(
            lambda index: tuple(batches.share(leaf, index, count, rotation) for leaf in batch)
        )

    def has_any_row(*share: Any) -> tf.Tensor:
        return tf.reduce_any([batches.count_rows(v) > 0 for v in share if batches.has_rows(v)])

    return leaves.flat_map(shares).filter(has_any_row)
