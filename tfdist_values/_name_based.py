"""Makes name-based checkpoints, those of TensorFlow 1, restore every component of a variable."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfdist_values import _tf


@functools.cache
def install() -> None:
    """Takes effect when the first distributed variable is made, and only concerns such variables.

    `Saver` and `init_from_checkpoint` assign to the handle of any resource variable directly, and
    call no method that a subclass could override.
    """
    saveable = _tf.saveable_object_util.ResourceVariableSaveable
    restore_one = saveable.restore

    @functools.wraps(restore_one)
    def restore(self: Any, restored_tensors: Sequence[tf.Tensor], restored_shapes: Any) -> Any:
        variable = self.op
        if not hasattr(variable, "_component_values"):
            return restore_one(self, restored_tensors, restored_shapes)
        value = restored_tensors[0]
        if restored_shapes is not None:
            value = tf.reshape(value, restored_shapes[0])
        writes = [
            restore_one(saveable(component, "", self.name), [part], None)
            for component, part in zip(
                variable.values, variable._component_values(value), strict=True
            )
        ]
        return None if tf.executing_eagerly() else tf.group(writes)

    saveable.restore = restore
