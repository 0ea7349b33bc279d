"""The types of a distributed dataset and iterator that are passed to a `tf.function`."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from strategies.inputs.feeds.base import Feed


class Components(NamedTuple):
    """All that differs between distributed datasets that share a trace."""

    datasets: Sequence[tf.data.Dataset]
    serial: tf.Tensor
    steps: tf.Tensor


class FeedSpec(tf.TypeSpec):
    """Equal for values of one strategy that have the same kind of element."""

    def __init__(self, kind: Any, feed: Feed, pipeline_specs: Iterable[tf.TypeSpec]) -> None:
        self._kind, self._feed, self._pipeline_specs = kind, feed, tuple(pipeline_specs)

    @property
    def value_type(self) -> Any:
        return self._kind

    def _serialize(self) -> tuple[Any, ...]:
        return (self._kind, self._feed, self._pipeline_specs)

    def _without_tensor_names(self) -> "FeedSpec":
        return self

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._serialize() == self._serialize()

    def __hash__(self) -> int:
        return hash(self._feed)

    def is_subtype_of(self, other: Any) -> bool:
        return self == other

    def most_specific_common_supertype(self, others: Sequence[Any]) -> Any:
        return self if all(self == other for other in others) else None


class DistributedIteratorSpec(FeedSpec):
    @property
    def _component_specs(self) -> tuple[Any, ...]:
        return (self._pipeline_specs, tf.TensorSpec([], tf.int64))

    def _to_components(self, value: Any) -> tuple[Any, ...]:
        return (value._iterators, value._serial)

    def _from_components(self, components: tuple[Any, ...]) -> Any:
        return self._kind(self._feed, *components)


class DistributedDatasetSpec(FeedSpec):
    @property
    def _component_specs(self) -> Components:
        return Components(self._pipeline_specs, *[tf.TensorSpec([], tf.int64)] * 2)

    def _to_components(self, value: Any) -> Components:
        return value._components()

    def _from_components(self, components: Components) -> Any:
        return self._kind(self._feed, components)
