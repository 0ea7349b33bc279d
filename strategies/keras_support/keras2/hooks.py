"""Every function of Keras 2 that is wrapped. Each is left to itself under any other strategy."""

from collections.abc import Callable

import tensorflow as tf
import tf_keras
from tf_keras.src.engine import compile_utils, training
from tf_keras.src.mixed_precision import loss_scale_optimizer
from tf_keras.src.utils import metrics_utils

from strategies.keras_support.keras2 import calls, losses, outputs
from strategies.keras_support.keras2.scope import is_ours
from strategies.runtime import versions
from strategies.runtime.patching import Patch


def _supports_loss_scaling(original: Callable[[], bool]) -> bool:
    """Keras lists the strategies by class. It needs all replicas to skip a step together."""
    return is_ours(tf.distribute.get_strategy()) or original()


# The owner, the function's name, the parameters that it must start with, and the wrapper.
HOOKS = (
    (training.Model, "fit", "self x y batch_size epochs verbose callbacks", calls.fit),
    (training.Model, "evaluate", "self", calls.evaluate_or_predict),
    (training.Model, "predict", "self", calls.evaluate_or_predict),
    (training, "reduce_per_replica", "values strategy reduction", outputs.reduce_per_replica),
    (metrics_utils, "result_wrapper", "result_fn", outputs.result_wrapper),
    (
        compile_utils.LossesContainer,
        "__call__",
        "self y_true y_pred sample_weight regularization_losses",
        losses.compiled_loss,
    ),
    (loss_scale_optimizer, "strategy_supports_loss_scaling", "", _supports_loss_scaling),
)


def install() -> None:
    """Checks every hook before it sets any."""
    for owner, name, parameters, _ in HOOKS:
        versions.require("tf_keras", tf_keras.__version__, name, vars(owner).get(name), parameters)
    for owner, name, _, wrapper in HOOKS:
        Patch(owner, name, wrapper).apply()
