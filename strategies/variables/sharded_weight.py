"""`ShardedWeight`: a variable of which each replica keeps only its shard, as in PyTorch's FSDP.

A traced step works on the shards, through `partitioning/weights.py`. Any other code sees a mirrored
variable. Its components are buffers that are empty until such code needs the whole value:

- A replica's graph fills its buffer until the end of that `strategy.run`.
- Eager code fills all of them, until a graph next uses the variable.
- A read or an assignment outside the replicas needs none, and goes through the shards in pieces.
"""

import functools
import math
import weakref
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.collectives import request
from strategies.placement.dealt import Dealt, Layout
from strategies.replicas.context import ReplicaContext, current_replica
from strategies.runtime import graphs
from strategies.transport import buffers as exchange_buffers
from strategies.variables.gathered_weights import GatheredWeights
from strategies.variables.piece_reading import PieceReader
from tfdist_values import MirroredVariable, _tf
from tfdist_values._context import in_update
from tfdist_values._writes import Effect, Target, Write

_PIECE_BYTES = 2 << 20
# Added to a digest by a step, so that it shows if one worker alone loads the same file again.
_USED = 1 << 32


class Shards(MirroredVariable):
    """Holds a sharded weight's shards. An optimizer updates this in the weight's place."""

    layout: Layout
    label: str

    def partition(self, replica: ReplicaContext) -> Dealt:
        return Dealt(replica, self.layout, self.label)


class ShardedWeight(MirroredVariable):
    """A mirrored variable whose value is spread over the replicas' `shards`.

    Attributes:
        assigned_digest: Stands for what has been assigned or added eagerly outside a replica.
            Each worker keeps only its part of that, so all must have given the same.
        file: Yields slices of the last assigned value, if that was loaded from a file.
    """

    file: Any = None

    def __init__(self, buffers: Sequence[tf.Variable], shards: Shards, reader: PieceReader) -> None:
        strategy: Any = shards.distribute_strategy
        super().__init__(
            buffers, aggregation=buffers[0].aggregation, group=shards._group, strategy=strategy
        )
        self.shards, self.layout, self.reader = shards, shards.layout, reader
        self._communicator = strategy.extended._communicator
        self.assigned_digest, self._is_whole_eagerly = 0, False
        for buffer in buffers:
            buffer.handle._tfdist_weight = weakref.ref(self)
        self.serial = reader.register(self)
        shards.label = f"sharded variable {self.serial}"

    # Between shards and buffers

    def _prepare(self) -> None:
        """Is called before any use of a handle. It fills the buffers for a replica or an update."""
        if self._own_replica() is None or _tf.save_context.in_save_context():
            return
        if (replica := _running_replica()) is None:
            if in_update():
                self._fill_outside_replicas()
            return
        if not tf.executing_eagerly():
            graphs.on_each_call(self._before_call)
        view: Any = replica.view
        if not getattr(view, "joins_others", True):
            raise self.reader.alone_error(self)
        if replica.runs_eagerly:
            self._fill_eagerly()
        elif view is None or not view.lazy:
            replica.state(GatheredWeights).fill(self)

    def _before_call(self, _: Any = None) -> None:
        """A graph that is called outside the replicas starts from the shards."""
        if _running_replica() is not None:
            self._prepare()
        elif tf.executing_eagerly():
            self.empty_buffers()
            self.assigned_digest |= _USED

    def shards_for_graph(self) -> Shards:
        """Returns the shards, which will hold what eager code has written when the graph runs."""
        graphs.on_each_call(self._before_call)
        return self.shards

    def _fill_eagerly(self) -> None:
        if not self._is_whole_eagerly:
            with tf.init_scope(), _tf.record.stop_recording():
                whole = self._gathered()
                for buffer in self._values:
                    _write_whole(buffer, whole)
            self._is_whole_eagerly = True
            self.assigned_digest |= _USED

    def empty_buffers(self) -> None:
        """Takes what eager code has written back to the shards. This makes no exchange."""
        if self._is_whole_eagerly:
            self._is_whole_eagerly = False
            with _tf.record.stop_recording():
                for index in range(len(self._values)):
                    self.write_back(index)

    def gather_into_buffer(self, replica: ReplicaContext) -> None:
        """All-gathers the shards into a replica's buffer."""
        partition = self.shards.partition(replica)
        shard = partition.unpadded(self.shards._values[replica.index].read_value())
        _write_whole(self._values[replica.index], partition.gather_any(shard))

    def write_back(self, index: int) -> None:
        """Moves a local replica's rows from its buffer to its shard, and frees the buffer."""
        buffer = self._values[index]
        with tf.device(buffer.device):
            self._write_shard(index, "assign", buffer.read_value())
            _write_whole(buffer, _nothing(buffer.device, self.dtype))

    def _write_shard(self, index: int, method: str, whole: tf.Tensor) -> Any:
        shard = self.shards._values[index]
        own = self.layout.own(whole, self._communicator.first_replica + index)
        missing = [[0, shard.shape[0] - own.shape[0]], *[[0, 0]] * (own.shape.rank - 1)]
        with tf.device(shard.device):
            return getattr(shard, method)(tf.pad(own, missing), read_value=False)

    @property
    def values(self) -> tuple[tf.Variable, ...]:
        """The components, which are filled for this. That is a collective."""
        if _running_replica() is not None:
            self._prepare()
        elif tf.executing_eagerly() or not _tf.save_context.in_save_context():
            self._fill_outside_replicas()
        return self._values

    # Outside the replicas

    def _fill_outside_replicas(self) -> None:
        if not tf.executing_eagerly():
            raise NotImplementedError(
                f"{self.name!r} is sharded, so outside a step a tf.function can only read it or "
                "assign all of it. Decorate the function with @strategy.function."
            )
        self._fill_eagerly()

    def _is_on_shards(self) -> bool:
        """Returns whether reads and writes here go to the shards, and not through a handle."""
        is_in_replica = _running_replica() is not None and self._own_replica() is not None
        if is_in_replica or (not tf.executing_eagerly() and _tf.save_context.in_save_context()):
            return False
        if tf.executing_eagerly():
            return not self._is_whole_eagerly
        graphs.on_each_call(self._before_call)
        return True

    def _reads_one_component(self) -> bool:
        return _running_replica() is not None

    def _read_variable_op(self, no_copy: bool = False) -> tf.Tensor:
        if not self._is_on_shards():
            return super()._read_variable_op()
        _tf.resource_variable_ops.variable_accessed(self)
        with _tf.record.stop_recording():
            whole = self._gathered()
        _tf.record.record_operation("tfdist", [whole], [self.handle], lambda grad: [grad])
        return whole

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        if self._is_on_shards():
            return tf.gather(self.value(), indices, name=name)
        return super().sparse_read(indices, name)

    def gather_nd(self, indices: Any, name: str | None = None) -> tf.Tensor:
        if self._is_on_shards():
            return tf.gather_nd(self.value(), indices, name=name)
        return super().gather_nd(indices, name)

    def _gathered(self) -> tf.Tensor:
        if tf.executing_eagerly():
            return tf.constant(self.reader.read(self, 0, self.shape[0]))
        name = f"the all-gather of {self.shards.label}"
        asked = [request.stacking([shard[None]], name) for shard in self.shards._values]
        return self.layout.join(self._communicator.across_replicas(asked)[0][0])

    def _write_outside_replica(self, write: Write) -> Any:
        if write.target is not Target.WHOLE or not self._is_on_shards():
            self.values  # noqa: B018  This fills the buffers.
            result = super()._write_outside_replica(write)
            self.empty_buffers()
            return result
        value = tf.ensure_shape(tf.convert_to_tensor(write.value, self.dtype), self.shape)
        if tf.executing_eagerly() and write.effect is Effect.SET:
            self.assign_pieces(value)
            return self._result_of(write, [])
        if tf.executing_eagerly():
            self.assigned_digest = zlib.crc32(value.numpy().tobytes(), self.assigned_digest)
        done = [self._write_shard(i, write.method, value) for i in range(len(self._values))]
        return self._result_of(write, done)

    # Piece by piece

    def pieces(self) -> Iterator[tuple[int, int]]:
        """Yields the bounds of runs of the first axis. Each starts with a row of replica 0."""
        count, entry = self.layout.count, math.prod(self.shape[1:]) * self.dtype.size
        step = max(_PIECE_BYTES // entry // count, 1) * count
        for start in range(0, self.shape[0], step):
            yield start, min(start + step, self.shape[0])

    def assign_pieces(self, source: Any, file: Any = None) -> None:
        """Assigns from anything whose first axis can be sliced. `file` can read the same later."""
        self.empty_buffers()
        exchange_buffers.release()  # The pieces take the place of the last step's.
        self.assigned_digest, self.file = 0, file
        count, first = self.layout.count, self._communicator.first_replica
        for start, stop in self.pieces():
            piece = np.asarray(source[start:stop], self.dtype.as_numpy_dtype, order="C")
            rows = piece.reshape(-1, *self.layout.row_shape)
            self.assigned_digest = zlib.crc32(piece.view(np.uint8).data, self.assigned_digest)
            for index, shard in enumerate(self.shards._values):
                own, place = rows[first + index :: count], self._shard_row(start)
                with tf.device(shard.device):
                    tf.raw_ops.ResourceScatterUpdate(
                        resource=shard.handle,
                        indices=np.arange(place, place + len(own)),
                        updates=tf.constant(own, self.dtype),
                    )

    def own_pieces(self, start: int, stop: int) -> list[np.ndarray]:
        """Returns each local replica's rows of one of the `pieces`, with any padding."""
        self.empty_buffers()
        rows = np.arange(self._shard_row(start), self._shard_row(stop))
        return [shard.sparse_read(rows).numpy() for shard in self.shards._values]

    def _shard_row(self, position: int) -> int:
        return -(-position * (self.layout.rows // self.shape[0]) // self.layout.count)

    # Copies and files

    def is_initialized(self, name: str | None = None) -> tf.Tensor:
        return self.shards.is_initialized(name)

    def _value_to_save(self) -> tf.Tensor:
        return self.value()

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> Any:
        (value,) = restored_tensors.values()
        return self.assign(value, read_value=False)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        options = self._component_options()
        return _tf.resource_variable_ops.ResourceVariable(self.value(), **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.__deepcopy__({}).__reduce__()

    def __repr__(self) -> str:
        return f"<ShardedWeight {self.name!r} shape={self.shape} dtype={self.dtype.name}>"


def _write_whole(buffer: tf.Variable, value: tf.Tensor) -> None:
    """Sets a buffer, whatever the shape of what it holds."""
    with tf.device(buffer.device):
        tf.raw_ops.AssignVariableOp(resource=buffer.handle, value=value)


def _running_replica() -> ReplicaContext | None:
    replica = current_replica()
    return None if replica is None or replica.is_setting_up() else replica


def _nothing(device: str, dtype: tf.DType) -> tf.Tensor:
    """Returns an empty tensor whose shape no graph knows.

    Grappler takes an assigned value to have its variable's shape. So each buffer gets a tensor of
    its own, from a read, which is never merged with another, and an optional, which hides shapes.
    """
    empty = tf.raw_ops.ReadVariableOp(resource=_empty_variable(device, dtype).handle, dtype=dtype)
    hidden = tf.raw_ops.OptionalFromValue(components=[empty])
    kinds = {"output_types": [dtype], "output_shapes": [None]}
    return tf.raw_ops.OptionalGetValue(optional=hidden, **kinds)[0]


@functools.cache
def _empty_variable(device: str, dtype: tf.DType) -> tf.Variable:
    with tf.init_scope(), tf.device(device):
        return _tf.resource_variable_ops.ResourceVariable(tf.zeros([0], dtype), trainable=False)
