"""Every Keras function that is patched on its class or module. docs/hooks.md says why."""

import importlib
import sys
from collections.abc import Sequence
from typing import NamedTuple

import keras

from strategies.keras_support import adoption, saving, sharded_weights, variables
from strategies.keras_support.fit import callbacks, calls, epochs, steps
from strategies.keras_support.layers import batch_norm, layer_state, losses, row_wise
from strategies.keras_support.optimizers import applying, update_rule
from strategies.runtime import versions
from strategies.runtime.patching import IN_REPLICAS, Patch, Wrapper


class Hook(NamedTuple):
    """A wrapper for a function of Keras.

    Attributes:
        owner: A module, or a class after a colon.
        parameters: The names with which the original's signature must start.
    """

    owner: str
    name: str
    parameters: str
    wrapper: Wrapper


_MODEL = "keras:Model"
_LAYER = "keras.layers:Layer"
_OPTIMIZER = "keras.optimizers:Optimizer"
_SCALER = "keras.optimizers:LossScaleOptimizer"
_LOSS = "keras.src.losses.loss"
# Newer releases keep this module in the backend's `ops` package.
_NUMPY = getattr(keras.src.backend, "ops", keras.src.backend).numpy.__name__
_SAVING = "keras.src.saving.saving_lib"
_LEGACY = "keras.src.legacy.saving.legacy_h5_format"

# Where the library learns of an object or a call. Each first asks whose strategy that is under.
PERMANENT = (
    Hook(_MODEL, "compile", "self optimizer", adoption.compile_in_scope),
    Hook(_MODEL, "fit", "self x", calls.fit),
    Hook(_MODEL, "evaluate", "self x", calls.evaluate),
    Hook(_MODEL, "predict", "self x", calls.predict),
    Hook(_MODEL, "_make_function", "self step_function", steps.make_function),
    Hook(_MODEL, "make_predict_function", "self force", steps.make_predict_function),
    Hook(_MODEL, "export", "self filepath", saving.export),
    Hook(_SAVING, "save_model", "model filepath", saving.save),
    Hook(_SAVING, "save_weights_only", "model filepath", saving.save),
    Hook(_LEGACY, "save_model_to_hdf5", "model filepath", saving.save),
    Hook(_OPTIMIZER, "__init__", "self", applying.create),
    Hook("keras:Variable", "_initialize", "self value", variables.initialize),
    Hook("keras.callbacks:Callback", "set_model", "self model", callbacks.set_model),
)
# Set by the first strategy with `shard_weights=True`. Each first asks whether a weight is sharded.
FOR_SHARDING = (
    Hook("keras:Variable", "_initialize_with_initializer", "self", sharded_weights.initialize_with),
    Hook(f"{_SAVING}:H5IOStore", "__getitem__", "self key", sharded_weights.read_entry),
    Hook(f"{_SAVING}:H5IOStore", "__setitem__", "self key value", sharded_weights.write_entry),
    Hook(_SAVING, "is_memory_sufficient", "model", sharded_weights.fits_in_memory),
    Hook(_OPTIMIZER, "save_own_variables", "self store", sharded_weights.save_optimizer),
)
WHILE_FEEDING = (
    Hook("keras.src.trainers.data_adapters", "is_tf_dataset", "x", epochs.is_dataset),
    Hook("keras.src.backend.tensorflow.trainer:TFEpochIterator", "__init__", "self", epochs.create),
)
WHILE_REPLICAS_RUN = (
    Hook(_OPTIMIZER, "apply", "self grads trainable_variables", applying.apply),
    Hook(_SCALER, "apply", "self grads trainable_variables", applying.apply),
    Hook(_NUMPY, "divide", "x1 x2", update_rule.divide),
    Hook(_LOSS, "reduce_weighted_values", "values sample_weight mask reduction", losses.reduce),
    Hook("keras.src.losses.losses:LossFunctionWrapper", "call", "self", row_wise.call_loss),
    Hook("keras:Operation", "__call__", "self", row_wise.call_layer),
    Hook("keras.layers:BatchNormalization", "_moments", "self inputs mask", batch_norm.moments),
    Hook("keras.layers:Embedding", "call", "self inputs", layer_state.look_up),
    Hook("keras.random:SeedGenerator", "next", "self", layer_state.next_seed),
    Hook(_LAYER, "_maybe_build", "self", layer_state.build_for_all_replicas),
    Hook(_LAYER, "add_loss", "self loss", layer_state.add_loss),
    Hook(_LAYER, "_get_own_losses", "self", layer_state.with_own_losses),
    Hook(_LAYER, "_clear_losses", "self", layer_state.with_own_losses),
)
# Wrapped on single objects, and listed here only to be checked.
_OVERRIDDEN = (
    (_MODEL, "_maybe_symbolic_build", "self iterator data_batch"),
    (_MODEL, "_get_metrics_result_or_logs", "self logs"),
    ("keras.src.trainers.epoch_iterator:EpochIterator", "_enumerate_iterator", "self"),
    (_OPTIMIZER, "_clip_gradients", "self grads"),
    (_OPTIMIZER, "_apply_weight_decay", "self variables"),
    (_OPTIMIZER, "_all_reduce_sum_gradients", "self grads_and_vars"),
    (_OPTIMIZER, "_distributed_tf_update_step", "self distribution grads_and_vars learning_rate"),
    (_SCALER, "check_finite", "self grads"),
    ("keras.callbacks:ModelCheckpoint", "_should_save_model", "self epoch batch logs filepath"),
    ("keras.callbacks:BackupAndRestore", "_save_model", "self"),
    ("keras.callbacks:BackupAndRestore", "_load_model", "self"),
    (_SAVING, "_save_state", "saveable weights_store assets_store inner_path visited_saveables"),
)


def install() -> None:
    """Checks every hook before it sets any."""
    for method in _OVERRIDDEN:
        find_owner(*method)
    permanent, feeding, running = map(_patches, (PERMANENT, WHILE_FEEDING, WHILE_REPLICAS_RUN))
    for patch in permanent:
        patch.apply()
    epochs.FEEDING.add(feeding)
    IN_REPLICAS.add(running)


def install_for_sharding() -> None:
    for patch in _patches(FOR_SHARDING):
        patch.apply()


def _patches(hooks: Sequence[Hook]) -> list[Patch]:
    # Other modules of Keras may have imported a function by name.
    modules = [m for name, m in list(sys.modules.items()) if name.startswith("keras.src.")]
    patches = []
    for hook in hooks:
        owner = find_owner(hook.owner, hook.name, hook.parameters)
        for holder in [owner] if isinstance(owner, type) else {owner, *modules}:
            if vars(holder).get(hook.name) is vars(owner)[hook.name]:
                patches.append(Patch(holder, hook.name, hook.wrapper))
    return patches


def find_owner(path: str, name: str, parameters: str) -> object:
    """Returns the module or base class that defines a function, if it is as expected."""
    module, _, class_name = path.partition(":")
    try:
        owner = importlib.import_module(module)
        if class_name:
            owner = next(base for base in getattr(owner, class_name).__mro__ if name in vars(base))
        function = getattr(owner, name)
    except (ImportError, AttributeError, StopIteration):
        function = None
    label = f"{class_name or module}.{name}"
    versions.require("Keras", keras.__version__, label, function, parameters)
    return owner
