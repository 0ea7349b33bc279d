"""An iterator over a distributed dataset."""

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from strategies.inputs import closing, gpu_prefetch
from strategies.inputs.feeds.base import Feed, Route
from strategies.inputs.feeds.global_batches import GlobalBatches
from strategies.inputs.shard_policy import DIVIDED, PLAIN
from strategies.inputs.specs import DistributedIteratorSpec
from strategies.runtime import timeline
from tfdist_values import _tf

_FEW = 100  # For so many steps, a loop in Python is quicker than tracing one.


class DistributedIterator(
    tf.distribute.DistributedIterator, _tf.composite_tensor.CompositeTensor, _tf.trackable.Trackable
):
    """Taking an element is a collective: every worker takes each one."""

    _steps_left = -1  # Negative if that is not known.
    _last: Any = None  # Each local replica's leaves of the last step that was read eagerly.
    _owner: Any = None  # The distributed dataset, unless this has passed through a `tf.function`.
    _cursor: Any = None
    _position: "_Position | None" = None
    _route = PLAIN
    _repeats = False  # Whether its pipeline starts again after the data and one filler.
    _python_is_ending = staticmethod(sys.is_finalizing)  # By then, a module's names may be None.

    def __init__(self, feed: Feed, iterators: Sequence[Any], serial: tf.Tensor) -> None:
        self._feed, self._serial = feed, serial
        self._opened: Callable[[], tuple[Any, ...]] = lambda: tuple(iterators)

    @property
    def _iterators(self) -> tuple[Any, ...]:
        return self._opened()

    @classmethod
    def of(cls, owner: Any, name: str, route: Route) -> "DistributedIterator":
        """Returns an iterator that reads one of a distributed dataset's routes."""
        self = cls(route.feed, (), None)
        self._owner = owner  # Keeps alive what `_serial` refers to.
        self._read_from(name, route)
        if not tf.is_tensor(owner.cardinality):
            self._steps_left = owner.cardinality
        return self

    def _read_from(self, name: str, route: Route) -> None:
        self._feed, self._cursor, self._route = route.feed, route.cursor, name
        owner = self._owner
        repeats = self._repeats = owner._has_equal_passes and name == PLAIN
        self._opened = functools.cache(lambda: tuple(owner._iterators(route, repeats)))
        if not owner._opens_on_first_use:
            self._opened()
        pipeline = self._owner._pipeline if route.cursor is None else route.cursor.pipeline
        self._serial = tf.convert_to_tensor(pipeline.serial, tf.int64)
        if route.cursor is not None:
            with tf.init_scope():
                route.cursor.count_passes()

    def _take_over(self, earlier: "DistributedIterator | None") -> None:
        """Reuses the tf.data iterators of `earlier`, if it has read a whole pass or nothing."""
        if earlier is None:
            return
        if earlier._steps_left == 0 and earlier._last is not None:
            for iterator in earlier._iterators:
                iterator.get_next()  # The filler.
        elif earlier._steps_left != self._steps_left:
            return
        self._opened, earlier._opened = earlier._opened, self._opened

    def _go_on_from(self, route: Route) -> None:
        """Reads other datasets of the same route."""
        self._read_from(self._route, route._replace(feed=self._feed))
        self._steps_left = -1

    def _skip(self, count: int, is_abandoned: bool = False) -> None:
        """Drops the next steps as quickly as the route allows. This is a collective.

        Args:
            count: How many.
            is_abandoned: Whether no more will be read, so that only the shuffles need to move on.
        """
        if self._cursor is not None and is_abandoned:
            self._cursor.run_tickets(count)
        elif self._cursor is not None:
            self._go_on_from(self._cursor.skipping(count))
        else:
            is_alike = isinstance(self._feed, GlobalBatches)  # Then no worker needs to ask another.
            if is_alike and count > _FEW and not gpu_prefetch.is_among(self._iterators):
                _drain(self._iterators[0], count - 1)
                count, self._steps_left = 1, -1
            for _ in range(count):
                if not self._read()[0]:
                    break

    def _trackable_children(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        gpu_prefetch.refuse(self._iterators, "checkpointed")
        if self._route == DIVIDED:
            if self._position is None:
                self._position = _Position(self)
            return {f"{DIVIDED}_position": self._position}
        return {f"{self._route}_{i}": iterator for i, iterator in enumerate(self._iterators)}

    def _lookup_dependency(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint only fits the route that wrote it, so restoring one switches to that."""
        gpu_prefetch.refuse(self._iterators, "checkpointed")
        route = name.rpartition("_")[0]
        if route != self._route and self._owner is not None and route in self._owner._routes:
            self._read_from(*self._owner._route(False, route))
            self._steps_left = -1
        return self._trackable_children().get(name)

    def __del__(self) -> None:
        """An unfinished pipeline closes here if it may hold a generator or a cache's lock."""
        has_ended, cursor = self._steps_left == 0 or self._repeats, self._cursor
        may_linger = has_ended or (cursor is not None and not cursor.pipeline.has_file_cache)
        if may_linger and not self._python_is_ending():
            last_references, self.__dict__ = self.__dict__, {}
            closing.drop(last_references, has_ended)

    @property
    def element_spec(self) -> Any:
        return self._feed.element_spec

    @property
    def _type_spec(self) -> DistributedIteratorSpec:
        gpu_prefetch.refuse(self._iterators, "passed to a tf.function")
        specs = [iterator._type_spec for iterator in self._iterators]
        return DistributedIteratorSpec(DistributedIterator, self._feed, specs)

    def __iter__(self) -> "DistributedIterator":
        return self

    def __next__(self) -> Any:
        try:
            return self.get_next()
        except tf.errors.OutOfRangeError:
            raise StopIteration from None

    def next(self) -> Any:
        return self.__next__()

    def get_next(self, name: str | None = None) -> Any:
        has_value, slices = self._read()
        if tf.executing_eagerly():
            if not has_value:
                raise tf.errors.OutOfRangeError(None, None, "End of sequence")
            return self._feed.element(slices)
        # Only an iterator can raise OutOfRangeError in a graph.
        checked = tf.cond(
            has_value,
            lambda: tf.constant(0, tf.int64),
            lambda: iter(tf.data.Dataset.range(0)).get_next(),
        )
        with tf.control_dependencies([checked]):
            # An exchange that needs no input might otherwise start on only some of the workers.
            self._feed.workers.order_later_exchanges()
            slices = tf.nest.map_structure(tf.identity, slices, expand_composites=True)
        return self._feed.element(slices)

    def get_next_as_optional(self) -> tf.experimental.Optional:
        has_value, slices = self._read()
        if tf.executing_eagerly():
            return _Fetched(has_value, self._feed.element(slices), self.element_spec)
        optional = _as_optional(has_value, self._feed.element(slices), self.element_spec)
        get_value = optional.get_value
        optional.get_value = lambda name=None: self._feed.remembered(get_value(name))
        return optional

    def _lend(self, function: Callable[[Any], Any], steps: int) -> Any:
        """Calls a function that takes `steps` elements, even in a graph, or raises at the end."""
        left = self._steps_left
        try:
            result = function(self)
        except (StopIteration, tf.errors.OutOfRangeError):
            self._steps_left = 0
            raise
        if left > 0:
            self._steps_left = max(left - steps, 0)
        return result

    @timeline.reading
    def _read(self) -> tuple[tf.Tensor, Any]:
        has_value, slices = self._feed.read(self._iterators, self._serial)
        if tf.executing_eagerly():
            self._steps_left, self._last = (
                (self._steps_left - 1, slices) if has_value else (0, None)
            )
        return has_value, slices


class _Position(tf.train.experimental.PythonState):
    """The checkpoint of a rewritten pipeline. It is the same on any number of workers."""

    def __init__(self, iterator: DistributedIterator) -> None:
        self._iterator = weakref.proxy(iterator)

    def serialize(self) -> str:
        return self._iterator._cursor.encode()

    def deserialize(self, string_value: str | bytes) -> None:
        with tf.init_scope():
            self._iterator._go_on_from(self._iterator._owner._shards.divided.restore(string_value))


def _drain(iterator: Any, count: int) -> None:
    """Takes up to `count` elements of a feed's pipeline in a graph, and stops at a filler."""

    @tf.function(autograph=False)
    def drain() -> None:
        tf.while_loop(
            lambda index, is_data: is_data & (index < count),
            lambda index, _: (index + 1, iterator.get_next()[0]),
            (tf.constant(0, tf.int64), True),
            parallel_iterations=1,
        )

    drain()


def _as_optional(has_value: tf.Tensor, value: Any, spec: Any) -> tf.experimental.Optional:
    none = _tf.structure.NoneTensorSpec()
    spec = tf.nest.map_structure(lambda leaf: none if leaf is None else leaf, spec)
    tensors = _tf.structure.to_tensor_list(spec, value)
    variant = tf.cond(
        has_value,
        lambda: tf.raw_ops.OptionalFromValue(components=tensors),
        lambda: tf.raw_ops.OptionalNone(),
    )
    return _tf.optional_ops._OptionalImpl(variant, spec)


class _Fetched(_tf.optional_ops._OptionalImpl):
    """An eager Optional that is only packed if it has to be. Keras unpacks one at every step."""

    def __init__(self, has_value: tf.Tensor, value: Any, spec: Any) -> None:
        self._has_value, self._value, self._element_spec = has_value, value, spec

    @functools.cached_property
    def _variant_tensor(self) -> tf.Tensor:
        with tf.init_scope():
            return _as_optional(self._has_value, self._value, self._element_spec)._variant_tensor

    def has_value(self, name: str | None = None) -> tf.Tensor:
        return self._has_value

    def get_value(self, name: str | None = None) -> Any:
        return self._value if self._has_value.numpy() else super().get_value(name)
