"""Adam for one process on each rank."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from strategies.collectives.rules import Rule
from strategies.keras_support.optimizers import loss_scaling
from strategies.mpi import averaging
from strategies.mpi.ranks import ranks_of
from strategies.mpi.sync import copy_from_first
from strategies.runtime.unwrapping import unwrapped

_NAME = "MpiAdamOptimizer"


@dataclasses.dataclass
class _Unsaved:
    """Keras would track and save these if they were the optimizer's own attributes."""

    comm: Any
    built_for: list[Any] = dataclasses.field(default_factory=list)
    update_only_if: dict[int, tf.Tensor] = dataclasses.field(default_factory=dict)


class MpiAdamOptimizer(keras.optimizers.Adam):
    """A Keras Adam that applies the mean of all ranks' gradients, and clips only that mean.

    Each update compares fingerprints of the parameters and of the optimizer's state, and first
    copies rank 0's to the others if they differ.

    Args:
        learning_rate: As for `keras.optimizers.Adam`.
        comm: An mpi4py communicator. By default the whole job. It is not saved.
        **kwargs: Any other argument of `keras.optimizers.Adam`.

    Examples:
        >>> weight = tf.Variable([1.0])
        >>> MpiAdamOptimizer(0.5).apply([tf.ones(1)], [weight])
        >>> round(float(weight[0]), 3)
        0.5
    """

    def __init__(self, learning_rate: Any = 0.001, *, comm: Any = None, **kwargs: Any) -> None:
        _refuse_strategy()
        loss_scaling.install()
        super().__init__(learning_rate, **kwargs)
        self._unsaved = _Unsaved(comm)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Keras asks this for the name that it writes to a file."""
        return _SavedAs if type(self) is MpiAdamOptimizer else type(self)

    def build(self, var_list: Sequence[Any]) -> None:
        if not self.built:
            self._unsaved.built_for = list(var_list)
        super().build(var_list)

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        _refuse_strategy()
        ranks = ranks_of(self._unsaved.comm, _NAME)
        grads = list(grads)
        if ranks.size == 1 or not grads:
            super().apply(grads, trainable_variables)
            return
        given = self._unsaved.built_for if trainable_variables is None else trainable_variables
        variables = list(given)
        if len(grads) != len(variables):
            raise ValueError(
                f"{_NAME} got {len(grads)} gradients for {len(variables)} variables. Pass the "
                "variables too, with a gradient or None for each."
            )
        if not self.built:
            self.build(variables)
        parameters = [unwrapped(variable) for variable in variables]
        state = parameters + [unwrapped(variable) for variable in self.variables]
        mean = averaging.average(ranks, grads, parameters, state)
        tf.cond(mean.in_step, lambda: None, lambda: copy_from_first(ranks, _NAME, state))
        missing = [position for position, grad in enumerate(grads) if grad is None]
        if tf.executing_eagerly():
            self._apply_without(mean, variables, [i for i in missing if not mean.exists[i]])
        elif not missing:
            self._apply_without(mean, variables, [])
        elif len(missing) == len(grads):
            self._apply_where_present(mean, variables, missing)
        else:
            tf.cond(
                tf.reduce_any(tf.gather(mean.exists, missing)),
                lambda: self._apply_where_present(mean, variables, missing),
                lambda: self._apply_without(mean, variables, missing),
            )

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        update = functools.partial(super().update_step, gradient, variable, learning_rate)
        condition = self._unsaved.update_only_if.get(id(unwrapped(variable)))
        if condition is None:
            update()
        else:
            tf.cond(condition, update, lambda: None)

    def _finite_everywhere(self, finite: tf.Tensor) -> tf.Tensor:
        """Asked by a LossScaleOptimizer around this one, which must skip a step on all ranks.

        A rank that skipped alone would pair its next step with the others' current one.
        """
        ranks = ranks_of(self._unsaved.comm, _NAME)
        (everywhere,) = ranks.combine("overflow check", [tf.cast(finite, tf.int32)], [Rule("MIN")])
        return everywhere > 0

    def _apply_without(
        self, mean: averaging.Average, variables: list[Any], skipped: list[int]
    ) -> None:
        gradients = list(mean.gradients)
        for position in skipped:
            gradients[position] = None
        super().apply(gradients, variables)

    def _apply_where_present(
        self, mean: averaging.Average, variables: list[Any], missing: list[int]
    ) -> None:
        """A graph learns only as it runs which of its missing gradients another rank has."""
        doubtful = [(unwrapped(variables[i]), mean.exists[i]) for i in missing]
        before = [tf.identity(variable) for variable, _ in doubtful]
        self._unsaved.update_only_if = {id(variable): exists for variable, exists in doubtful}
        try:
            super().apply(mean.gradients, variables)
        finally:
            self._unsaved.update_only_if = {}
        # Weight decay and constraints act outside update_step.
        for (variable, exists), value in zip(doubtful, before, strict=True):
            variable.assign(tf.where(exists, variable, value))


# A file names a class twice. Keras tries the registered name, which leads here, and then the module
# and class name, which lead to plain Adam where this library has not been imported.
_SavedAs = type("Adam", (MpiAdamOptimizer,), {"__module__": keras.optimizers.Adam.__module__})
keras.saving.register_keras_serializable("tfdist", _NAME)(_SavedAs)
keras.saving.register_keras_serializable("tfdist", _NAME)(MpiAdamOptimizer)


def _refuse_strategy() -> None:
    if tf.distribute.has_strategy():
        raise RuntimeError(
            f"{_NAME} cannot be used under a strategy, which combines the gradients itself. Use "
            "keras.optimizers.Adam there. Load a model that was saved with it with compile=False."
        )
