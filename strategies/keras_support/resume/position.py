"""How far a `fit` has read its input, and the way back there in another run."""

import contextlib
import itertools
import math
import time
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.checkpoint import nests
from strategies.cluster.environment import is_on
from strategies.collectives.host import Workers
from strategies.inputs import batch_spec, replay
from strategies.inputs.iterator import DistributedIterator
from strategies.inputs.record_sharding import OwnSlices
from strategies.inputs.sharding import ReplicaBatches, WholeBatches
from strategies.keras_support.resume import python_state
from strategies.runtime.logs import logger
from strategies.runtime.patching import setting
from tfdist_values import select_replica

_SLOW_SECONDS = 30


class Position:
    """Follows Keras's epoch iterator. A pass is the life of one iterator over the dataset.

    A resumed run takes Keras's iterator through the same epochs, so that its counters, a
    `PyDataset`'s hooks and the shuffles all move on. It reads in full only the pass in progress.

    Attributes:
        calls: How many calls of the train function this epoch has finished.
        batch: The last batch that was read only to be passed over.
    """

    def __init__(self, workers: Workers, epochs: Any, saved: dict[str, Any] | None) -> None:
        self._workers, self._epochs, self._saved = workers, epochs, saved
        self._shared = epochs._distributed_dataset
        self._source = getattr(epochs.data_adapter, "py_dataset", None)
        self._needs = replay.needs(self._shared._pipeline._dataset)
        self._seeds = replay.seed_variables(self._shared._pipeline._dataset)
        self.calls, self.batch = 0, None
        self._past: list[int] = []  # The calls of each finished epoch.
        self._pass_start = 0  # Where in that list the pass in progress began.
        self._iterator: Any = None
        self._last: Any = None
        self._started: Iterator[Any] | None = None
        # The random streams before the first epoch, and before the one that is named in it.
        self._first = self._latest = self._streams() if saved is None else saved["first"]
        self._replays, self._slow_at = True, time.monotonic() + _SLOW_SECONDS
        if saved is not None:
            wanted = is_on("TFDIST_REPLAY", "skip the replay")
            self._replays = all(workers.gather_json("TFDIST_REPLAY", wanted))
            self._set_streams(self._first)
        epochs._enumerate_iterator = self._steps

    def close(self) -> None:
        """Lets go of the pipeline, which would otherwise run until the next collection."""
        del self._epochs._enumerate_iterator
        if enqueuer := getattr(self._epochs.data_adapter, "enqueuer", None):
            enqueuer.stop(drain_queue_and_join=False)  # A SIGTERM may have ended its processes.
        vars(self).clear()

    def begin_epoch(self) -> None:
        """Takes in what the callbacks have drawn or shuffled. This is a collective."""
        if self._latest["epoch"] == len(self._past):
            self._latest = self._streams(len(self._past))

    def end_call(self) -> None:
        self.calls += 1
        self._last = self._iterator._last

    def end_epoch(self) -> None:
        """Moves on to the start of the next epoch. This is a collective."""
        epochs, done = self._epochs, len(self._past) + 1
        goes_on = epochs.steps_per_epoch and epochs._current_iterator is self._iterator
        if not goes_on or not (self._needs.calls_python or self._seeds):
            self._latest = self._streams(done)
        if not goes_on:
            self._pass_start, self._iterator, self._last = done, None, None
        self._past.append(self.calls)
        self.calls = 0

    def state(self) -> dict[str, Any]:
        return {
            "calls": [*self._past, self.calls],
            "pass_start": self._pass_start,
            "first": self._first,
            "latest": self._latest,
            "layout": self._layout(),
            "fingerprint": self._fingerprint(),
        }

    def replay_epochs(self) -> None:
        """Goes through the epochs that the backup had finished."""
        assert self._saved is not None
        saved, epochs = self._saved, self._epochs
        self._latest, self._pass_start = saved["latest"], saved["pass_start"]
        passes = 0
        for epoch, calls in enumerate(saved["calls"][:-1]):
            if self._latest["epoch"] == epoch:
                self._set_streams(self._latest)
            with self._reading(epoch), type(epochs).catch_stop_iteration(epochs):
                previous = self._iterator
                for call, _ in enumerate(self._steps()):
                    is_new = call == 0 and self._iterator is not previous
                    passes += is_new
                    self._pass_over(self._wanted(epoch, passes, is_new))
                    if call == calls:  # The data ran out here.
                        raise StopIteration
            self._past.append(calls)
        if self._latest["epoch"] == len(self._past):
            self._set_streams(self._latest)
        if self._pass_start == len(self._past):
            self._iterator = self._last = None
        elif not saved["calls"][-1]:
            self._check(saved)

    def replay_calls(self) -> None:
        """Goes through the steps that the backup had finished of its last epoch."""
        assert self._saved is not None
        if self._latest["epoch"] == len(self._past):
            self._set_streams(self._latest)
        steps, self.calls = self._steps(), self._saved["calls"][-1]
        for _ in itertools.islice(steps, self.calls):
            self._pass_over(self._epochs.steps_per_execution)
        self._started = steps
        if self.calls:
            self._check(self._saved)

    def skip_rest_of_epoch(self) -> None:
        self._started = iter(())

    def _steps(self) -> Iterator[Any]:
        started, self._started = self._started, None
        return started or self._noting(type(self._epochs)._enumerate_iterator(self._epochs))

    def _noting(self, steps: Iterator[Any]) -> Iterator[Any]:
        for step in steps:
            self._iterator = step[-1]
            yield step

    def _wanted(self, epoch: int, passes: int, is_new: bool) -> int:
        """How many batches to read of one call in a finished epoch."""
        needs = self._needs
        if epoch >= self._pass_start or needs.all_passes or (needs.first_pass and passes == 1):
            return self._epochs.steps_per_execution
        return int(is_new and needs.first_batches and self._source is None)

    def _reading(self, epoch: int) -> contextlib.AbstractContextManager[None]:
        """A `PyDataset`'s workers would keep for later the batches that are not read."""
        if self._source is None or epoch >= self._pass_start:
            return contextlib.nullcontext()
        return setting(self._epochs.data_adapter, enqueuer=None)

    def _pass_over(self, count: int) -> None:
        iterator: DistributedIterator = self._iterator
        if not self._replays:
            count = min(count, self.batch is None)  # The metrics are built from one.
        for batch in itertools.islice(iterator, count) if count else ():
            self.batch, self._last = select_replica(0, batch), iterator._last
        if time.monotonic() > self._slow_at and self._workers.index == 0:
            self._slow_at = math.inf
            logger.warning(
                "Still reading the input up to where the backup was made. With TFDIST_REPLAY=0, "
                "training goes on at once, but skips and repeats rows."
            )

    def _layout(self) -> list[int] | None:
        """What the batches depend on, where each worker has data of its own."""
        feed = self._shared._feed
        is_own = isinstance(feed, ReplicaBatches) and not isinstance(feed, OwnSlices)
        return list(feed._communicator.replicas_by_worker) if is_own else None

    def _fingerprint(self) -> int | None:
        """Stands for the last global batch, if this worker has seen all of it."""
        feed = self._shared._feed
        is_whole = isinstance(feed, WholeBatches) or feed._communicator.num_replicas == 1
        if self._last is None or not is_whole:
            return None
        with tf.device(self._workers.host):
            return int(batch_spec.fingerprint(self._last[0]))

    def _check(self, saved: dict[str, Any]) -> None:
        marks = {saved["fingerprint"], self._fingerprint()}
        if not self._replays:
            return
        if saved["layout"] != self._layout():
            reason = "Each worker has data of its own, and the workers are not those of the backup"
        elif None not in marks and len(marks) > 1:
            reason = "The input does not yield the batches that it did before the backup"
        elif None in marks and not self._needs.is_certain:
            reason = "The input draws random numbers or calls Python, and cannot be checked"
        else:
            return
        if self._workers.index == 0:
            logger.warning(
                "%s. Training goes on at the same step, but this pass may skip or repeat rows, or "
                "augment them differently. To resume exactly, give all workers one dataset, and "
                "call keras.utils.set_random_seed before you build it.",
                reason,
            )

    def _streams(self, epoch: int = 0) -> dict[str, Any]:
        """Returns the chief's, and whether every worker's are the same. This is a collective."""
        own = {
            "global": python_state.streams(),
            "source": python_state.attributes(self._source),
            "layers": [variable.numpy() for variable in self._seeds],
        }
        digests = np.array([zlib.crc32(nests.encode(part).data) for part in own.values()])
        rows = self._workers.gather_bytes("the comparison of random streams", digests.tobytes())
        alike = np.all([np.frombuffer(row, digests.dtype) == digests for row in rows], axis=0)
        shared = [name for name, is_alike in zip(own, alike, strict=True) if is_alike]
        if not alike.all():
            (data,) = self._workers.broadcast_arrays("random streams", [nests.encode(own)])
            own = nests.decode(data)
        return {**own, "alike": shared, "epoch": epoch}

    def _set_streams(self, saved: dict[str, Any]) -> None:
        def applies(name: str) -> bool:
            return self._workers.index == 0 or name in saved["alike"]

        if applies("global"):
            python_state.set_streams(saved["global"])
        if applies("source"):
            python_state.set_attributes(self._source, saved["source"])
        if applies("layers"):
            for variable, value in zip(self._seeds, saved["layers"], strict=False):
                variable.assign(value)
