"""Keeps, for a backup, the state of the random numbers that a model's steps draw."""

from typing import Any

import keras

from strategies.keras_support.fit import steps


class StepDraws:
    """The counters of `tf.random` in a model's steps, and the generators that it does not track.

    Attributes:
        kept: Their state after the last step or epoch, for each kind of step. A step that fails
            halfway has moved the counters on, so they cannot be read when the backup is written.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._tracked: set[int] = set()
        self.kept: dict[str, Any] = {}

    def restore(self, saved: dict[str, Any]) -> None:
        """Goes back to an earlier run's `kept`, before the first step."""
        self._tracked = {id(variable._value) for variable in self._model.variables}
        if saved:
            self._model.make_test_function()
        restored = set(self._tracked)
        for kind, state in steps.random_states(self._model).items():
            if kind in saved:
                state.restore(saved[kind], restored)
        self.keep()

    def keep(self) -> None:
        """Notes the state as it is now."""
        states = steps.random_states(self._model).items()
        self.kept = {kind: state.snapshot(self._tracked) for kind, state in states}
