"""A dataset that has been divided among the replicas."""

import contextlib
import copy
import math
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, cast

import tensorflow as tf

from strategies.collectives.communicator import Communicator
from strategies.inputs import batch_spec as batches
from strategies.inputs import gpu_prefetch, shard_policy
from strategies.inputs.batch_spec import Layout
from strategies.inputs.feeds.base import Feed, Route
from strategies.inputs.feeds.global_batches import GlobalBatches, WholeBatches
from strategies.inputs.feeds.replica_batches import ReplicaBatches
from strategies.inputs.inspection import Pipeline
from strategies.inputs.iterator import DistributedIterator
from strategies.inputs.shard_policy import PLAIN
from strategies.inputs.specs import Components, DistributedDatasetSpec
from tfdist_values import _tf

_Transform = Callable[[tf.data.Dataset], tf.data.Dataset]


class DistributedDataset(tf.distribute.DistributedDataset):
    """Yields each step's input for this worker's replicas."""

    _prefetches_to_gpus = _is_uncut = False
    # Only for a pipeline in which making an iterator changes nothing, as it would a shuffle's seed.
    _opens_on_first_use = False
    # Only for a pipeline whose passes are all alike, and are read eagerly. One tf.data iterator
    # then serves them all, as a new one takes 5 ms for each of the pipeline's functions.
    _has_equal_passes = False
    _latest: Callable[[], DistributedIterator | None] = staticmethod(lambda: None)

    def __init__(
        self,
        shards: shard_policy.Shards,
        pipeline: Pipeline,
        transformed: Callable[[_Transform], "DistributedDataset"],
    ) -> None:
        self._feed, self._steps, self._routes = shards.feed, shards.steps, shards.routes
        self._shards, self._pipeline, self._transformed = shards, pipeline, transformed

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
        iterator = DistributedIterator.of(self, *self._route(tf.inside_function()))
        if iterator._repeats:
            iterator._take_over(self._latest())
            self._latest = weakref.ref(iterator)
        return iterator

    def _route(self, in_graph: bool, name: str | None = None) -> tuple[str, Route]:
        """Opens a route, by default the one that a new iterator takes. This may be a collective."""
        with tf.init_scope():
            name = name or self._shards.choose(in_graph)
            route = self._routes[name]()
        if self._is_uncut and isinstance(route.feed, GlobalBatches):
            is_own = route.feed is self._shards.feed
            route = route._replace(feed=self._feed if is_own else route.feed.uncut())
        return name, route

    def _iterators(self, route: Route, repeats: bool) -> list[Any]:
        datasets = [d.take(self._steps + 1).repeat() if repeats else d for d in route.datasets]
        if self._prefetches_to_gpus and tf.executing_eagerly():
            return route.feed.gpu_iterators(datasets)
        return list(map(iter, datasets))

    def __tf_tracing_type__(self, context: Any) -> tf.types.experimental.TraceType:
        """Datasets with the same kind of element and feed share a trace."""
        _, route = self._route(in_graph=True)
        specs = map(tf.type_spec_from_value, route.datasets)
        return DistributedDatasetSpec(_Argument, route.feed, specs)

    def _components(self) -> Components:
        numbers = (tf.convert_to_tensor(n, tf.int64) for n in (self._pipeline.serial, self._steps))
        return Components(tuple(self._route(in_graph=True)[1].datasets), *numbers)

    def _uncut(self) -> "DistributedDataset | None":
        """Returns the same steps as whole batches, or None if each worker has only its rows.

        This may be a collective.
        """
        divided = self._shards.divided
        feed = divided.feed if divided is not None and divided.is_used(False) else self._feed
        if not isinstance(feed, GlobalBatches):
            return None
        uncut = copy.copy(self)
        uncut._feed, uncut._is_uncut = cast(GlobalBatches, self._feed).uncut(), True
        return uncut

    def prefetch_to_devices(self) -> "DistributedDataset":
        """Returns the same steps, with each replica's rows copied to its GPU ahead of time.

        Call it after any `map` or `prefetch`. Its iterators must be read outside `tf.function`, and
        cannot be checkpointed. It changes nothing on CPUs, or for batches that hold anything but
        dense numbers with rows.

        Examples:
            >>> strategy = strategies.MirroredStrategy(["CPU:0", "CPU:1"])
            >>> rows = tf.data.Dataset.range(4).batch(4)
            >>> dataset = strategy.experimental_distribute_dataset(rows)
            >>> len(list(dataset.prefetch_to_devices()))
            1
        """
        return self._with_gpu_prefetch(True)

    def _with_gpu_prefetch(self, is_wanted: bool) -> "DistributedDataset":
        result, feed = copy.copy(self), self._feed
        can_prefetch = gpu_prefetch.can_prefetch(feed._communicator, feed._specs)
        result._prefetches_to_gpus = is_wanted and feed.to_device and can_prefetch
        return result

    def map(self, map_func: Callable[..., Any], *args: Any, **kwargs: Any) -> "DistributedDataset":
        """Returns what distributing the dataset after `tf.data.Dataset.map` would have.

        Args:
            map_func: A function of the global batch.
            *args: As for `tf.data.Dataset.map`.
            **kwargs: The same.

        Examples:
            >>> strategy = strategies.MirroredStrategy(["CPU:0", "CPU:1"])
            >>> rows = tf.data.Dataset.range(4).batch(4)
            >>> dataset = strategy.experimental_distribute_dataset(rows)
            >>> next(iter(dataset.map(tf.square))).values[1].numpy().tolist()
            [4, 9]
        """
        return self._transformed(lambda dataset: dataset.map(map_func, *args, **kwargs))

    def prefetch(self, buffer_size: int, name: str | None = None) -> "DistributedDataset":
        """Returns what distributing the dataset after `tf.data.Dataset.prefetch` would have.

        Args:
            buffer_size: The number of global batches to load ahead.
            name: As for `tf.data.Dataset.prefetch`.

        Examples:
            >>> strategy = strategies.MirroredStrategy(["CPU:0", "CPU:1"])
            >>> rows = tf.data.Dataset.range(4).batch(4)
            >>> dataset = strategy.experimental_distribute_dataset(rows)
            >>> len(list(dataset.prefetch(2)))
            1
        """
        return self._transformed(lambda dataset: dataset.prefetch(buffer_size, name))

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


class _Argument(DistributedDataset, _tf.composite_tensor.CompositeTensor):
    """What a `tf.function` gets for a distributed dataset."""

    def __init__(self, feed: Feed, parts: Components) -> None:
        def refuse(_: _Transform) -> NoReturn:
            raise TypeError("Call map or prefetch before passing the dataset to a tf.function.")

        shards = shard_policy.Shards(
            feed, parts.steps, {PLAIN: lambda: Route(feed, parts.datasets)}
        )
        super().__init__(shards, cast(Pipeline, parts), refuse)  # Only its serial is read.

    @property
    def _type_spec(self) -> tf.TypeSpec:
        return self.__tf_tracing_type__(None)


def _for_loop(dataset: DistributedDataset, *loop: Any) -> None:
    _tf.autograph_control_flow.for_stmt(iter(dataset), *loop)


# Autograph would call `reduce`, which allows no `break` or `return`.
_tf.autograph_control_flow.for_loop_registry.register(DistributedDataset, _for_loop)


def distribute(
    dataset: tf.data.Dataset, communicator: Communicator, options: Any
) -> DistributedDataset:
    """Divides a dataset of global batches."""
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(f"Only a tf.data.Dataset can be distributed, not {type(dataset).__name__}.")
    if _per_replica(options):
        raise ValueError("PER_REPLICA input needs strategy.distribute_datasets_from_function.")
    pipeline = Pipeline(dataset)
    shards = shard_policy.divide(
        dataset, pipeline, communicator, options or tf.distribute.InputOptions()
    )
    return DistributedDataset(
        shards, pipeline, lambda transform: distribute(transform(dataset), communicator, options)
    )


def from_function(
    dataset_fn: Callable[[tf.distribute.InputContext], tf.data.Dataset],
    communicator: Communicator,
    options: Any,
) -> DistributedDataset:
    workers, local = communicator.workers, len(communicator.devices)
    if _per_replica(options):
        count, ids = communicator.num_replicas, range(local)
        indices = [communicator.first_replica + replica for replica in ids]
    else:
        count, indices = workers.size, [workers.index]
    placed = _per_replica(options) and options.experimental_place_dataset_on_device
    datasets = []
    for index, device in zip(indices, communicator.devices, strict=False):
        with tf.device(device) if placed else contextlib.nullcontext():
            context = tf.distribute.InputContext(count, index, communicator.num_replicas)
            datasets.append(dataset_fn(context))
    if not isinstance(datasets[0], tf.data.Dataset):
        raise TypeError(f"dataset_fn must return a tf.data.Dataset, not {datasets[0]!r}.")
    return _from_datasets(datasets, communicator, options or tf.distribute.InputOptions())


def _from_datasets(
    datasets: list[tf.data.Dataset], communicator: Communicator, options: Any
) -> DistributedDataset:
    layout, lengths = (
        Layout(datasets[0].element_spec),
        list(map(shard_policy.cardinality, datasets)),
    )
    endless = set(lengths) == {tf.data.INFINITE_CARDINALITY}
    steps = tf.data.INFINITE_CARDINALITY if endless else tf.data.UNKNOWN_CARDINALITY
    if communicator.workers.size == 1 and min(lengths) >= 0:
        steps = math.ceil(max(lengths) * len(datasets) / len(communicator.devices))
    feed = ReplicaBatches(communicator, layout, endless)
    route = shard_policy.prepared(feed, list(map(layout.flatten, datasets)), 0, options)
    return DistributedDataset(
        shard_policy.Shards(feed, int(steps), {PLAIN: lambda: route}),
        Pipeline(datasets[0]),
        lambda transform: _from_datasets(list(map(transform, datasets)), communicator, options),
    )


def agree_on_batch(batch: Any, communicator: Communicator, pipeline: Pipeline) -> Any:
    """Returns the chief's global batch, uncut. `pipeline` stands for wherever it comes from."""
    layout = Layout(
        tf.nest.map_structure(lambda v: v if v is None else tf.type_spec_from_value(v), batch)
    )
    feed, leaves = WholeBatches(communicator, layout), layout.leaves(batch)
    mark = (
        batches.fingerprint(leaves) if communicator.workers.size > 1 else tf.constant(0, tf.int64)
    )
    serial = tf.constant(pipeline.serial, tf.int64)
    return feed.element(feed.divide(tf.constant(True), mark, serial, leaves)[1])


def _per_replica(options: Any) -> bool:
    mode = getattr(options, "experimental_replication_mode", None)
    return mode == tf.distribute.InputReplicationMode.PER_REPLICA
