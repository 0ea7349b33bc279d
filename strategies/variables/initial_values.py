"""Gives every worker the chief's initial values, many variables at a time.

The chief sends what it has created at the end of a scope, before a function runs and before any
other collective. Another worker receives at those points too, or as soon as it needs a value. A
batch may hold variables that it has not created yet, which then wait for it.
"""

import collections
import dataclasses
import json
import math

import numpy as np
import tensorflow as tf

from strategies.collectives import encoding
from strategies.collectives.bucketing import buckets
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
        self._pending: collections.deque[tuple[_Entry, MirroredVariable, np.ndarray]] = (
            collections.deque()
        )
        self._received: collections.deque[tuple[_Entry, np.ndarray | None]] = collections.deque()
        self._busy = False
        process_group.deferred = self
        graphs.before_execution.add(self)

    def add(self, variable: MirroredVariable, value: tf.Tensor) -> None:
        entry = _Entry(variable.name.removesuffix(":0"), value.dtype.name, value.shape.as_list())
        array = np.asarray(value._numpy(), _numpy_dtype(entry))
        entry.zeros = not array.dtype.hasobject and not array.ravel().view(np.uint8).any()
        self._pending.append((entry, variable, array))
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
        finally:
            self._busy = False
            buffers.release()

    def before_exchange(self) -> None:
        """Implements `DeferredExchanges`."""
        self.flush()
        if self._received and not self._busy:
            raise self._mismatch(self._workers.index, self._received[0][0], None)

    def _exchange(self) -> None:
        is_chief = self._workers.index == 0
        entries = [entry for entry, _, _ in self._pending]
        arrays = [value for _, _, value in self._pending if is_chief]
        listing = json.dumps([dataclasses.astuple(entry) for entry in entries]).encode()
        with self._workers.exchange(VARIABLE_CREATION, f", from {entries[0]} on") as transport:
            rows = encoding.gather_bytes(transport, np.frombuffer(listing, np.uint8))
            listings = [[_Entry(*fields) for fields in json.loads(row.tobytes())] for row in rows]
            for worker, theirs in enumerate(listings):
                for chiefs, other in zip(listings[0], theirs, strict=False):
                    if chiefs.differs_from(other):
                        raise self._mismatch(worker, chiefs, other)
            for batch in _batches(listings[0]):
                sent = [i for i in batch if not listings[0][i].zeros]
                data = encoding.encode([arrays[i] for i in sent]) if is_chief else None
                data = encoding.broadcast_bytes(transport, data, 0)
                if not is_chief:
                    dtypes = [_numpy_dtype(listings[0][i]) for i in sent]
                    values = dict(zip(sent, encoding.decode(data, dtypes), strict=True))
                    self._received.extend((listings[0][i], values.get(i)) for i in batch)
                    self._apply_received()
        if is_chief:
            self._pending.clear()

    def _apply_received(self) -> None:
        while self._pending and self._received:
            (mine, variable, _), (chiefs, array) = self._pending.popleft(), self._received.popleft()
            variable._before_eager_use = None
            if mine.differs_from(chiefs):
                raise self._mismatch(self._workers.index, chiefs, mine)
            if mine.zeros and chiefs.zeros:
                continue
            with tf.init_scope():
                array = np.zeros(mine.shape, _numpy_dtype(mine)) if array is None else array
                value = tf.constant(array, variable.dtype)
                for component in variable._values:
                    with tf.device(component.device):
                        component.assign(value, read_value=False)

    def _mismatch(self, worker: int, chiefs: _Entry, other: _Entry | None) -> Exception:
        self._pending.clear()
        self._received.clear()
        return self._process_group.monitor.fail(
            "mismatch",
            None,
            "The workers build different models. The first variable that differs is\n"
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
    """Returns the entries' positions, in groups that bound the extra memory. Zeros are not sent."""
    sizes = [0 if e.zeros else math.prod(e.shape) * _numpy_dtype(e).itemsize for e in entries]
    return buckets(dict(enumerate(sizes)), _BATCH_BYTES)
