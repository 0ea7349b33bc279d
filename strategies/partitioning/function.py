"""`strategy.function`: what `tf.function` is on one device, for all of a strategy's replicas."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.collectives.communicator import Communicator
from strategies.inputs import replica_rows
from strategies.partitioning.patches import with_autograph
from strategies.partitioning.regions import TENSORS
from strategies.partitioning.step import Options, Step
from strategies.partitioning.view import current_view
from strategies.replicas.context import in_run
from strategies.replicas.sameness import require_same
from tfdist_values import PerReplica, _tf, regroup

_INPUTS = (tf.distribute.DistributedIterator, tf.distribute.DistributedDataset)
_DIFFERENT = (
    "An argument of the step differs between the replicas, but a plain tensor or array is the "
    "global batch, and a scalar has no rows to join. Pass the same on every worker. To pass each "
    "worker's own rows, use strategy.experimental_distribute_values_from_function, or a "
    "distributed dataset's batch as it is."
)


class Function:
    """A step that was written for one device. `SynchronousStrategy.function` describes it."""

    def __init__(self, strategy: Any, function: Callable[..., Any], **settings: Any) -> None:
        if not callable(function):
            raise TypeError(f"strategy.function needs a function, not {function!r}.")
        self._strategy, self._given, self._settings = strategy, function, settings
        self._methods: dict[int, Function] = {}
        self._instance: weakref.ref[Any] | None = None
        self._specs: Sequence[Any] = ()
        self._converts = True
        if isinstance(function, _tf.polymorphic_function.Function):
            self._specs, self._converts = function.input_signature or (), function._autograph
            given = {name: value for name, value in settings.items() if value is not None}
            relaxes = function._reduce_retracing or bool(self._specs)
            settings = {"jit_compile": function._jit_compile, "reduce_retracing": relaxes} | given
            function = function.python_function
        self._function = function
        functools.update_wrapper(self, function, updated=())
        name = getattr(function, "__qualname__", type(function).__name__)
        self._name = name.rpartition("<locals>.")[2]
        options = Options(
            self._name, bool(settings["jit_compile"]), bool(settings["reduce_retracing"])
        )
        self._step = Step(strategy, self._call, options)

    def __get__(self, instance: Any, owner: type | None = None) -> "Function":
        """Gives each object its own traces of a method, without keeping the object alive."""
        if instance is None:
            return self
        if id(instance) not in self._methods:
            method = Function(self._strategy, self._given, **self._settings)
            method._instance = weakref.ref(instance)
            self._methods[id(instance)] = method
            weakref.finalize(instance, self._methods.pop, id(instance), None)
        return self._methods[id(instance)]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current_view() is not None or (in_run() and self._strategy.num_replicas_in_sync == 1):
            return self._call((args, kwargs))
        if in_run():
            raise RuntimeError(
                f"{self._name} is a strategy.function, which runs on all replicas by itself. "
                "Call it outside strategy.run."
            )
        args = (*map(_as_specified, args, self._specs), *args[len(self._specs) :])
        communicator = self._strategy.extended._communicator
        return self._step(prepared(communicator, (args, kwargs)))

    def _call(self, arguments: Any) -> Any:
        args, kwargs = arguments
        args = args if self._instance is None else (self._instance(), *args)
        converts = self._converts and not tf.executing_eagerly()
        return (with_autograph(self._function) if converts else self._function)(*args, **kwargs)


def prepared(communicator: Communicator, arguments: Any) -> Any:
    """Returns a nest as a `Step` takes it, after checking that its plain tensors are the same."""
    arguments = tf.nest.map_structure(functools.partial(_as_tensors, communicator), arguments)
    leaves = tf.nest.flatten(arguments)
    # A scalar has no rows to join, so it must be the same on all replicas.
    is_scalar = [isinstance(v, PerReplica) and v.values[0].shape.rank == 0 for v in leaves]
    shared = [
        leaf.values if scalar else [leaf]
        for leaf, scalar in zip(leaves, is_scalar, strict=True)
        if scalar or (isinstance(leaf, TENSORS) and communicator.workers.size > 1)
    ]
    if shared and communicator.num_replicas > 1:
        _check_same(communicator, shared)
    leaves = [v.values[0] if scalar else v for v, scalar in zip(leaves, is_scalar, strict=True)]
    return tf.nest.pack_sequence_as(arguments, leaves)


def _as_specified(value: Any, spec: Any) -> Any:
    """Converts Python's numbers and lists as an `input_signature` would."""
    is_plain = isinstance(spec, tf.TensorSpec) and not isinstance(value, (PerReplica, *TENSORS))
    return tf.convert_to_tensor(value, spec.dtype) if is_plain else value


def _as_tensors(communicator: Communicator, leaf: Any) -> Any:
    if isinstance(leaf, _INPUTS):
        raise TypeError(
            "A strategy.function takes one batch, and not a distributed dataset or iterator. Loop "
            "outside it, in Python or in a tf.function."
        )
    if isinstance(leaf, (np.ndarray, np.generic)):
        return tf.convert_to_tensor(leaf)
    if not isinstance(leaf, PerReplica):
        return replica_rows.as_per_replica(leaf)
    if len(leaf.values) != len(communicator.devices):
        raise ValueError(
            f"A PerReplica has {len(leaf.values)} values, but this worker has "
            f"{len(communicator.devices)} replicas. Give it one value for each."
        )
    if tf.nest.is_nested(leaf.values[0]):
        nest = regroup(leaf.values, always_wrap=True)
        return tf.nest.map_structure(functools.partial(_as_tensors, communicator), nest)
    if leaf.values[0] is None:
        return None
    return PerReplica(
        [v if isinstance(v, TENSORS) else tf.convert_to_tensor(v) for v in leaf.values]
    )


def _check_same(communicator: Communicator, leaves: Sequence[Sequence[Any]]) -> None:
    """Raises on all workers unless each leaf's values are the same everywhere."""
    replicas = range(len(communicator.devices))
    with tf.device(communicator.workers.host):
        prints = [list(map(_fingerprint, values)) for values in leaves]
        by_replica = [tf.stack([own[index % len(own)] for own in prints]) for index in replicas]
    require_same(communicator, "the arguments of a step", by_replica, _DIFFERENT)


def _fingerprint(value: Any) -> tf.Tensor:
    """Returns 64 bits that stand for a tensor's shape and contents."""
    parts = tf.nest.flatten(value, expand_composites=True)
    parts = [each for part in parts for each in (tf.shape(part), part)]
    prints = tf.concat([tf.fingerprint(tf.reshape(part, [1, -1])) for part in parts], 1)
    return tf.bitcast(tf.fingerprint(prints)[0], tf.int64)
