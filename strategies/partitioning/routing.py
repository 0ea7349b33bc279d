"""Operations that pick rows out of the batch and put them back, as a mixture of experts does.

They need more than a rule, because they exchange something: the number of rows that each replica
picks, the totals of a running sum, and only those rows that belong to another replica.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from strategies.collectives import request
from strategies.partitioning import sizes
from strategies.partitioning.global_tensor import GlobalTensor
from strategies.partitioning.view import GlobalView
from strategies.placement import Partition, Shard
from strategies.placement.partition import length, select, zero_unless
from strategies.placement.redistribute import with_gradient
from strategies.replicas import scatter

_GATHERS = ("GatherNd", "GatherV2")
_INTO_ZEROS = ("ScatterNd", "UnsortedSegmentSum")
_INTO_TENSORS = ("TensorScatterAdd", "TensorScatterSub", "TensorScatterUpdate")
OPERATIONS = frozenset(("Cumsum", "Where", *_GATHERS, *_INTO_ZEROS, *_INTO_TENSORS))
_SUMMED = (tf.float32, tf.float64, tf.int32, tf.int64)


class Routing:
    """Runs the `OPERATIONS` along the sharded axis, for one replica and one trace."""

    def __init__(self, view: GlobalView) -> None:
        self._view, self._replica = view, view.replica
        # By the id of a mask, the partition of the entries that it picks.
        self._picked: dict[int, Partition] = {}
        self._picked_from: dict[Partition, Partition] = {}

    def place(self, op: tf.Operation) -> bool:
        """Places the output of an operation on placeholders, and returns whether it could."""
        if op.type not in OPERATIONS or self._view.own_batches:
            return False
        if any(t.shape.rank is None or t.dtype == tf.string for t in (*op.inputs, *op.outputs)):
            return False
        methods = {"Cumsum": self._running_sum, "Where": self._where}
        result = methods.get(op.type, self._gather if op.type in _GATHERS else self._scatter)(op)
        if result is not None:
            self._view.place(op.outputs[0], result)
        return result is not None

    def _first_axis(self, tensor: tf.Tensor) -> Partition | None:
        shard = self._view.shard(tensor)
        return shard.partition if shard and shard.axis == 0 else None

    def _from_all(self, value: tf.Tensor, name: str) -> tf.Tensor:
        """Returns every replica's value, stacked. It has no gradient."""
        return self._replica.exchange(request.stacking([tf.stop_gradient(value)[None]], name))[0]

    def _where(self, op: tf.Operation) -> GlobalTensor | None:
        """Finds the true entries of the replica's own rows. With none, it copies the first."""
        mask = op.inputs[0]
        if (rows := self._first_axis(mask)) is None:
            return None
        local, rank = self._view.local(mask), mask.shape.rank
        offset = tf.cast(_first_entry(rows, local), tf.int64) * tf.one_hot(0, rank, dtype=tf.int64)
        own = tf.where(rows.without_copy(local)) + offset
        count = tf.shape(own, tf.int64)[:1]
        first = tf.reduce_sum(own[:1], 0)
        table = self._from_all(tf.concat([count, first], 0), "the rows that a mask picks")
        counts, index = tf.cast(table[:, 0], tf.int32), self._replica.global_index
        total, has_rows = tf.reduce_sum(counts), counts[index] > 0
        copied = tf.where(has_rows, 0, tf.minimum(total, 1))
        start = tf.where(has_rows, tf.reduce_sum(counts[:index]), 0)
        picked = Partition(self._replica, total, start, counts[index] + copied, has_rows)
        while mask.op.type in ("Identity", "Reshape"):  # `tf.boolean_mask` reshapes it each time.
            mask = mask.op.inputs[0]
        picked = self._picked.setdefault(id(mask), picked)
        self._picked_from[picked] = rows
        copy = table[tf.argmax(tf.sign(counts)), None, 1:][:copied]
        return GlobalTensor(tf.concat([own, copy], 0), Shard(0, picked), extent=picked)

    def _running_sum(self, op: tf.Operation) -> GlobalTensor | None:
        """Adds, to the running sum of the replica's rows, the totals of those before them."""
        view, values, axis = self._view, op.inputs[0], sizes.constant(op.inputs[1])
        shard = view.shard(values)
        if shard is None or axis is None or values.dtype not in _SUMMED:
            return None
        if axis % values.shape.rank != shard.axis:
            return None
        rows, local, is_reversed = shard.partition, view.local(values), op.get_attr("reverse")
        total = zero_unless(rows.has_rows, tf.reduce_sum(local, shard.axis, keepdims=True))
        name, count = "the totals of a running sum", self._replica.count
        copies = tf.stack([total] * count)
        totals = scatter.all_to_all(self._replica, copies, 0, 0, tf.ones(count, tf.int32), name)
        starts = self._from_all(tf.convert_to_tensor(rows.start), name)
        earlier = tf.boolean_mask(
            totals, starts > rows.start if is_reversed else starts < rows.start
        )
        own = tf.cumsum(local, shard.axis, op.get_attr("exclusive"), is_reversed)
        result = own + tf.reduce_sum(earlier, 0)
        result.set_shape(local.shape)
        return GlobalTensor(result, shard, extent=view.extent(values))

    def _gather(self, op: tf.Operation) -> GlobalTensor | None:
        """Sends each index to the replica that has its row, and the rows back."""
        view, (source, indices) = self._view, op.inputs[:2]
        rows, shard = self._first_axis(source), view.shard(indices)
        if rows is None or shard is None or getattr(view.find(source), "whole", None) is not None:
            return None
        own = view.local(indices)
        if op.type == "GatherV2":
            if op.get_attr("batch_dims") or sizes.constant(op.inputs[2]) != 0:
                return None
            own = own[..., None]
        if not (depth := own.shape[-1]) or shard.axis == own.shape.rank - 1:
            return None
        local, name = view.local(source), "the rows of a gather"
        local = with_gradient(self._replica, local, local, lambda dense: dense)
        places, _, asked, lengths = self._send(tf.reshape(own, [-1, depth]), rows, local, False)
        found = scatter.all_to_all(self._replica, tf.gather_nd(local, asked), 0, 0, lengths, name)
        found = tf.gather(found, tf.math.invert_permutation(places))
        result = tf.reshape(found, tf.concat([tf.shape(own)[:-1], tf.shape(local)[depth:]], 0))
        result.set_shape(own.shape[:-1].concatenate(local.shape[depth:]))
        return GlobalTensor(result, shard, extent=view.extent(indices))

    def _scatter(self, op: tf.Operation) -> GlobalTensor | None:
        """Sends each update to the replicas that compute its row."""
        view, is_segments = self._view, op.type == "UnsortedSegmentSum"
        if op.type in _INTO_TENSORS:
            target, indices, updates = op.inputs
        else:
            indices, updates = op.inputs[1::-1] if is_segments else op.inputs[:2]
        picked = self._first_axis(indices)
        if picked is None or indices.shape.rank != 2 - is_segments:
            return None
        if not is_segments and not indices.shape[1]:
            return None
        own = picked.without_copy(view.local(indices))
        if op.type in _INTO_TENSORS:
            rows = self._first_axis(target) or view.lineage(target).first_axis
            if (rows := rows or self._source_of(picked, target.shape[0])) is None:
                return None
            local = view.rows(target, Shard(0, rows), op.type)
        else:
            entries = view.sizes(op.inputs[2])
            shape = [] if entries is None else list(entries.flat)
            if not shape or not (
                rows := shape[0].partition or self._source_of(picked, shape[0][0])
            ):
                return None
            rest: Any = sizes.to_tensor(sizes.array(shape[1:]), tf.int32)
            rest = tf.shape(view.local(updates))[1:] if is_segments else rest
            local = tf.zeros(
                tf.concat([[rows.local_length(shape[0].value)], rest], 0), updates.dtype
            )
        places, sent, asked, _ = self._send(own[:, None] if is_segments else own, rows, local, True)
        values = tf.gather(view.rows(updates, Shard(0, picked), op.type), places)
        values = scatter.all_to_all(self._replica, values, 0, 0, sent, "the rows of a scatter")
        if is_segments:
            result = tf.math.unsorted_segment_sum(values, asked[:, 0], length(local))
        else:
            kind = op.type if op.type in _INTO_TENSORS else "TensorScatterAdd"
            result = getattr(tf.raw_ops, kind)(tensor=local, indices=asked, updates=values)
        result.set_shape([None, *op.outputs[0].shape[1:]])
        return GlobalTensor(result, Shard(0, rows))

    def _source_of(self, picked: Partition, entries: Any) -> Partition | None:
        """Returns the partition that rows were picked from, if it divides an axis of `entries`."""
        rows = self._picked_from.get(picked)
        is_known = rows is not None and isinstance(rows.rows, int) and isinstance(entries, int)
        return rows if is_known and entries >= rows.rows > 0 == entries % rows.rows else None  # type: ignore[union-attr]

    def _send(
        self, indices: tf.Tensor, rows: Partition, local: tf.Tensor, to_copies: bool
    ) -> Sequence[tf.Tensor]:
        """Sends each row of `indices` to the replicas whose `local` has the entry that it names.

        Returns:
            The positions of those sent, and how many went to each replica. Then those received, as
            indices into `local`, and how many came from each replica.
        """
        dtype, name = indices.dtype, "the indices of a gather or scatter"
        start = tf.cast(_first_entry(rows, local), dtype)
        stop = start + tf.cast(length(local), dtype)
        # An index that is out of range must reach a kernel, which reports it.
        is_last = tf.equal(rows.start + rows.size, rows.rows)
        bounds = tf.stack(
            [tf.where(start > 0, start, dtype.min), tf.where(is_last, dtype.max, stop)]
        )
        bounds = self._from_all(bounds if to_copies else zero_unless(rows.has_rows, bounds), name)
        is_theirs = (bounds[:, :1] <= indices[:, 0]) & (indices[:, 0] < bounds[:, 1:])
        places = tf.cast(tf.where(is_theirs)[:, 1], tf.int32)
        sent = tf.reduce_sum(tf.cast(is_theirs, tf.int32), 1)
        parts = tf.split(tf.gather(indices, places), sent, 0, self._replica.count)
        asked, received = scatter.send_parts(self._replica, parts, 0, name)
        return places, sent, asked - start * tf.one_hot(0, indices.shape[1], dtype=dtype), received


def _first_entry(rows: Partition, local: tf.Tensor) -> Any:
    """Returns where a replica's part of an axis starts, which may have several entries a row."""
    return rows.start * (length(local) // select(rows.size > 0, rows.size, 1))
