"""A `tf.GradientTape` that records around `strategy.run`, not inside it."""

import gc
from collections.abc import Iterable

import tensorflow as tf

from tfdist_values import MirroredVariable, _tf


def recording_tapes() -> list[tf.GradientTape]:
    """Returns the tapes that are recording.

    TensorFlow tells only whether a thread has any, and a replica's thread needs the tapes
    themselves. So in the rare case that there is one, this searches the heap.
    """
    if not _tf.record.could_possibly_record():
        return []
    kinds = (tf.GradientTape, *tf.GradientTape.__subclasses__())
    tapes = [found for found in gc.get_referrers(*kinds) if type(found) in kinds]
    return [tape for tape in tapes if getattr(tape, "_recording", False)]


def join_copies(variables: Iterable[tf.Variable]) -> None:
    """Sends the gradient of each copy to the first, which stands for the variable outside `run`."""
    for variable in variables:
        if not isinstance(variable, MirroredVariable) or not variable.trainable:
            continue
        first, *others = variable.values
        if variable._group.num_replicas > len(variable.values):
            raise RuntimeError(
                f"A GradientTape around strategy.run would miss the other workers' gradients of "
                f"{variable.name!r}. Move the tape into the step, or use tape.stop_recording()."
            )
        _tf.resource_variable_ops.variable_accessed(variable)
        for other in others:
            _tf.record.record_operation("Copy", [other.handle], [first.handle], lambda grad: [grad])
