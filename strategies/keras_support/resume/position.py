"""How far a `fit` has read its input, and the way back there in another run."""

import contextlib
import itertools
import threading
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.checkpoint import nests
from strategies.cluster.environment import is_on
from strategies.collectives.host import Workers
from strategies.inputs import batch_spec
from strategies.inputs.feeds.global_batches import WholeBatches
from strategies.inputs.feeds.replica_batches import ReplicaBatches
from strategies.keras_support.resume import python_state
from strategies.keras_support.resume.replay import Replay, seed_variables
from strategies.keras_support.resume.validation import Validation
from strategies.runtime.logs import logger

_SLOW_SECONDS = 30


class Position:
    """Counts a `fit`'s steps, and keeps the random streams on which its input depends.

    Attributes:
        calls: How many calls of the train function this epoch has finished.
    """

    def __init__(
        self, workers: Workers, epochs: Any, validation: Validation, saved: dict[str, Any] | None
    ) -> None:
        self._workers, self._epochs, self._saved = workers, epochs, saved
        self._replay, self._validation = Replay(epochs), validation
        self._own_seeds = seed_variables(self._replay.shared._pipeline._dataset)
        self._seeds = self._own_seeds + validation.seeds
        self.calls = 0
        self._past: list[int] = []  # The calls of each finished epoch.
        self._pass_start = 0  # Where in that list the pass in progress began.
        self._is_checked = True
        self._started: Iterator[Any] | None = None
        # The random streams before the first epoch, and before the one that is named in it.
        self._first = self._latest = self._streams() if saved is None else saved["first"]
        if saved is not None:
            wanted = is_on("TFDIST_REPLAY", "skip the replay")
            self._replay.is_on = all(workers.gather_json("TFDIST_REPLAY", wanted))
            self._set_streams(self._first)
        epochs._enumerate_iterator = self._steps

    def close(self) -> None:
        """Lets go of the pipeline, which would otherwise run until the next collection."""
        del self._epochs._enumerate_iterator
        if enqueuer := getattr(self._epochs.data_adapter, "enqueuer", None):
            enqueuer.stop(drain_queue_and_join=False)  # A SIGTERM may have ended its processes.
        vars(self).clear()

    @property
    def batch(self) -> Any:
        """A batch that has been skipped, or else its types, from which Keras can build metrics."""
        iterator = self._replay.iterator
        feed = iterator._feed
        return feed.layout.nest(feed._specs if iterator._last is None else iterator._last[0])

    def begin_epoch(self) -> None:
        """Takes in what the callbacks have drawn or shuffled. This is a collective."""
        if self._latest["epoch"] == len(self._past):
            self._latest = self._streams(len(self._past))

    def end_call(self) -> None:
        self.calls += 1
        if not self._is_checked:
            self._check()

    def end_epoch(self) -> None:
        """Moves on to the start of the next epoch. This is a collective."""
        epochs, replay, done = self._epochs, self._replay, len(self._past) + 1
        goes_on = epochs.steps_per_epoch and epochs._current_iterator is replay.iterator
        if not goes_on or not (replay.calls_python or self._own_seeds):
            self._latest = self._streams(done)
        if not goes_on:
            self._pass_start, replay.iterator, self._is_checked = done, None, True
        self._past.append(self.calls)
        self.calls = 0

    def state(self) -> dict[str, Any]:
        cursor = getattr(self._replay.iterator, "_cursor", None)
        return {
            "calls": [*self._past, self.calls],
            "pass_start": self._pass_start,
            "first": self._first,
            "latest": self._latest,
            "layout": self._layout(),
            "fingerprint": self._fingerprint(),
            **({} if cursor is None else {cursor.mark_name: cursor.mark}),
        }

    def replay_epochs(self, next_epoch: int, is_last: bool) -> None:
        """Goes through the epochs that the backup had finished.

        Args:
            next_epoch: The number of the one after them.
            is_last: Whether no steps of that one are to be replayed.
        """
        assert self._saved is not None
        saved, replay = self._saved, self._replay
        self._latest, self._pass_start = saved["latest"], saved["pass_start"]
        first_epoch = next_epoch - len(saved["calls"]) + 1
        with self._watched():
            for index, calls in enumerate(saved["calls"][:-1]):
                if self._latest["epoch"] == index:
                    self._set_streams(self._latest)
                replay.finished_epoch(calls, is_needed=index >= self._pass_start)
                draws_matter = index >= self._latest["epoch"]
                self._validation.replay(first_epoch + index, draws_matter, replay.is_on)
                self._past.append(calls)
            if self._latest["epoch"] == len(self._past):
                self._set_streams(self._latest)
            if self._pass_start == len(self._past):
                replay.settle(is_abandoned=True)
                replay.iterator = None
            elif is_last:
                self._arrive()

    def replay_calls(self) -> None:
        """Goes through the steps that the backup had finished of its last epoch."""
        assert self._saved is not None
        if self._latest["epoch"] == len(self._past):
            self._set_streams(self._latest)
        steps, self.calls = self._steps(), self._saved["calls"][-1]
        with self._watched():
            for _ in itertools.islice(steps, self.calls):
                self._replay.skip(self._epochs.steps_per_execution)
            self._started = steps
            if self._replay.iterator is not None:
                self._arrive()

    def skip_rest_of_epoch(self) -> None:
        self._started = iter(())

    def _steps(self) -> Iterator[Any]:
        started, self._started = self._started, None
        return started or self._replay.steps()

    def _arrive(self) -> None:
        """Ends the replay. A divided pipeline only skips its tickets once it is read."""
        self._replay.settle(is_abandoned=False)
        self._is_checked = False
        if self._replay.iterator._cursor is None:
            self._check()

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        text = (
            "Still reading the input up to where the backup was made. With TFDIST_REPLAY=0, "
            "training goes on at once, but skips and repeats rows."
        )
        timer = threading.Timer(_SLOW_SECONDS, logger.warning, [text])
        if self._workers.index == 0:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _layout(self) -> list[int] | None:
        """What the batches depend on, where each worker has data of its own."""
        feed = self._replay.shared._feed
        is_own = isinstance(feed, ReplicaBatches)
        return list(feed._communicator.replicas_by_worker) if is_own else None

    def _fingerprint(self) -> int | None:
        """Stands for the last global batch, if this worker has seen all of it."""
        iterator = self._replay.iterator
        if iterator is None or iterator._last is None:
            return None
        feed = iterator._feed
        if not isinstance(feed, WholeBatches) and feed._communicator.num_replicas > 1:
            return None
        with tf.device(self._workers.host):
            return int(batch_spec.fingerprint(iterator._last[0]))

    def _check(self) -> None:
        """Warns if the last batch that was skipped is not, or may not be, the backup's."""
        assert self._saved is not None
        saved, cursor, self._is_checked = self._saved, self._replay.iterator._cursor, True
        if cursor is None:
            marks = {saved["fingerprint"], self._fingerprint()}
        else:
            marks = {saved.get(cursor.mark_name), cursor.skipped_mark}
        if not self._replay.is_on:
            return
        if saved["layout"] != self._layout():
            reason = "Each worker has data of its own, and the workers are not those of the backup"
        elif None not in marks and len(marks) > 1:
            reason = "The input does not yield the batches that it did before the backup"
        elif None in marks and not self._replay.is_certain:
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
            "source": python_state.attributes(self._replay.source),
            "validation": python_state.attributes(self._validation.source),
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
            python_state.set_attributes(self._replay.source, saved["source"])
        if applies("validation") and "validation" in saved:
            python_state.set_attributes(self._validation.source, saved["validation"])
        if applies("layers"):
            for variable, value in zip(self._seeds, saved["layers"], strict=False):
                variable.assign(value)
