"""Tells a replica's rows from a global batch, on a worker that has only one replica.

There, a distributed dataset yields plain tensors, as it does under tf.distribute. This module
remembers those, so that a step can take them for the `PerReplica` that they stand for.
"""

import weakref
from typing import Any

import tensorflow as tf

from tfdist_values import PerReplica

_yielded: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def remember(element: Any) -> Any:
    """Notes that the plain tensors in an element hold one replica's rows, and returns it."""
    for leaf in tf.nest.flatten(element):
        if isinstance(leaf, (tf.Tensor, tf.RaggedTensor, tf.SparseTensor)):
            _yielded[id(leaf)] = leaf
    return element


def as_per_replica(leaf: Any) -> Any:
    """Returns a tensor that was remembered as a `PerReplica`, and anything else as it is."""
    return PerReplica([leaf]) if id(leaf) in _yielded else leaf
