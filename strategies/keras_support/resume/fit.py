"""A `fit` with `BackupAndRestore`: it resumes at the step, and backs up when it has to end."""

import contextlib
import functools
import inspect
import itertools
import os
import secrets
import signal
import time
import weakref
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from strategies.collectives.host import Workers
from strategies.health import reports
from strategies.inputs.dataset import DistributedDataset
from strategies.inputs.feeds.replica_batches import ReplicaBatches
from strategies.inputs.rewriting import seeding
from strategies.keras_support.resume import backup, backup_state, checks, csv_logs
from strategies.keras_support.resume.clock import Clock
from strategies.keras_support.resume.progress import Progress
from strategies.keras_support.resume.validation import Validation
from strategies.runtime import signals
from strategies.runtime.logs import logger
from strategies.runtime.patching import Wrapper, overridden, setting

_Policy = tf.data.experimental.AutoShardPolicy
_READ_BY = "_tfdist_read_by"

_traced_for_rollback: "weakref.WeakSet[Any]" = weakref.WeakSet()


@contextlib.contextmanager
def backed_up(workers: Workers, call: inspect.BoundArguments, given: list[Any]) -> Iterator[list]:
    """Surrounds a `fit` to which some worker gives a backup. Yields the callbacks to use."""
    model, flags = call.arguments["self"], workers.flags
    backups = [c for c in given if isinstance(c, backup.Callback)]
    with contextlib.ExitStack() as stack:
        found = stack.enter_context(backup.newest(workers, backups))
        keys = [key for key, _, _ in backup_state.stateful(given)]
        logs = csv_logs.loggers(given)
        mine = [[keys, len(logs)], secrets.randbits(62) + 1, csv_logs.starts(given)]
        rows = workers.gather_json("the start of backups", mine)
        run: dict[str, Any] = {"run": rows[0][1], "log_starts": {}}
        for _, _, starts in reversed(rows):
            run["log_starts"] |= starts
        if found:
            # An earlier release did not note where the logs began. Rows of epoch 0 are then kept.
            starts = {} if found.metadata.get("epoch") else run["log_starts"]
            run = {
                "run": found.metadata.get("run", run["run"]),
                "log_starts": found.metadata.get("log_starts", starts),
            }
        _seed_shuffles(call.arguments, run["run"], workers)
        if model.built:  # All must create the same variables, with or without a folder.
            backup_state.build_optimizers(model, found.state.get("trained", ()) if found else ())
            if found:
                checks.require_same_model(model, found.weights, found.folder)
        if workers.size > 1:
            stack.enter_context(setting(workers.rollback, is_used=True))
            if model.train_function not in _traced_for_rollback:
                model.train_function = None
        are_alike = all(row[0] == mine[0] for row in rows)
        progress = Progress(workers, model, given, run, found, are_alike)
        sigterm = signals.DeferredSigterm(flags.note_signal)
        stack.callback(sigterm.close)
        stack.enter_context(progress.following(Validation(call)))
        due: list[Any] = []
        for callback in backups:
            stack.enter_context(overridden(callback, "_save_model", lambda _, c: due.append(c)))
            stack.enter_context(overridden(callback, "_load_model", _loading(progress)))
        # The backup stays until every callback has ended, as one may yet fail to save the model.
        to_delete = [callback for callback in backups if callback.delete_checkpoint]
        for callback in backups:
            stack.enter_context(setting(callback, delete_checkpoint=False))
        for log in logs if found else ():
            stack.enter_context(setting(log, append=True))
        stack.enter_context(reports.backing_up(workers.index))

        def terminate() -> None:
            _terminate(workers, progress, backups, sigterm)

        # A backup must hold what Keras's callbacks make of the step, so it waits for the last.
        stateful = [callback for _, callback, _ in backup_state.stateful(given)]
        place = max(map(given.index, [*stateful, *logs])) + 1 if are_alike else len(given)
        callbacks = [
            _First(workers, progress, terminate),
            *given[:place],
            _Writer(progress, due, Clock(workers, progress), backups if are_alike else []),
            *given[place:],
            _Last(workers, progress, sigterm, terminate),
        ]
        try:
            yield callbacks
        except Exception:
            _rescue(workers, progress, backups)
            raise
        for callback in to_delete:
            backup.delete(callback)


def _seed_shuffles(arguments: dict[str, Any], run: int, workers: Workers) -> None:
    """Puts the run's own seeds in the shuffles of a `fit`'s data that have none."""
    given = {name: arguments.get(name) for name in ("x", "validation_data")}
    plain = {name: x for name, x in given.items() if isinstance(x, tf.data.Dataset)}
    shared = {name: x for name, x in given.items() if isinstance(x, DistributedDataset)}
    datasets = plain | {name: x._pipeline._dataset for name, x in shared.items()}
    # In a notebook, the run that is resumed has moved these very datasets' shuffles on.
    anew = any(vars(dataset).get(_READ_BY) == run for dataset in datasets.values())
    for dataset in datasets.values():
        vars(dataset)[_READ_BY] = run

    def seeds(name: str) -> Iterator[int]:
        policy = datasets[name].options().experimental_distribute.auto_shard_policy
        is_own = policy == _Policy.OFF or type(getattr(given[name], "_feed", 0)) is ReplicaBatches
        for index in itertools.count((name != "x") << 16):
            yield run ^ zlib.crc32(b"%d %d" % (workers.index * is_own, index))

    def seed_each(own: Iterator[int], dataset: tf.data.Dataset) -> tf.data.Dataset:
        return seeding.seeded([dataset], next(own), anew)[0]

    if plain:  # Together, since they may share a shuffle.
        seed = next(seeds(next(iter(plain))))
        arguments.update(zip(plain, seeding.seeded([*plain.values()], seed, anew), strict=True))
    for name, x in shared.items():
        if seeding.seeded([datasets[name]], run, anew)[0] is not datasets[name]:
            arguments[name] = x._transformed(functools.partial(seed_each, seeds(name)))


def _loading(progress: Progress) -> Wrapper:
    def load(original: Wrapper, callback: Any) -> None:
        if not callback.model.built:
            original(callback)  # Which says what is wrong.
        progress.load()

    return load


def _terminate(
    workers: Workers, progress: Progress, backups: Sequence[Any], sigterm: signals.DeferredSigterm
) -> None:
    """All workers call this at the same point."""
    progress.broadcast_callback_states()
    progress.write(backups, is_last=True)
    folders = [os.fspath(callback.backup_dir) for callback in backups]
    rows = workers.gather_json("the backup after SIGTERM", folders)
    if workers.index == 0 or not reports.launcher_folder():
        logger.warning(
            "Stopped by SIGTERM %s, and backed up in %r. To resume, run the same script again, on "
            "any number of workers.",
            progress.describe(),
            (folders or max(rows))[0],
        )
    workers.flags.signalled = workers.flags.any_signalled = False
    sigterm.close(is_handled=True)
    raise SystemExit(128 + signal.SIGTERM)


def _rescue(workers: Workers, progress: Progress, backups: Sequence[Any]) -> None:
    """Backs up the last finished step, if the job has lost a worker."""
    failure = workers.process_group and workers.process_group.monitor.failure
    is_lost = isinstance(failure, (tf.errors.AbortedError, tf.errors.DeadlineExceededError))
    if not is_lost or not backups or not progress.has_news:
        return
    try:
        obstacle = progress.rescue(backups)
    except Exception as error:  # The failure is what the user needs to see.
        obstacle = f"the attempt raised {error!r}"
    if obstacle:
        logger.warning("A restart resumes from the last backup, because %s.", obstacle)
    else:
        logger.warning("Backed up %s, where a restart resumes.", progress.describe())


class _First(keras.callbacks.Callback):
    """Runs before the user's callbacks."""

    def __init__(self, workers: Workers, progress: Progress, terminate: Any) -> None:
        super().__init__()
        self._workers, self._progress, self._terminate = workers, progress, terminate

    def on_train_begin(self, logs: Any = None) -> None:
        self._progress.rewind_logs()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._progress.hold(epoch)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._progress.end_step(batch, logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._progress.hold(epoch)

    def on_train_end(self, logs: Any = None) -> None:
        """Also keeps a worker that finds the last backup deleted from writing it again."""
        if any(self._workers.gather_json("the end of training", self._workers.flags.signalled)):
            self._terminate()
        self._progress.has_news = False


class _Writer(keras.callbacks.Callback):
    """Writes the backups that are `due`, and those in `timed` whenever the clock asks."""

    def __init__(self, progress: Progress, due: list[Any], clock: Clock, timed: list[Any]) -> None:
        super().__init__()
        self._progress, self._due, self._clock, self._timed = progress, due, clock, timed

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if backups := self._timed if self._timed and self._clock.is_due() else self._due:
            start = time.monotonic()
            self._progress.write(backups)
            self._clock.note_backup(time.monotonic() - start)
            self._due.clear()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._progress.end_epoch()
        self.on_train_batch_end(0)


class _Last(keras.callbacks.Callback):
    """Runs after the user's callbacks."""

    def __init__(
        self, workers: Workers, progress: Progress, sigterm: signals.DeferredSigterm, terminate: Any
    ) -> None:
        super().__init__()
        self._workers, self._progress = workers, progress
        self._sigterm, self._terminate = sigterm, terminate

    def on_train_begin(self, logs: Any = None) -> None:
        _traced_for_rollback.add(self._progress.model.train_function)
        self._progress.begin_training()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._sigterm.install()  # A callback may have set a handler of its own.
        self._progress.begin_epoch()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._workers.rollback.begin_step()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        flags = self._workers.flags
        if flags.any_signalled or (flags.signalled and self._workers.size == 1):
            self._terminate()

    # Keras may call `on_test_batch_end` on another thread.
    on_test_batch_begin = on_train_batch_end
