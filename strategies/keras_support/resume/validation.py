"""Takes the validation data of a resumed `fit` to where the finished epochs left it."""

import inspect
from collections.abc import Iterator

import keras
import tensorflow as tf
from keras.src.backend.tensorflow.trainer import TFEpochIterator

from strategies.inputs.dataset import DistributedDataset
from strategies.keras_support.resume.replay import Replay, seed_variables


class Validation:
    """The validation of one call of `fit`.

    Attributes:
        source: The `PyDataset`, if that is the data.
        seeds: The states of the random layers in its pipeline.
    """

    def __init__(self, call: inspect.BoundArguments) -> None:
        self._model, self._arguments = call.arguments["self"], call.arguments
        data = self._data = call.arguments.get("validation_data")
        dataset = data._pipeline._dataset if isinstance(data, DistributedDataset) else data
        is_dataset = isinstance(dataset, tf.data.Dataset)
        self.source = data if isinstance(data, keras.utils.PyDataset) else None
        self.seeds = seed_variables(dataset) if is_dataset else []
        # Arrays are validated in their order, every time.
        self._has_state = is_dataset or self.source is not None or isinstance(data, Iterator)
        self._replay: Replay | None = None

    def replay(self, epoch: int, draws_matter: bool, is_on: bool) -> None:
        """Goes through the validation of a finished epoch, if it had one. This is a collective.

        Args:
            epoch: Its number.
            draws_matter: Whether the random streams will not be set to a later state.
            is_on: Whether to skip any batches.
        """
        model, frequency = self._model, self._arguments.get("validation_freq", 1)
        if not self._has_state or not model._should_eval(epoch, frequency):
            return
        if self._replay is None:  # `fit` makes this at its first validation, unless there is one.
            model._eval_epoch_iterator = TFEpochIterator(
                x=self._data,
                distribute_strategy=model.distribute_strategy,
                steps_per_execution=model.steps_per_execution,
                steps_per_epoch=self._arguments.get("validation_steps"),
                shuffle=False,
            )
            self._replay = Replay(model._eval_epoch_iterator)
        replay = self._replay
        replay.is_on = is_on
        replay.epochs.reset()
        draws = draws_matter and (replay.calls_python or bool(self.seeds))
        replay.finished_epoch(None, is_needed=draws or isinstance(self._data, Iterator))
        replay.settle(is_abandoned=True)
