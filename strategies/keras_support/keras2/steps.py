"""Makes the functions with which Keras 2 runs `train_step`, `test_step` and `predict_step`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras.src.engine import training

from strategies.inputs import replica_rows
from strategies.keras_support.keras2.scope import is_distributed
from strategies.partitioning.patches import with_autograph
from strategies.partitioning.step import Options, Step


def make_function(
    kind: str, original: Callable[..., Any], self: tf_keras.Model, force: bool = False
) -> Any:
    """Sets and returns the function that runs a kind of step on an iterator's next batches."""
    if not is_distributed(self.distribute_strategy):
        return original(self, force)
    if getattr(self, f"{kind}_function") is None or force:
        setattr(self, f"{kind}_function", _iterator_function(self, kind))
    return getattr(self, f"{kind}_function")


def _iterator_function(model: tf_keras.Model, kind: str) -> Callable[[Any], Any]:
    def one_step(batch: Any) -> Any:
        method = getattr(model, f"{kind}_step")
        outputs = (method if tf.executing_eagerly() else with_autograph(method))(batch)
        getattr(model, f"_{kind}_counter").assign_add(1)
        return outputs

    options = Options(
        f"{type(model).__name__}.{kind}_step",
        jit_compile=bool(model.jit_compile),
        is_for_keras=True,
        results_on_host=kind != "predict",
        has_one_trace=True,
    )
    step, eagerly = Step(model.distribute_strategy, one_step, options), bool(model.run_eagerly)

    def run(iterator: Any) -> Any:
        count = 1 if model._steps_per_execution is None else int(model._steps_per_execution)
        outputs = [
            step(tf.nest.map_structure(replica_rows.as_per_replica, iterator.get_next()), eagerly)
            for _ in range(count)
        ]
        if kind != "predict" or count == 1:
            return outputs[-1]
        return tf.nest.map_structure(lambda *parts: training.concat(list(parts)), *outputs)

    return run
