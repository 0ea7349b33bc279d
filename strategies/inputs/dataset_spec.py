"""The type of a distributed dataset that is passed to a `tf.function`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from strategies.inputs.sharding import Feed


class Components(NamedTuple):
    """All that differs between distributed datasets that share a trace."""

    datasets: Sequence[tf.data.Dataset]
    serial: tf.Tensor
    steps: tf.Tensor


class DistributedDatasetSpec(tf.TypeSpec):
    """Equal for datasets of one strategy that have the same kind of element."""

    def __init__(self, kind: Any, feed: Feed, datasets: Sequence[tf.data.Dataset]) -> None:
        self._kind, self._feed = kind, feed
        self._dataset_specs = tuple(map(tf.type_spec_from_value, datasets))

    @property
    def value_type(self) -> Any:
        return self._kind

    def _serialize(self) -> tuple[Any, ...]:
        return (self._feed, self._dataset_specs)

    def _without_tensor_names(self) -> "DistributedDatasetSpec":
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DistributedDatasetSpec) and other._serialize() == self._serialize()

    def __hash__(self) -> int:
        return hash(self._feed)

    def is_subtype_of(self, other: Any) -> bool:
        return self == other

    def most_specific_common_supertype(self, others: Sequence[Any]) -> Any:
        return self if all(self == other for other in others) else None

    @property
    def _component_specs(self) -> Components:
        return Components(self._dataset_specs, *[tf.TensorSpec([], tf.int64)] * 2)

    def _to_components(self, value: Any) -> Components:
        return value._components()

    def _from_components(self, components: Components) -> Any:
        return self._kind(self._feed, components)
