"""Every function of Keras 2 that is wrapped. Each is left to itself under any other strategy."""

import functools
from typing import Any

import tf_keras
from tf_keras.src.engine import base_layer, training
from tf_keras.src.layers.normalization.batch_normalization import BatchNormalizationBase
from tf_keras.src.mixed_precision import loss_scale_optimizer
from tf_keras.src.optimizers import utils as optimizer_utils

from strategies.keras_support.keras2 import calls, layers, optimizers, steps
from strategies.runtime import versions
from strategies.runtime.patching import IN_GLOBAL_VIEW, Patch, Wrapper

# The owner, the function's name, the parameters that it must start with, and the wrapper.
_Hooks = tuple[tuple[Any, str, str, Wrapper], ...]
PERMANENT: _Hooks = (
    (training.Model, "fit", "self x y batch_size epochs verbose callbacks", calls.fit),
    (training.Model, "evaluate", "self", calls.evaluate_or_predict),
    (training.Model, "predict", "self", calls.evaluate_or_predict),
    *(
        (
            training.Model,
            f"make_{kind}_function",
            "self force",
            functools.partial(steps.make_function, kind),
        )
        for kind in ("train", "test", "predict")
    ),
    (optimizer_utils, "all_reduce_sum_gradients", "grads_and_vars", optimizers.sum_gradients),
    (loss_scale_optimizer, "strategy_supports_loss_scaling", "", optimizers.supports_loss_scaling),
    (BatchNormalizationBase, "_calculate_mean_and_var", "self inputs", layers.moments),
    (BatchNormalizationBase, "_support_zero_size_input", "self", layers.skips_empty_batches),
)
WHILE_A_STEP_RUNS: _Hooks = (
    (base_layer.Layer, "__call__", "self", layers.call_layer),
    (base_layer.Layer, "add_loss", "self losses", layers.add_loss),
    (tf_keras.losses.Loss, "_get_reduction", "self", layers.loss_reduction),
)


def install() -> None:
    """Checks every hook before it sets any."""
    for owner, name, parameters, _ in (*PERMANENT, *WHILE_A_STEP_RUNS):
        versions.require("tf_keras", tf_keras.__version__, name, vars(owner).get(name), parameters)
    for owner, name, _, wrapper in PERMANENT:
        Patch(owner, name, wrapper).apply()
    IN_GLOBAL_VIEW.add(Patch(owner, name, wrapper) for owner, name, _, wrapper in WHILE_A_STEP_RUNS)
