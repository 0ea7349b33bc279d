"""Gives every worker the chief's initial values, many variables at a time.

The chief sends what it has created at the end of a scope, before a function runs and before any
other collective. Another worker receives at those points too, or as soon as it needs a value. A
batch may hold variables that it has not created yet, which then wait for it.
"""

import collections
import dataclasses
import json

import numpy as np
import tensorflow as tf

from strategies.collectives import encoding
from strategies.collectives.host import Workers
from strategies.health.messages import VARIABLE_CREATION
from strategies.runtime import graphs
from strategies.transport import buffers
from strategies.transport.process_group import ProcessGroup
from tfdist_values import MirroredVariable

_BATCH_BYTES = 4 << 20


@dataclasses.dataclass
class _Entry:
    name: str
    dtype: str
    shape: list[int]
    zeros: bool = False

    def differs_from(self, other: "_Entry") -> bool:
        return (self.dtype, self.shape) != (other.dtype, other.shape)

    def __str__(self) -> str:
        return f"{self.name} {self.dtype} {tuple(self.shape)}"


class InitialValues:
    """The variables of all strategies over one process group that await the chief's value."""

    def __init__(self, workers: Workers, process_group: ProcessGroup) -> None:
        self._workers, self._process_group = workers, process_group
        self._pending: collections.deque[tuple[_Entry, MirroredVariable, tf.Tensor]] = (
            collections.deque()
        )
        self._received: collections.deque[tuple[_Entry, np.ndarray]] = collections.deque()
        self._busy = False
        process_group.deferred = self
        graphs.before_execution.add(self)

    def add(self, variable: MirroredVariable, value: tf.Tensor) -> None:
        entry = _Entry(variable.name.removesuffix(":0"), value.dtype.name, value.shape.as_list())
        self._pending.append((entry, variable, value))
        if self._workers.index != 0:
            variable._before_eager_use = self.flush
            self._apply_received()

    def flush(self) -> None:
        """Sends or receives the values of all variables that wait."""
        if self._busy or not self._pending:
            return
        self._busy = True
        try:
            with tf.init_scope():
                while self._pending:
                    self._exchange()
                    self._apply_received()
        finally:
            self._busy = False
            buffers.release()

    def before_exchange(self) -> None:
        """Implements `DeferredExchanges`."""
        self.flush()
        if self._received and not self._busy:
            raise self._unlike(self._workers.index, self._received[0][0], None)

    def _exchange(self) -> None:
        is_chief = self._workers.index == 0
        entries = [entry for entry, _, _ in self._pending]
        arrays = [np.asarray(v._numpy(), _numpy_dtype(e)) for e, _, v in self._pending if is_chief]
        for entry, array in zip(entries, arrays, strict=False):
            entry.zeros = not array.dtype.hasobject and not array.ravel().view(np.uint8).any()
        listing = json.dumps([dataclasses.astuple(entry) for entry in entries]).encode()
        with self._workers.exchange(VARIABLE_CREATION, f", from {entries[0]} on") as transport:
            rows = encoding.gather_bytes(transport, np.frombuffer(listing, np.uint8))
            listings = [[_Entry(*fields) for fields in json.loads(row.tobytes())] for row in rows]
            for worker, theirs in enumerate(listings):
                for chiefs, other in zip(listings[0], theirs, strict=False):
                    if chiefs.differs_from(other):
                        raise self._unlike(worker, chiefs, other)
            values: dict[int, np.ndarray] = {}
            for batch in _batches(listings[0]):
                data = encoding.encode([arrays[i] for i in batch]) if is_chief else None
                data = encoding.broadcast_bytes(transport, data, 0)
                dtypes = [_numpy_dtype(listings[0][i]) for i in batch]
                if not is_chief:
                    values.update(zip(batch, encoding.decode(data, dtypes), strict=True))
        if is_chief:
            self._pending.clear()
            return
        for position, entry in enumerate(listings[0]):
            value = np.zeros(entry.shape, _numpy_dtype(entry)) if entry.zeros else values[position]
            self._received.append((entry, value))

    def _apply_received(self) -> None:
        while self._pending and self._received:
            (mine, variable, _), (chiefs, array) = self._pending.popleft(), self._received.popleft()
            variable._before_eager_use = None
            if mine.differs_from(chiefs):
                raise self._unlike(self._workers.index, chiefs, mine)
            with tf.init_scope():
                value = tf.constant(array, variable.dtype)
                for component in variable._values:
                    with tf.device(component.device):
                        component.assign(value, read_value=False)

    def _unlike(self, worker: int, chiefs: _Entry, other: _Entry | None) -> Exception:
        self._pending.clear()
        self._received.clear()
        return self._process_group.monitor.fail(
            "mismatch",
            None,
            "The workers build unlike models. The first variable that differs is\n"
            f"  worker 0: {chiefs}\n  worker {worker}: {other or 'not created'}\n"
            "Every worker must create the same variables in the strategy's scope, in one order.",
        )


def initial_values_of(workers: Workers) -> InitialValues | None:
    """Returns the one that belongs to the workers' process group, or None for a lone worker."""
    group = workers.process_group
    return group.attachment(InitialValues, lambda: InitialValues(workers, group)) if group else None


def _numpy_dtype(entry: _Entry) -> np.dtype:
    return np.dtype(tf.as_dtype(entry.dtype).as_numpy_dtype)


def _batches(entries: list[_Entry]) -> list[list[int]]:
    """Returns the positions of the values to send, in groups that bound the extra memory."""
    batches: list[list[int]] = []
    filled = _BATCH_BYTES
    for position, entry in enumerate(entries):
        if entry.zeros:
            continue
        if filled >= _BATCH_BYTES:
            batches.append([])
            filled = 0
        batches[-1].append(position)
        filled += int(np.prod(entry.shape)) * _numpy_dtype(entry).itemsize
    return batches
