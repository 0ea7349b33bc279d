"""Every way to write to a variable, described as data so that a policy is written only once."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfdist_values import _tf
from tfdist_values._containers import Mirrored, PerReplica
from tfdist_values._structure import select_replica


class Effect(enum.Enum):
    """What a write does to the elements that it reaches."""

    SET = enum.auto()
    ADD = enum.auto()
    OTHER = enum.auto()


class Target(enum.Enum):
    """How a write names those elements, which decides the form of its `where`."""

    WHOLE = enum.auto()  # None
    ROWS = enum.auto()  # None: the value is a tf.IndexedSlices
    BATCHED_ROWS = enum.auto()  # the same, with leading batch dimensions
    POINTS = enum.auto()  # the indices of a scatter_nd
    SLICE = enum.auto()  # (begin, end, strides)


@dataclasses.dataclass(frozen=True)
class Write:
    """One call of a `tf.Variable` method that changes the variable."""

    method: str
    effect: Effect
    target: Target
    value: Any
    where: Any = None
    keywords: dict[str, Any] = dataclasses.field(default_factory=dict)

    def replace(self, **changes: Any) -> "Write":
        return dataclasses.replace(self, **changes)

    def apply(self, variable: tf.Variable) -> Any:
        """Writes through `variable.handle` as a plain variable does, with no policy."""
        if self.target is Target.BATCHED_ROWS:
            # TensorFlow builds this one from other methods, which would apply the policy again.
            variable = variable._lazy_read(None)
        method = getattr(_tf.resource_variable_ops.BaseResourceVariable, self.method)
        if self.target is Target.SLICE:
            return method(variable, *self.where, self.value, **self.keywords)
        if self.target is Target.POINTS:
            return method(variable, self.where, self.value, **self.keywords)
        return method(variable, self.value, **self.keywords)

    def map_value(self, function: Callable[[Any], Any]) -> "Write":
        """The same write, with `function` applied to the numbers that it writes."""
        if self.target not in (Target.ROWS, Target.BATCHED_ROWS):
            return self.replace(value=function(self.value))
        slices = self.value
        if not isinstance(slices, tf.IndexedSlices):
            raise TypeError(f"{self.method} takes a tf.IndexedSlices, got {type(slices).__name__}.")
        values = function(slices.values)
        return self.replace(value=tf.IndexedSlices(values, slices.indices, slices.dense_shape))

    def as_tensors(self, dtype: tf.DType) -> "Write":
        return self.map_value(lambda value: tf.convert_to_tensor(value, dtype))

    def for_replica(self, replica: int) -> "Write":
        """The same write, with a `Mirrored` argument replaced by the replica's copy."""
        value, where = (
            select_replica(replica, each) if isinstance(each, Mirrored) else each
            for each in (self.value, self.where)
        )
        return self.replace(value=value, where=where)

    def for_each_component(self, variable: Any) -> list["Write"]:
        """One write for each component, all evaluated before any component has changed."""
        if isinstance(self.value, PerReplica) or isinstance(self.where, PerReplica):
            raise ValueError(
                f"{self.method} on {variable.name!r} outside strategy.run takes one value, not a "
                "PerReplica. Combine it with strategy.reduce first, or write inside strategy.run."
            )
        count = len(variable._values)
        if isinstance(self.value, Mirrored) or isinstance(self.where, Mirrored):
            return [self.for_replica(index).as_tensors(variable.dtype) for index in range(count)]
        return [self.as_tensors(variable.dtype)] * count


def _assigner(method: str, effect: Effect) -> Callable[..., Any]:
    def assign(
        self: Any, value: Any, use_locking: Any = None, name: Any = None, read_value: bool = True
    ) -> Any:
        keywords = {"name": name, "read_value": read_value}
        return self._write(Write(method, effect, Target.WHOLE, value, keywords=keywords))

    def assign_delta(
        self: Any, delta: Any, use_locking: Any = None, name: Any = None, read_value: bool = True
    ) -> Any:
        return assign(self, delta, use_locking, name, read_value)

    return assign if effect is Effect.SET else assign_delta


def _row_writer(method: str, effect: Effect, target: Target = Target.ROWS) -> Callable[..., Any]:
    def scatter(self: Any, sparse_delta: Any, use_locking: bool = False, name: Any = None) -> Any:
        return self._write(Write(method, effect, target, sparse_delta, keywords={"name": name}))

    return scatter


def _point_writer(method: str, effect: Effect) -> Callable[..., Any]:
    def scatter_nd(self: Any, indices: Any, updates: Any, name: Any = None) -> Any:
        return self._write(Write(method, effect, Target.POINTS, updates, indices, {"name": name}))

    return scatter_nd


class WriteMethods:
    """Turns each writing method of `tf.Variable` into a call of `_write`."""

    def _write(self, write: Write) -> Any:
        raise NotImplementedError

    assign = _assigner("assign", Effect.SET)
    assign_add = _assigner("assign_add", Effect.ADD)
    assign_sub = _assigner("assign_sub", Effect.ADD)
    scatter_update = _row_writer("scatter_update", Effect.SET)
    scatter_add = _row_writer("scatter_add", Effect.ADD)
    scatter_sub = _row_writer("scatter_sub", Effect.ADD)
    scatter_mul = _row_writer("scatter_mul", Effect.OTHER)
    scatter_div = _row_writer("scatter_div", Effect.OTHER)
    scatter_min = _row_writer("scatter_min", Effect.OTHER)
    scatter_max = _row_writer("scatter_max", Effect.OTHER)
    batch_scatter_update = _row_writer("batch_scatter_update", Effect.SET, Target.BATCHED_ROWS)
    scatter_nd_update = _point_writer("scatter_nd_update", Effect.SET)
    scatter_nd_add = _point_writer("scatter_nd_add", Effect.ADD)
    scatter_nd_sub = _point_writer("scatter_nd_sub", Effect.ADD)
    scatter_nd_min = _point_writer("scatter_nd_min", Effect.OTHER)
    scatter_nd_max = _point_writer("scatter_nd_max", Effect.OTHER)

    def _strided_slice_assign(
        self, begin: Any, end: Any, strides: Any, value: Any, **keywords: Any
    ) -> Any:
        where = (begin, end, strides)
        write = Write("_strided_slice_assign", Effect.SET, Target.SLICE, value, where, keywords)
        return self._write(write)
