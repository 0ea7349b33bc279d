"""Describes a Keras optimizer's step for its plan, and takes over its last part, the update."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from strategies.collectives.bucketing import LARGE
from strategies.keras_support.optimizers import on_shards, update_rule
from strategies.keras_support.optimizers.on_shards import OnShards
from strategies.keras_support.scope import communicator_of, is_keras
from strategies.keras_support.variables import holding
from strategies.optimization import execution, fused
from strategies.optimization.execution import Gradient, current_step
from strategies.optimization.plan import Parameter, UpdatePlan, make_plan
from strategies.replicas.context import ReplicaContext
from strategies.runtime import graphs
from strategies.runtime.logs import logger
from strategies.runtime.patching import Wrapper
from strategies.variables.sharded import ShardedVariable, sharding


def creating_slot(
    optimizer: keras.Optimizer, variable: Any
) -> contextlib.AbstractContextManager[None]:
    """Surrounds the creation of the rule's state for a variable, and shards it if that is asked."""
    strategy = optimizer._distribution_strategy
    communicator = communicator_of(strategy)
    if communicator is None or communicator.num_replicas == 1 or not strategy._shard_optimizer:
        return contextlib.nullcontext()
    if not update_rule.is_elementwise(optimizer):
        _warn_unsharded(type(optimizer).__name__)
    elif _can_fuse(variable) and not on_shards.is_sharded(variable):
        return sharding(communicator)
    return contextlib.nullcontext()


@functools.cache
def _warn_unsharded(name: str) -> None:
    logger.warning(
        "shard_optimizer=True has no effect on %s, whose rule may need whole variables. Every "
        "replica keeps all of its state.",
        name,
    )


def _can_fuse(variable: Any) -> bool:
    size = tf.TensorShape(variable.shape).num_elements()
    return bool(size) and tf.as_dtype(variable.dtype) in update_rule.DTYPES


def plan(
    replica: ReplicaContext,
    optimizer: keras.Optimizer,
    grads: Sequence[Gradient],
    variables: Sequence[Any],
) -> UpdatePlan:
    """Plans a step of an optimizer that is built."""
    is_scaler = type(optimizer) is keras.optimizers.LossScaleOptimizer
    inner = optimizer.inner_optimizer if is_scaler else optimizer
    accumulates = bool(getattr(optimizer, "inner_optimizer", inner).gradient_accumulation_steps)
    is_elementwise = update_rule.is_elementwise(inner)
    slots = [getattr(inner, name) for name in update_rule.slot_names(inner) if is_elementwise]

    def described(grad: Gradient, variable: Any) -> Parameter:
        key = inner._var_key(variable)
        index = inner._trainable_variables_indices.get(key)
        own = [] if index is None else [getattr(each[index], "_value", None) for each in slots]
        is_sparse = isinstance(grad, tf.IndexedSlices) and not accumulates
        # Keras's own sparse update is as quick for a small table, or for a rule with no state.
        gains = not is_sparse or (bool(own) and math.prod(variable.shape) >= LARGE)
        return Parameter(
            key,
            graphs.nbytes(variable),
            is_sparse,
            can_fuse=_can_fuse(variable) and gains,
            has_sharded_slots=any(isinstance(slot, ShardedVariable) for slot in own),
            is_summed=on_shards.is_sharded(variable),
        )

    parameters = list(map(described, grads, variables))
    clips = inner.clipnorm or inner.global_clipnorm or inner.clipvalue
    needs_whole_sums = bool(clips) or not is_elementwise
    scatters = any(each.has_sharded_slots for each in parameters) and not needs_whole_sums
    limits = execution.limits(replica, sum(each.nbytes for each in parameters))
    # Accumulators are partial sums, and a sharded update reduce-scatters.
    takes_parts = replica.view is not None and (accumulates or scatters)
    to_sum = [grad for grad, each in zip(grads, parameters, strict=True) if not each.is_summed]
    return make_plan(
        parameters,
        limits._replace(window=None) if is_scaler else limits,  # Overflow is checked all at once.
        is_summed=execution.are_summed(replica, to_sum) and not takes_parts,
        accumulates=accumulates,
        needs_whole_sums=needs_whole_sums,
    )


def decay_later(original: Wrapper, self: keras.Optimizer, variables: Sequence[Any]) -> None:
    """Leaves weight decay to `update_all`, which knows whose update is fused."""
    if (step := current_step()) is None:
        original(self, variables)
    elif not update_rule.is_elementwise(self):
        step.replica.state(OnShards).one_at_a_time(
            lambda pairs: original(self, [v for _, v in pairs]), [(None, v) for v in variables]
        )


def update_all(
    original: Wrapper, self: keras.Optimizer, distribution: Any, grads_and_vars: Any, rate: Any
) -> None:
    """Updates the variables as the step's plan says."""
    step = current_step()
    if step is None:
        return original(self, distribution, grads_and_vars, rate)
    if not update_rule.is_elementwise(self):
        is_own = not is_keras(type(self).update_step)
        apply = original if is_own else functools.partial(_with_scalars_read_once, original)
        return step.replica.state(OnShards).one_at_a_time(
            lambda pairs: apply(self, distribution, pairs, rate), grads_and_vars
        )
    rule = update_rule.KerasRule(self, rate)
    updates = [
        fused.Update(v, _as_gradient(g, v), rule.slots(v), _decays(self, v))
        for g, v in grads_and_vars
    ]

    def by_keras(rest: list[fused.Update]) -> None:
        pairs = [(each.gradient, each.variable) for each in rest]
        _with_scalars_read_once(original, self, distribution, pairs, rate)

    step.update(rule, updates, functools.partial(type(self)._apply_weight_decay, self), by_keras)


def _as_gradient(gradient: Any, variable: tf.Variable) -> tf.Tensor | tf.IndexedSlices:
    gradient = tf.cast(gradient, variable.dtype)
    if isinstance(gradient, tf.IndexedSlices) or gradient.shape == variable.shape:
        return gradient
    return tf.broadcast_to(gradient, variable.shape) if _can_fuse(variable) else gradient


def _decays(optimizer: keras.Optimizer, variable: tf.Variable) -> bool:
    return optimizer.weight_decay is not None and optimizer._use_weight_decay(variable)


def _with_scalars_read_once(
    original: Wrapper, optimizer: keras.Optimizer, distribution: Any, pairs: Any, rate: Any
) -> None:
    """The graph optimizer can then merge what a rule derives from the step count and the rate."""
    if tf.executing_eagerly():
        return original(optimizer, distribution, pairs, rate)
    rate = tf.convert_to_tensor(rate) if isinstance(rate, keras.Variable) else rate
    with holding([optimizer._iterations], [tf.convert_to_tensor(optimizer._iterations)]):
        return original(optimizer, distribution, pairs, rate)
