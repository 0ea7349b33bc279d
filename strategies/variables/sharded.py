"""`ShardedVariable`: an optimizer's slot, of which each replica keeps one part."""

import contextlib
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from strategies.collectives import request
from strategies.collectives.communicator import Communicator
from strategies.replicas.context import ReplicaContext, current_replica
from tfdist_values import _tf
from tfdist_values._synced_variable import SyncedVariable
from tfdist_values._writes import Target, Write


def shard_size(size: int, count: int) -> int:
    return -(-size // count)


def as_shards(value: tf.Tensor, size: int, count: int) -> tf.Tensor:
    """Returns the `size` elements of a tensor with a row for each replica, padded with zeros."""
    if padding := -size % count:
        value = tf.pad(tf.reshape(value, [size]), [[0, padding]])
    return tf.reshape(value, [count, shard_size(size, count)])


def from_shards(shards: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    """Reverses `as_shards`."""
    size = math.prod(shape)
    is_padded = shards.shape.num_elements() != size
    return tf.reshape(tf.reshape(shards, [-1])[:size] if is_padded else shards, shape)


class ShardedVariable(SyncedVariable):
    """A variable whose components are equal runs of its elements. Reading it is a collective.

    Attributes:
        assigned_digest: Stands for the last value that was assigned eagerly outside a replica.
            Each worker keeps only its part of that, so all must have assigned the same.
    """

    _synchronization_kind = tf.VariableSynchronization.ON_READ

    def __init__(self, parts: SyncedVariable, shape: tf.TensorShape, communicator: Communicator):
        super().__init__(parts.values, group=parts._group, strategy=parts.distribute_strategy)
        self._shape, self._communicator, self.assigned_digest = shape, communicator, 0

    def _reads_one_component(self) -> bool:
        return False

    def _read_variable_op(self, no_copy: bool = False) -> tf.Tensor:
        return read_all([self])[0]

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        return tf.gather(self.value(), indices, name=name)

    def gather_nd(self, indices: Any, name: str | None = None) -> tf.Tensor:
        return tf.gather_nd(self.value(), indices, name=name)

    def _value_to_save(self) -> tf.Tensor:
        return self.value()

    def _component_values(self, value: tf.Tensor) -> Sequence[tf.Tensor]:
        value, first = tf.ensure_shape(value, self.shape), self._communicator.first_replica
        if tf.executing_eagerly() and self._communicator.workers.size > 1:
            self.assigned_digest = zlib.crc32(tf.fingerprint(tf.reshape(value, [1, -1]))._numpy())
        shards = as_shards(value, math.prod(self.shape), self._communicator.num_replicas)
        # A slice would keep the memory of the whole value.
        return [tf.gather(shards, first + index) for index in range(len(self._values))]

    def _write(self, write: Write) -> Any:
        if write.target is not Target.WHOLE:
            raise NotImplementedError(
                f"{write.method} does not work on {self.name!r}, which is sharded. Assign its "
                "whole value, or do without shard_optimizer=True."
            )
        values = self._component_values(tf.convert_to_tensor(write.value, self.dtype))
        own = None if (replica := _running_replica()) is None else replica.index
        parts = [write.replace(value=v) if own in (None, i) else None for i, v in enumerate(values)]
        return self._write_components(write, parts)

    def __deepcopy__(self, memo: dict[int, Any]) -> tf.Variable:
        return _tf.resource_variable_ops.ResourceVariable(self.value(), trainable=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.__deepcopy__({}).__reduce__()

    def _export_to_saved_model_graph(self, *args: Any, **kwargs: Any) -> list[tf.Tensor]:
        plain = _tf.resource_variable_ops.BaseResourceVariable
        return plain._export_to_saved_model_graph(self, *args, **kwargs)


def _running_replica() -> ReplicaContext | None:
    replica = current_replica()
    return None if replica is None or replica.is_setting_up() else replica


def sharding(communicator: Communicator) -> contextlib.AbstractContextManager[None]:
    """Makes the variables that are created inside, in the strategy's scope, sharded ones."""

    def create(next_creator: Callable[..., Any], **options: Any) -> ShardedVariable:
        with tf.init_scope():
            value = options["initial_value"]
            value = tf.convert_to_tensor(value() if callable(value) else value, options["dtype"])
            size = shard_size(math.prod(value.shape), communicator.num_replicas)
            options.update(
                initial_value=tf.zeros([size], value.dtype),
                shape=None,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.NONE,
            )
            variable = ShardedVariable(next_creator(**options), value.shape, communicator)
            for component, part in zip(
                variable.values, variable._component_values(value), strict=True
            ):
                component.assign(part, read_value=False)
        return variable

    return tf.variable_creator_scope(create)


def read_all(variables: Sequence[ShardedVariable]) -> list[tf.Tensor]:
    """Returns the whole values. Outside a replica, it raises unless every worker asks too."""
    if not variables:
        return []
    communicator, name = variables[0]._communicator, "the read of a sharded optimizer"
    replica, group = _running_replica(), communicator.workers.process_group
    may_be_alone = replica is None and tf.executing_eagerly()
    if (
        group
        and may_be_alone
        and not group.election.all_request(name, communicator.workers.timeout)
    ):
        raise RuntimeError(
            f"Worker {communicator.workers.index} reads {variables[0].name!r} alone, but with "
            "shard_optimizer=True each worker keeps only a part of the optimizer's state. Save on "
            "every worker: they may all name one path. Nothing was written."
        )

    def whole(variable: ShardedVariable) -> tf.Tensor:
        if replica is not None:
            own = variable.values[replica.index].value()
            return replica.exchange(request.stacking([own[None]], name))[0]
        asked = [request.stacking([part[None]], name) for part in variable.values]
        return asked[0].open(communicator.across_replicas(asked)[0])[0]

    return [from_shards(whole(variable), variable.shape) for variable in variables]
