"""Sums gradients before an optimizer clips them or looks for overflow."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from strategies.extended import Extended
from strategies.keras_support.scope import distributed_replica
from strategies.partitioning import tape
from strategies.partitioning.view import GlobalView
from strategies.replicas.context import ReplicaContext
from strategies.runtime import graphs
from strategies.runtime.unwrapping import unwrapped
from strategies.variables.agreement import DriftCheck
from tfdist_values import _tf

# After the sum, every replica makes the same update to its own copy, and writes need no exchange.
UPDATING = "updating"
_SUMMED = "gradients summed"
_ACCUMULATING = "accumulating"

_drift_checks: "weakref.WeakKeyDictionary[Any, DriftCheck]" = weakref.WeakKeyDictionary()


def apply(
    original: Callable[..., Any], self: Any, grads: Any, trainable_variables: Any = None
) -> Any:
    replica = distributed_replica()
    if replica is None or not len(grads):
        return original(self, grads, trainable_variables)
    if trainable_variables is not None:
        trainable_variables = list(trainable_variables)
    variables = self._trainable_variables if trainable_variables is None else trainable_variables
    _prepare(replica, self, variables)
    if len(variables) != len(grads):
        return original(self, grads, trainable_variables)  # Which says what is wrong.
    with contextlib.ExitStack() as stack:
        if (view := replica.view) is not None:
            grads, is_summed = _leave_view(view, self, list(grads), variables)
            stack.enter_context(view.internal())
            stack.enter_context(replica.seeing(None))
            if is_summed:
                stack.enter_context(replica.in_mode(_SUMMED))
        if UPDATING not in replica.modes:
            if view is None:
                _check_for_drift(replica, self)
            stack.enter_context(replica.before_later_exchanges())
        if _SUMMED not in replica.modes:
            grads = _exchange(replica, self, list(grads), variables)
            if _accumulates(self):
                used = [v for g, v in zip(grads, variables, strict=True) if _is_step(g, v)]
                stack.enter_context(replica.in_mode(_ACCUMULATING, used))
            else:
                stack.enter_context(replica.in_mode(_SUMMED))
        stack.enter_context(replica.in_mode(UPDATING))
        stack.enter_context(_tf.distribute_lib.UpdateContext(replica.index))
        return original(self, grads, trainable_variables)


def _check_for_drift(replica: ReplicaContext, optimizer: Any) -> None:
    workers = replica.strategy._workers
    if workers.size == 1 or replica.index > 0:
        return
    if optimizer not in _drift_checks:
        known = (*optimizer._trainable_variables, *optimizer.variables)
        named = [(getattr(v, "path", v.name), unwrapped(v)) for v in known]
        _drift_checks[optimizer] = DriftCheck(workers, named)
    check = _drift_checks[optimizer]
    if tf.executing_eagerly():
        check.before_step()
    else:
        graphs.on_each_call(check.before_step)


def _leave_view(
    view: GlobalView, optimizer: Any, grads: list[Any], variables: Sequence[Any]
) -> tuple[list[Any], bool]:
    """Returns the gradients that this replica holds, and whether they are summed already."""
    pairs = list(zip(grads, variables, strict=True))
    steps = [g for g, v in pairs if _is_step(g, v)]
    is_summed = (
        view.lazy and not _accumulates(optimizer) and all(tape.is_summed(view, g) for g in steps)
    )
    with view.internal():
        return [
            tape.share(view, g) if _is_step(g, v) and not is_summed else view.all_whole(g)
            for g, v in pairs
        ], is_summed


def _accumulates(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "inner_optimizer", optimizer).gradient_accumulation_steps)


def _is_step(gradient: Any, variable: Any) -> bool:
    """The "gradient" of a float8 scale is its next value instead."""
    return gradient is not None and not getattr(variable, "overwrite_with_gradient", False)


def _exchange(
    replica: ReplicaContext, optimizer: Any, grads: list[Any], variables: Sequence[Any]
) -> list[Any]:
    pairs = list(zip(grads, variables, strict=True))
    steps = [g if _is_step(g, v) else None for g, v in pairs]
    scales = [None if _is_step(g, v) else g for g, v in pairs]
    if not _accumulates(optimizer):
        steps = replica.sum_gradients(steps, variables)
    if any(scale is not None for scale in scales):
        scales = replica.reduce("MAX", scales, "float8 scales")
    return [scale if step is None else step for step, scale in zip(steps, scales, strict=True)]


def _prepare(replica: ReplicaContext, optimizer: Any, variables: Sequence[Any]) -> None:
    extended = replica.strategy.extended
    for variable in (optimizer._iterations, *variables):
        if not extended.variable_created_in_scope(variable):
            raise ValueError(
                f"Variable {getattr(variable, 'path', variable.name)!r} was not created in this "
                "strategy's scope, so the replicas cannot update it together. Create the model "
                "and the optimizer inside `with strategy.scope():`."
            )
    if optimizer.built or not variables:
        return
    # A loss that was scaled before the build has the initial scale as a constant in its trace.
    trace_again = type(optimizer).scale_loss is not keras.optimizers.Optimizer.scale_loss

    def creator(next_creator: Callable[..., Any], **options: Any) -> Any:
        """A `tf.function` that sees a variable being created traces every replica once more."""
        return next_creator(**{**options, "experimental_enable_variable_lifting": trace_again})

    with (
        tf.init_scope(),
        replica.in_mode("setting up"),
        tf.variable_creator_scope(creator),
        keras.name_scope(optimizer.name, caller=optimizer),
    ):
        optimizer.build(variables)
    optimizer.built = True


def clip(original: Callable[..., Any], self: Any, grads: Any) -> Any:
    """With accumulation, Keras gets here once in k steps, just before it updates."""
    replica = distributed_replica()
    if replica is not None and _ACCUMULATING in replica.modes and _SUMMED not in replica.modes:
        grads = replica.sum_gradients(grads, replica.modes[_ACCUMULATING])
    return original(self, grads)


def check_finite(original: Callable[..., Any], self: Any, grads: Any) -> Any:
    finite, replica = original(self, grads), distributed_replica()
    if hasattr(self.inner_optimizer, "_finite_everywhere"):  # An MpiAdamOptimizer.
        return self.inner_optimizer._finite_everywhere(finite)
    if replica is None or _ACCUMULATING not in replica.modes:
        return finite
    return replica.reduce("MIN", [finite], "overflow check")[0]


def skip_late_sum(original: Callable[..., Any], self: Any, grads_and_vars: Any) -> Any:
    replica = distributed_replica()
    already_summed = replica is not None and UPDATING in replica.modes
    return grads_and_vars if already_summed else original(self, grads_and_vars)


def update_all(
    original: Callable[..., Any], self: Any, distribution: Any, grads_and_vars: Any, rate: Any
) -> Any:
    """Reads the step count and the learning rate once, not once for each variable.

    The graph optimizer can then merge what Adam derives from them, a third of its operations.
    """
    stock_rule = type(self).update_step.__module__.startswith("keras.")
    if distributed_replica() is None or tf.executing_eagerly() or not stock_rule:
        return original(self, distribution, grads_and_vars, rate)
    rate = tf.convert_to_tensor(rate) if isinstance(rate, keras.Variable) else rate
    with holding([self._iterations], [tf.convert_to_tensor(self._iterations)]):
        return original(self, distribution, grads_and_vars, rate)


@contextlib.contextmanager
def holding(variables: Sequence[Any], tensors: Sequence[tf.Tensor]) -> Iterator[None]:
    """Makes Keras variables read as these tensors for a while."""
    originals = [variable._value for variable in variables]
    try:
        for variable, tensor in zip(variables, tensors, strict=True):
            variable._value = tensor
        yield
    finally:
        for variable, original in zip(variables, originals, strict=True):
            variable._value = original


def add_slot(
    original: Callable[..., Any], self: Any, reference_variable: Any, *args: Any, **kwargs: Any
) -> Any:
    strategy = self._distribution_strategy
    if not isinstance(strategy.extended, Extended):
        return original(self, reference_variable, *args, **kwargs)
    with in_scope(strategy), summing_accumulators():
        return original(self, reference_variable, *args, **kwargs)


def summing_accumulators() -> contextlib.AbstractContextManager[None]:
    """Each replica accumulates its own gradients, so an accumulator's value is their sum."""

    def summed_on_read(next_creator: Callable[..., Any], **options: Any) -> Any:
        if (options.get("name") or "").endswith("_gradient_accumulator"):
            options["synchronization"] = tf.VariableSynchronization.ON_READ
            options["aggregation"] = tf.VariableAggregation.SUM
        return next_creator(**options)

    return tf.variable_creator_scope(summed_on_read)


def build_in_scope(optimizer: Any, variables: Sequence[Any]) -> None:
    if optimizer is not None and not optimizer.built:
        with in_scope(optimizer._distribution_strategy):
            optimizer.build(variables)


def in_scope(strategy: tf.distribute.Strategy) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if tf.distribute.has_strategy() else strategy.scope()
