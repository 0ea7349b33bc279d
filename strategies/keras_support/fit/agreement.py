"""Keeps the workers on one model through `fit`, whatever each one's callbacks do."""

import weakref
import zlib
from typing import Any

import keras
from keras.src.utils.python_utils import is_default

from strategies.collectives.host import Workers
from strategies.keras_support import comparison
from strategies.keras_support.adoption import optimizers_of
from strategies.variables import agreement

_BATCH_METHODS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
# They act after each step, but set no rate. A subclass might.
_KEEP_RATES = (
    keras.callbacks.BackupAndRestore,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.TensorBoard,
    keras.callbacks.TerminateOnNaN,
)

_warned: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _mirrored(variables: list[keras.Variable]) -> list[Any]:
    found = {id(v): v for v in variables if isinstance(getattr(v, "_value", 0), agreement.COMPARED)}
    return list(found.values())


def _rates(model: keras.Model) -> list[Any]:
    return _mirrored([optimizer._learning_rate for optimizer in optimizers_of(model)])


def synchronize(workers: Workers, model: keras.Model, training: bool, root: int = 0) -> None:
    """Gives all workers `root`'s weights and, for `training`, its optimizers' state."""
    optimizers = optimizers_of(model) if training else []
    if training:
        schedule = keras.optimizers.schedules.LearningRateSchedule
        settings = comparison.optimizer_settings(optimizers, schedule)
        comparison.check_settings(workers.gather_json("the comparison of optimizers", settings))
    variables = _mirrored([v for owner in (model, *optimizers) for v in owner.variables])
    different = agreement.synchronize(workers, [variable._value for variable in variables], root)
    # The chief's callbacks may set a rate, or draw random numbers, with nothing amiss.
    rates = set(map(id, _rates(model)))
    for position, worker in different if root == 0 and model not in _warned else ():
        variable = variables[position]
        if id(variable) not in rates and variable.name != "seed_generator_state":
            _warned.add(model)
            comparison.warn_of_different_variable(variable.path, worker)
            return


class Agreement(keras.callbacks.Callback):
    """Runs after the user's callbacks, and passes what they did on to the other workers."""

    def __init__(self, workers: Workers, model: keras.Model, callbacks: list[Any]) -> None:
        super().__init__()
        self._workers, self._rates = workers, _rates(model)
        self.set_model(model)
        # Reading a rate would make the host wait for a GPU, so only do so if it may have changed.
        self._reads_each_step = any(
            not is_default(getattr(callback, name))
            for callback in callbacks
            if type(callback) not in _KEEP_RATES
            for name in _BATCH_METHODS
        )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        synchronize(self._workers, self.model, training=True)
        self._rates = _rates(self.model)
        self._workers.flags.on_different_digests = self._take_rates
        self._announce_rates()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._reads_each_step:
            self._announce_rates()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        stops = self._workers.gather_json("the end of an epoch", bool(self.model.stop_training))
        self.model.stop_training = any(stops)

    def close(self) -> None:
        self._workers.flags.digest, self._workers.flags.on_different_digests = 0, None

    def _announce_rates(self) -> None:
        digests = [agreement.digest(rate._value) for rate in self._rates]
        self._workers.flags.digest = zlib.crc32(repr(digests).encode())

    def _take_rates(self) -> None:
        agreement.take_from(self._workers, [rate._value for rate in self._rates])
        self._announce_rates()
