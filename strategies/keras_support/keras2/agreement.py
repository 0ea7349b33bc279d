"""Keeps the workers on one model through `fit`, whatever each one's callbacks do."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras.src.mixed_precision.autocast_variable import AutoCastVariable

from strategies.keras_support import comparison
from strategies.variables import agreement
from tfdist_values import MirroredVariable


def _mirrored(candidates: Sequence[Any]) -> list[MirroredVariable]:
    inner = (v._variable if isinstance(v, AutoCastVariable) else v for v in candidates)
    return list({id(v): v for v in inner if isinstance(v, MirroredVariable)}.values())


def _optimizers(model: tf_keras.Model) -> list[Any]:
    """The compiled ones, and those that a model with its own step keeps as attributes."""
    kinds = (tf_keras.optimizers.Optimizer, tf_keras.optimizers.legacy.Optimizer)
    found = [*tf.nest.flatten(model.optimizer), *vars(model).values()]
    inner = (getattr(each, "inner_optimizer", each) for each in found if isinstance(each, kinds))
    return list({id(optimizer): optimizer for optimizer in inner}.values())


def _rates(model: tf_keras.Model) -> list[MirroredVariable]:
    with model.distribute_strategy.scope():  # A legacy optimizer creates it when first asked.
        return _mirrored([getattr(each, "learning_rate", None) for each in _optimizers(model)])


def synchronize(model: tf_keras.Model, training: bool) -> None:
    """Gives all workers the chief's weights and, for `training`, its optimizers' state."""
    weights = _mirrored([v for layer in model._flatten_layers() for v in _own_weights(layer)])
    state = []
    if training:
        state = _rates(model) + [v for each in _optimizers(model) for v in each.variables()]
    workers = model.distribute_strategy._workers
    for position, worker in agreement.synchronize(workers, _mirrored(weights + state))[:1]:
        # The chief's callbacks may set a rate with nothing amiss.
        if position < len(weights):
            comparison.warn_of_different_variable(weights[position].name, worker)


def _own_weights(layer: tf_keras.layers.Layer) -> list[Any]:
    """Unlike `weights`, this works before the model is built, and ignores what is frozen."""
    return [*layer._trainable_weights, *layer._non_trainable_weights]


class Agreement(tf_keras.callbacks.Callback):
    """Runs after the user's callbacks, and passes what they did on to the other workers."""

    def __init__(self, model: tf_keras.Model, callbacks: Sequence[Any]) -> None:
        super().__init__()
        self.set_model(model)
        self._supports_tf_logs = True
        self._workers = model.distribute_strategy._workers
        self._rates = _rates(model)
        backups = any(isinstance(c, tf_keras.callbacks.BackupAndRestore) for c in callbacks)
        each_step = any(callback._implements_train_batch_hooks() for callback in callbacks)
        schedule = tf_keras.optimizers.schedules.LearningRateSchedule
        settings = comparison.optimizer_settings(_optimizers(model), schedule)
        settings["use of BackupAndRestore"] = str(backups)
        rows = self._workers.gather_json("the start of fit", [each_step, settings])
        comparison.check_settings([settings for _, settings in rows])
        self._each_step = any(each_step for each_step, _ in rows)

    def _implements_train_batch_hooks(self) -> bool:
        """Only where a callback may act between steps is that worth an exchange."""
        return self._each_step

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        synchronize(self.model, training=True)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._each_step:
            agreement.synchronize(self._workers, self._rates)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._each_step:
            self._stop_together()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._stop_together()

    def on_train_end(self, logs: Any = None) -> None:
        synchronize(self.model, training=True)

    def _stop_together(self) -> None:
        stops = self._workers.gather_json(
            "whether to stop training", bool(self.model.stop_training)
        )
        self.model.stop_training = any(stops)
