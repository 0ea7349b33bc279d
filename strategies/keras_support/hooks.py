"""Every Keras function that is wrapped. docs/keras.md says why, and a test keeps the two alike."""

import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from strategies.keras_support import (
    adoption,
    batch_norm,
    callbacks,
    calls,
    layers,
    losses,
    metrics,
    optimizers,
    row_wise,
    saving,
    steps,
    trainer,
)
from strategies.runtime import versions


class Hook(NamedTuple):
    """`wrapper` is called with the original function, and then with the call's arguments.

    Attributes:
        owner: A module, or a class after a colon.
        parameters: The names with which the original's signature must start.
    """

    owner: str
    name: str
    parameters: str
    wrapper: Callable[..., Any]


_MODEL = "keras:Model"
_LAYER = "keras.layers:Layer"
_NORM = "keras.layers:BatchNormalization"
_OPTIMIZER = "keras.optimizers:Optimizer"
_SCALER = "keras.optimizers:LossScaleOptimizer"
_CHECKPOINT = "keras.callbacks:ModelCheckpoint"
_BACKUP = "keras.callbacks:BackupAndRestore"
_LOSS = "keras.src.losses.loss"
_TRAINER = "keras.src.backend.tensorflow.trainer"
_SAVING = "keras.src.saving.saving_lib"
_LEGACY = "keras.src.legacy.saving.legacy_h5_format"
_UPDATE_PARAMETERS = "self distribution grads_and_vars learning_rate"

HOOKS = (
    Hook(_MODEL, "compile", "self optimizer", adoption.compile_in_scope),
    Hook(_MODEL, "_maybe_symbolic_build", "self iterator data_batch", trainer.skip_early_build),
    Hook(_MODEL, "_make_function", "self step_function", steps.make_function),
    Hook(_MODEL, "make_predict_function", "self force", steps.make_predict_function),
    Hook(_MODEL, "predict", "self x", calls.predict),
    Hook(_MODEL, "predict_on_batch", "self x", calls.predict_on_batch),
    Hook(_TRAINER, "reduce_per_replica", "values strategy reduction", steps.first_result),
    Hook("keras.src.trainers.data_adapters", "is_tf_dataset", "x", trainer.is_dataset),
    Hook(f"{_TRAINER}:TFEpochIterator", "__init__", "self", trainer.make_epochs),
    Hook(_LOSS, "reduce_weighted_values", "values sample_weight mask reduction", losses.reduce),
    Hook("keras.src.losses.losses:LossFunctionWrapper", "call", "self", row_wise.call_loss),
    Hook("keras:Operation", "__call__", "self", row_wise.call_layer),
    Hook(_MODEL, "get_metrics_result", "self", metrics.all_results),
    Hook(_OPTIMIZER, "apply", "self grads trainable_variables", optimizers.apply),
    Hook(_SCALER, "apply", "self grads trainable_variables", optimizers.apply),
    Hook(_SCALER, "check_finite", "self grads", optimizers.check_finite),
    Hook(_OPTIMIZER, "_clip_gradients", "self grads", optimizers.clip),
    Hook(_OPTIMIZER, "_all_reduce_sum_gradients", "self grads_and_vars", optimizers.skip_late_sum),
    Hook(_OPTIMIZER, "_distributed_tf_update_step", _UPDATE_PARAMETERS, optimizers.update_all),
    Hook(_OPTIMIZER, "add_variable_from_reference", "self reference_variable", optimizers.add_slot),
    Hook(_NORM, "_moments", "self inputs mask", batch_norm.moments),
    Hook("keras:Variable", "assign_add", "self value", layers.add_to_variable),
    Hook("keras:Variable", "assign_sub", "self value", layers.add_to_variable),
    Hook("keras.layers:Embedding", "call", "self inputs", layers.look_up),
    Hook("keras.random:SeedGenerator", "next", "self", layers.next_seed),
    Hook(_LAYER, "_maybe_build", "self", layers.build_for_all_replicas),
    Hook(_LAYER, "add_loss", "self loss", layers.add_loss),
    Hook(_LAYER, "_get_own_losses", "self", layers.with_own_losses),
    Hook(_LAYER, "_clear_losses", "self", layers.with_own_losses),
    Hook(_SAVING, "save_model", "model filepath", saving.save),
    Hook(_SAVING, "save_weights_only", "model filepath", saving.save),
    Hook(_LEGACY, "save_model_to_hdf5", "model filepath", saving.save),
    Hook(_MODEL, "export", "self filepath", saving.export),
    Hook(_CHECKPOINT, "_should_save_model", "self epoch batch logs filepath", saving.make_folder),
    Hook(_MODEL, "fit", "self x", calls.fit),
    Hook(_MODEL, "evaluate", "self x", calls.evaluate),
    Hook(_BACKUP, "_save_model", "self", callbacks.back_up),
    Hook(_BACKUP, "on_train_begin", "self", callbacks.restore),
    Hook(_BACKUP, "on_train_end", "self", callbacks.delete_backup),
)


def install() -> None:
    """Checks every hook before it sets any."""
    for hook, owner in [(hook, find_owner(hook)) for hook in HOOKS]:
        original = vars(owner)[hook.name]
        hooked = versions.wrapped(original, hook.wrapper)
        # Other modules of Keras may have imported a function by name.
        modules = [m for name, m in list(sys.modules.items()) if name.startswith("keras.src.")]
        for holder in [owner] if isinstance(owner, type) else modules:
            if vars(holder).get(hook.name) is original:
                setattr(holder, hook.name, hooked)


def find_owner(hook: Hook) -> Any:
    """Returns the module or base class that defines the function, if it is as expected."""
    module, _, class_name = hook.owner.partition(":")
    try:
        owner = importlib.import_module(module)
        if class_name:
            bases = getattr(owner, class_name).__mro__
            owner = next(base for base in bases if hook.name in vars(base))
        function = getattr(owner, hook.name)
    except (ImportError, AttributeError, StopIteration):
        function = None
    name = f"{class_name or module}.{hook.name}"
    versions.require("Keras", keras.__version__, name, function, hook.parameters)
    return owner
