"""Sums the gradients of Keras 2's optimizers as those of Keras 3: in buckets, and compressed."""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from strategies.keras_support.keras2.scope import is_ours
from strategies.keras_support.scope import communicator_of, distributed_replica
from strategies.optimization import execution, outside_run
from strategies.optimization.plan import Parameter, SumAt, make_plan
from strategies.replicas.context import in_run
from strategies.runtime import graphs
from strategies.runtime.unwrapping import unwrapped


def sum_gradients(original: Callable[..., Any], grads_and_vars: Iterable[tuple[Any, Any]]) -> Any:
    """Returns the pairs with the whole batch's gradients."""
    pairs, replica = list(grads_and_vars), distributed_replica()
    present = [(grad, variable) for grad, variable in pairs if grad is not None]
    if not present:
        return original(pairs)
    grads, variables = (list(column) for column in zip(*present, strict=True))
    if replica is None:
        strategy = getattr(unwrapped(variables[0]), "_distribute_strategy", None)
        if in_run() or (communicator := communicator_of(strategy)) is None:
            return original(pairs)
        with outside_run.same_gradients(communicator, grads):
            return [(g if g is None else tf.identity(g), v) for g, v in original(pairs)]
    if replica.strategy._shard_optimizer or replica.strategy._shard_weights:
        raise ValueError(
            "shard_optimizer=True and shard_weights=True do not work with the optimizers of "
            "Keras 2. Leave the argument out, or use Keras 3."
        )
    plan = make_plan(
        [Parameter(id(v), graphs.nbytes(v), isinstance(g, tf.IndexedSlices)) for g, v in present],
        execution.limits(replica, 0),
        is_summed=execution.are_summed(replica, grads),
    )
    grads = execution.local_gradients(grads, is_summed=plan.sum_at is SumAt.NOWHERE)
    sums = iter(execution.OptimizerStep(replica, plan, variables).sum_at(SumAt.START, grads))
    return [(grad if grad is None else next(sums), variable) for grad, variable in pairs]


def supports_loss_scaling(original: Callable[[], bool]) -> bool:
    """Keras lists the strategies by class. It needs all replicas to skip a step together."""
    return is_ours(tf.distribute.get_strategy()) or original()
