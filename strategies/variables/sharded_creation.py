"""Decides which variables `shard_weights=True` shards, and creates those piece by piece."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.collectives.communicator import Communicator
from strategies.placement.dealt import Layout
from strategies.runtime.patching import IN_REPLICAS, Patch, Wrapper
from strategies.variables import sharded_checkpoints
from strategies.variables.piece_reading import reader_of
from strategies.variables.sharded_weight import ShardedWeight, Shards
from tfdist_values import _tf

THRESHOLD = "TFDIST_SHARD_FROM"
_DEFAULT_THRESHOLD = 1 << 16


class Initializer:
    """An initial value that can be computed for any run of its first axis, without the rest.

    Attributes:
        shape: That of the whole value.
        dtype: Its dtype.
    """

    shape: tuple[int, ...]
    dtype: tf.DType

    def __call__(self) -> tf.Tensor:
        """Returns the whole value."""
        raise NotImplementedError

    def pieces(self, communicator: Communicator) -> Any:
        """Returns the chief's value, as something to slice. This may be a collective."""
        raise NotImplementedError


class _ChiefsValue:
    """Yields slices of a tensor as the chief has it. Each slice is a collective."""

    def __init__(self, communicator: Communicator, value: tf.Tensor) -> None:
        self._workers, self._value = communicator.workers, value._numpy()

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._workers.broadcast_arrays("a sharded variable", [self._value[rows]])[0]


class WeightSharder:
    """Creates the sharded weights of one strategy."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator, self._reader = communicator, reader_of(communicator.workers)
        _install()
        text = os.environ.get(THRESHOLD, "").strip() or str(_DEFAULT_THRESHOLD)
        if not text.isdecimal():
            raise ValueError(f"{THRESHOLD} is {text[:80]!r}. Set it to a number of elements.")
        thresholds = communicator.workers.gather_json("start-up", int(text))
        self._least_size = max(thresholds[0], communicator.num_replicas)

    def wants(self, value: Any, arguments: dict[str, Any]) -> bool:
        """Returns whether to shard a variable, given its initial value or `Initializer`."""
        declared = arguments.get("shape")
        return (
            value is not None
            and value.dtype.is_floating
            and math.prod(value.shape) >= self._least_size
            and (declared is None or tf.TensorShape(declared).is_fully_defined())
            and getattr(arguments.get("synchronization"), "name", "AUTO") in ("AUTO", "ON_WRITE")
        )

    def create(
        self, create_mirrored: Callable[..., Any], value: Any, arguments: dict[str, Any]
    ) -> ShardedWeight:
        """Creates a weight. `create_mirrored` takes other values for the creator's arguments."""
        communicator, dtype = self._communicator, value.dtype
        layout = Layout(tuple(value.shape), communicator.num_replicas)
        made, _ = create_mirrored(
            initial_value=lambda: tf.zeros(layout.shard_shape, dtype),
            shape=None,
            trainable=False,
            constraint=None,
            aggregation=None,
        )
        shards = Shards(made.values, group=made._group, strategy=made.distribute_strategy)
        shards.layout = layout
        buffers = []
        for device in communicator.devices:
            with tf.device(device):
                buffers.append(_buffer(layout.shape, dtype, arguments))
        weight = ShardedWeight(buffers, shards, self._reader)
        source = value.pieces(communicator) if isinstance(value, Initializer) else None
        if source is None:
            whole = tf.convert_to_tensor(value() if isinstance(value, Initializer) else value)
            source = _ChiefsValue(communicator, whole)
        weight.assign_pieces(source)
        return weight


@functools.cache
def _install() -> None:
    sharded_checkpoints.install()
    IN_REPLICAS.add([Patch(_tf.gen_resource_variable_ops, "variable_shape", _declared_shape)])


def _declared_shape(original: Wrapper, handle: Any, out_type: Any = tf.int32, **name: Any) -> Any:
    """A loop's gradient asks for a variable's shape at any time, and a buffer may then be empty."""
    found = _tf.resource_variable_ops.get_eager_safe_handle_data(handle).shape_and_type
    shape = tf.TensorShape(found[0].shape if len(found) == 1 else None)
    if shape.is_fully_defined():
        return tf.constant(shape.as_list(), out_type)
    return original(handle, out_type, **name)


def _buffer(shape: tuple[int, ...], dtype: tf.DType, arguments: dict[str, Any]) -> tf.Variable:
    """Returns a variable of the whole shape that holds no memory yet."""
    names = ("name", "trainable", "constraint", "synchronization", "aggregation")
    options = {name: arguments.get(name) for name in names}
    buffer = _tf.resource_variable_ops.UninitializedVariable(shape=shape, dtype=dtype, **options)
    buffer.handle._tfdist_component = True
    return buffer
