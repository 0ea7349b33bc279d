"""Where a `fit` stands, in the form that a backup holds, and the way back there."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from strategies.checkpoint import nests
from strategies.collectives.host import Workers
from strategies.health.rollback import MAX_KEPT_BYTES
from strategies.keras_support.adoption import optimizers_of
from strategies.keras_support.resume import backup, backup_state, csv_logs
from strategies.keras_support.resume.draws import StepDraws
from strategies.keras_support.resume.position import Position
from strategies.keras_support.resume.validation import Validation
from strategies.keras_support.variables import group_of, summed_on_read
from strategies.runtime import graphs
from strategies.runtime.logs import logger
from strategies.runtime.patching import Wrapper, overridden
from strategies.variables.sharded import ShardedVariable
from strategies.variables.sharded_weight import ShardedWeight


class Progress:
    """Follows one `fit`. Between any two of these calls, it can be written as a backup.

    Args:
        workers: Those of the model.
        model: The model that is fitted.
        callbacks: The user's.
        run: The entries of the metadata that stay the same when the run is resumed.
        found: The backup to resume from.
        are_alike: Whether all workers have the same callbacks of Keras's.

    Attributes:
        has_news: Whether a step has ended in this process, and training has not.
    """

    def __init__(
        self,
        workers: Workers,
        model: keras.Model,
        callbacks: Sequence[Any],
        run: dict[str, Any],
        found: backup.Backup | None,
        are_alike: bool,
    ) -> None:
        self._workers, self.model, self._callbacks = workers, model, callbacks
        self._run, self._found, self._are_alike = run, found, are_alike
        self._saved = found.state if found else {}
        self._position: Position
        self.has_news = self._is_loaded = self._has_begun = self._stops = False
        self._epoch = self._batch = 0
        self._logs: dict[str, Any] = {}
        self._totals: list[Any] | None = None  # The metrics', while they hold something else.
        self._held: tuple[dict[str, Any], list[Any]] | None = None
        self._others_states: dict[str, Any] = {}
        self._draws = StepDraws(model)

    @contextlib.contextmanager
    def following(self, validation: Validation) -> Iterator[None]:
        """Surrounds Keras's `fit`."""
        with contextlib.ExitStack() as stack:

            def attach(original: Wrapper, model: Any, iterator: Any = None, **_: Any) -> None:
                if "_position" not in vars(self):  # Later calls are those of `evaluate`.
                    saved = self._saved.get("position")
                    self._position = Position(self._workers, iterator, validation, saved)
                    stack.callback(self._position.close)

            stack.enter_context(overridden(self.model, "_maybe_symbolic_build", attach))
            stack.enter_context(overridden(self.model, "_get_metrics_result_or_logs", self._result))
            stack.callback(self._workers.rollback.watch, [], whole=False)
            # Keras never clears it, so the model's next `fit` would skip those epochs too.
            stack.callback(setattr, self.model, "_initial_epoch", self.model._initial_epoch)
            yield

    def rewind_logs(self) -> None:
        """Takes the CSV logs back to the backup, before their callbacks open them."""
        if self._found is not None:
            epoch = self._saved.get("epoch", self._found.metadata.get("epoch", 0))
            for log in csv_logs.loggers(self._callbacks):
                csv_logs.drop_rows(log, self._run["log_starts"].get(log.filename, 0), epoch)

    def load(self) -> None:
        """Sets the weights and the epoch, for the callbacks that come later to see."""
        if self._found is not None and not self._is_loaded:
            self._is_loaded = True
            self._load_variables(self._found)
            if (epoch := self._saved.get("epoch", self._found.metadata.get("epoch"))) is not None:
                self.model._initial_epoch = self._epoch = epoch

    def begin_training(self) -> None:
        self.load()
        self._draws.restore(self._saved.get("draws", {}))
        if not (saved := self._saved):
            return
        self._others_states = {} if self._are_alike else saved["callbacks"]
        backup_state.set_callback_states(self._callbacks, saved["callbacks"])
        self._position.replay_epochs(saved["epoch"], is_last=not saved["has_begun"])
        if not saved["has_begun"]:
            self._saved = {}
            if saved["stops"]:  # Only the end of training was left.
                self._stops, self.model._initial_epoch = True, sys.maxsize
                if self._workers.index == 0:
                    logger.warning(
                        "The backup is of a fit that a callback had stopped, so no epoch is left. "
                        "To train further, load its weights and name another backup folder."
                    )

    def hold(self, epoch: int) -> None:
        """Keeps what an epoch's callbacks may change, as a failure may come halfway through."""
        self._epoch = epoch
        states = backup_state.callback_states(self._callbacks)
        monitors = {key: state for key, state in states.items() if "best" in state}
        self._held = monitors, [rate.numpy() for rate in self._rates()]

    def begin_epoch(self) -> None:
        saved, self._saved = self._saved, {}
        if saved:
            assert self._found is not None
            # The callbacks have begun this epoch twice, and a schedule may not bear that.
            self._load_variables(self._found)
            backup_state.set_callback_states(self._callbacks, saved["callbacks"])
            self._position.replay_calls()
            self._batch, self._logs = saved["batch"], saved["logs"]
            if self._position.calls:
                self._totals = saved["metrics"]
                backup_state.set_metrics(self.model, saved["metrics"], self._position.batch)
            if saved["stops"]:
                self.model.stop_training = True
                self._position.skip_rest_of_epoch()
        else:
            self._position.begin_epoch()
        self._has_begun, self._held = True, None

    def end_step(self, batch: int, logs: Any) -> None:
        self._workers.rollback.end_step()
        self._position.end_call()
        self._draws.keep()
        self._batch, self._logs, self._totals = batch, logs, None
        if not self.has_news and self._workers.size > 1:  # The first step has built everything.
            model, seed = self.model, backup_state.global_seed()
            variables = self._variables() + ([] if seed is None else [seed])
            is_eager = model.run_eagerly or tf.config.functions_run_eagerly()
            values = [] if self._spread_state() else [variable._value for variable in variables]
            self._workers.rollback.watch(values, is_eager or model.steps_per_execution > 1)
        self.has_news = True

    def end_epoch(self) -> None:
        """A collective."""
        if not self._are_alike:
            self.broadcast_callback_states()
        self._position.end_epoch()
        self._draws.keep()
        self._epoch, self._batch, self._logs = self._epoch + 1, 0, {}
        self._has_begun, self._held, self._totals = False, None, None

    def broadcast_callback_states(self) -> None:
        """Tells whichever worker writes of the callbacks that only others have. A collective."""
        states = {} if self._are_alike else backup_state.callback_states(self._callbacks)
        mine = nests.encode([states, bool(self.model.stop_training)]).tobytes()
        for row in reversed(self._workers.gather_bytes("the callbacks' state", mine)):
            states, stops = nests.decode(np.frombuffer(row, np.uint8))
            self._others_states, self._stops = self._others_states | states, self._stops or stops

    def write(self, backups: Sequence[Any], is_last: bool = False) -> None:
        """Writes with the other workers. With `is_last`, every one of them calls this."""
        metadata, state = self._contents(is_last, together=is_last)
        for callback in backups:
            backup.write(callback, metadata, state)

    def rescue(self, backups: Sequence[Any]) -> str | None:
        """Writes the last finished step without the other workers, or returns why it cannot."""
        if self._spread_state():
            return f"each worker holds only its part of {self._spread_state()}"
        if not self._workers.rollback.undo():
            return (
                f"the step may have changed more than {MAX_KEPT_BYTES >> 20} MiB of variables "
                "before it failed"
            )
        if self._held is not None:
            backup_state.set_callback_states(self._callbacks, self._held[0])
            for rate, value in zip(self._rates(), self._held[1], strict=True):
                rate.assign(value)
            self.model.stop_training = self._stops = False
        metadata, state = self._contents(is_last=True, together=False)
        for callback in backups:
            backup.write_alone(callback, metadata, state)
        return None

    def can_rescue(self) -> bool:
        """Whether the survivors of a death could back up. A step must have ended."""
        return not self._spread_state() and self._workers.rollback.keeps_enough

    def nbytes(self) -> int:
        return sum(map(graphs.nbytes, self._variables()))

    def describe(self) -> str:
        if self._position.calls:
            return f"after step {self._batch + 1} of epoch {self._epoch + 1}"
        return f"after epoch {self._epoch}"

    def _result(self, original: Wrapper, model: keras.Model, logs: Any) -> Any:
        """Keras calls this after an epoch's steps. Validation will reset the metrics."""
        if self._has_begun and self._totals is None:
            self._workers.rollback.end_step()
            self._totals = self._metric_totals(together=False)
        # An epoch that is resumed after its last step has no logs of its own.
        return original(model, logs or self._logs)

    def _contents(self, is_last: bool, together: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        calls, seed = self._position.calls, backup_state.global_seed()
        totals = self._totals
        if totals is None:
            totals = self._metric_totals(together) if calls else []
        metadata = {"epoch": self._epoch, "batch": self._batch, **self._run}
        state = {
            "epoch": self._epoch,
            "batch": self._batch,
            "has_begun": self._has_begun,
            "stops": self._stops or bool(self.model.stop_training),
            "position": self._position.state(),
            "logs": {name: v for name, v in (self._logs or {}).items() if _is_numeric(v)},
            "metrics": totals,
            "callbacks": self._others_states | backup_state.callback_states(self._callbacks),
            "trained": backup_state.trained_weights(self.model),
            "global_seed": None if seed is None else seed.numpy(),
            "draws": self._draws.kept,
        }
        return {**metadata, "steps": [calls, is_last]}, state

    def _metric_totals(self, together: bool) -> list[Any]:
        variables = backup_state.metric_variables(self.model)
        spread = [variable._value for variable in summed_on_read(variables)]
        if together or self._workers.size == 1:
            totals: list[Any] = group_of(self.model).read_totals(spread)
        else:
            totals = [self._workers.rollback.total(value.values[0]) for value in spread]
            if any(total is None for total in totals):
                totals = group_of(self.model).read_all_for_saving(spread, or_own_parts=True)
        known = dict(zip(map(id, spread), totals, strict=True))
        firsts = [getattr(v._value, "values", [v._value])[0] for v in variables]
        pairs = zip(variables, firsts, strict=True)
        return [known.get(id(v._value), first).numpy() for v, first in pairs]

    def _load_variables(self, found: backup.Backup) -> None:
        self.model.load_weights(found.weights)
        backup_state.set_seed_states(self.model, found.metadata.get("seed_states", []))
        if (seed := found.state.get("global_seed")) is not None:
            backup_state.set_global_seed(self.model, seed)

    def _variables(self) -> list[Any]:
        owners = [self.model, *optimizers_of(self.model)]
        metrics = set(map(id, backup_state.metric_variables(self.model)))
        found = {id(v): v for owner in owners for v in owner.variables if id(v) not in metrics}
        return list(found.values())

    def _spread_state(self) -> str:
        """Names what no single worker can save, if there is such a thing."""
        variables = self._variables()
        if any(isinstance(variable._value, ShardedWeight) for variable in variables):
            return "the sharded weights"
        if any(isinstance(variable._value, ShardedVariable) for variable in variables):
            return "the sharded optimizer"
        return next((repr(variable.path) for variable in summed_on_read(variables)), "")

    def _rates(self) -> list[Any]:
        rates = [optimizer._learning_rate for optimizer in optimizers_of(self.model)]
        return [rate for rate in rates if isinstance(rate, keras.Variable)]


def _is_numeric(value: Any) -> bool:
    return isinstance(value, (int, float, tf.Tensor, np.ndarray)) and (
        np.asarray(value).dtype.kind not in "OSU"
    )
