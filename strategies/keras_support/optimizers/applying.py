"""Plans a Keras optimizer's `apply`, and lets an `OptimizerStep` into its stages."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state

from strategies.keras_support.optimizers import on_shards, update
from strategies.keras_support.optimizers.on_shards import OnShards
from strategies.keras_support.scope import communicator_of, distributed_replica, in_scope, is_keras
from strategies.optimization import execution, outside_run
from strategies.optimization.execution import Gradient, OptimizerStep, current_step
from strategies.optimization.plan import SumAt
from strategies.partitioning.view import current_view
from strategies.replicas.context import ReplicaContext, in_run
from strategies.runtime import graphs
from strategies.runtime.patching import Wrapper, override
from strategies.runtime.unwrapping import unwrapped
from strategies.variables.agreement import DriftCheck

_drift_checks: "weakref.WeakKeyDictionary[keras.Optimizer, DriftCheck]" = (
    weakref.WeakKeyDictionary()
)


def create(original: Wrapper, self: keras.Optimizer, *args: Any, **kwargs: Any) -> None:
    """Wraps an optimizer's constructor."""
    original(self, *args, **kwargs)
    if communicator_of(self._distribution_strategy) is not None:
        attach(self)


def attach(optimizer: keras.Optimizer) -> None:
    """Sets the hooks of one optimizer that belongs to a strategy of ours."""
    for name, wrapper in OVERRIDES.items():
        if hasattr(optimizer, name):
            override(optimizer, name, wrapper)
    if is_keras(type(optimizer).apply):
        # In `strategy.run(optimizer.apply, ...)`, a bound method would miss the class's patch.
        override(optimizer, "apply", lambda method, *args, **kwargs: method(*args, **kwargs))


def apply(
    original: Wrapper, self: keras.Optimizer, grads: Any, trainable_variables: Any = None
) -> None:
    """Applies the sum of the replicas' gradients."""
    replica = distributed_replica()
    if replica is None or not len(grads):
        return original(self, grads, trainable_variables)
    if trainable_variables is not None:
        trainable_variables = list(trainable_variables)
    variables = self._trainable_variables if trainable_variables is None else trainable_variables
    _prepare(replica, self, variables)
    if len(variables) != len(grads):
        return original(self, grads, trainable_variables)  # Which says what is wrong.
    view = current_view()
    if (view is None or view.checks_drift) and not replica.mode.updating:
        _check_for_drift(replica, self)
    present = [i for i, grad in enumerate(grads) if grad is not None]
    # Such a gradient is its variable's next value, as for a float8 scale.
    values = [i for i in present if getattr(variables[i], "overwrite_with_gradient", False)]
    steps = [i for i in present if i not in values] if values else present
    given, trained = [grads[i] for i in steps], [variables[i] for i in steps]
    plan = update.plan(replica, self, given, trained)
    shards = replica.state(OnShards)
    sharded = [i for i, variable in enumerate(trained) if on_shards.is_sharded(variable)]
    rest = [i for i in range(len(given)) if i not in sharded] if sharded else range(len(given))
    own, are_shards = shards.summed(
        self, [given[i] for i in sharded], [trained[i] for i in sharded]
    )
    others = execution.local_gradients([given[i] for i in rest], plan.sum_at is SumAt.NOWHERE)
    given = [grad for _, grad in sorted(zip([*sharded, *rest], [*own, *others], strict=True))]
    greatest = [grads[i] for i in values]
    if view is not None:
        greatest = view.all_whole(greatest)
    if values and not replica.mode.gradients_summed:
        greatest = replica.reduce("MAX", greatest, "float8 scales")

    def keras_apply(sums: list[Gradient]) -> None:
        placed = dict(zip([*steps, *values], [*sums, *greatest], strict=True))
        with _without_autocast(), contextlib.ExitStack() as stack:
            seen = trainable_variables
            if are_shards:
                seen = stack.enter_context(shards.standing_in(self, variables))
                step.variables = [seen[i] for i in steps]
                placed |= {i: shards.own_part(placed[i], seen[i]) for i in values}
            original(self, [placed.get(i) for i in range(len(grads))], seen)

    step = OptimizerStep(replica, plan, trained)
    step.run(keras_apply, given, is_keras(type(self).apply))


@contextlib.contextmanager
def _without_autocast() -> Iterator[None]:
    """A deferred update may be traced from inside a layer, which casts what it reads."""
    scope = global_state.get_global_attribute("autocast_scope")
    global_state.set_global_attribute("autocast_scope", None)
    try:
        yield
    finally:
        global_state.set_global_attribute("autocast_scope", scope)


def _check_for_drift(replica: ReplicaContext, optimizer: keras.Optimizer) -> None:
    workers = replica.communicator.workers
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


def _prepare(replica: ReplicaContext, optimizer: keras.Optimizer, variables: Sequence[Any]) -> None:
    """Checks that all is in the strategy's scope, and builds the optimizer for all replicas."""
    for variable in (optimizer._iterations, *variables):
        if not replica.strategy.extended.variable_created_in_scope(variable):
            raise ValueError(
                f"Variable {getattr(variable, 'path', variable.name)!r} was not created in this "
                "strategy's scope, so the replicas cannot update it together. Create the model "
                "and the optimizer inside `with strategy.scope():`."
            )
    if optimizer.built or not variables:
        return
    # A loss that was scaled before the build has the initial scale as a constant in its trace.
    trace_again = type(optimizer).scale_loss is not keras.Optimizer.scale_loss

    def creator(next_creator: Wrapper, **options: Any) -> tf.Variable:
        """A `tf.function` that sees a variable being created traces every replica once more."""
        return next_creator(**{**options, "experimental_enable_variable_lifting": trace_again})

    with (
        tf.init_scope(),
        replica.in_mode(setting_up=True),
        tf.variable_creator_scope(creator),
        keras.name_scope(optimizer.name, caller=optimizer),
    ):
        optimizer.build(variables)
    optimizer.built = True


def build_in_scope(optimizer: keras.Optimizer | None, variables: Sequence[Any]) -> None:
    if optimizer is not None and not optimizer.built:
        with in_scope(optimizer._distribution_strategy):
            optimizer.build(variables)


def _apply_outside_run(original: Wrapper, self: keras.Optimizer, grads: Any, *args: Any) -> None:
    """Outside `run`, nothing sums the gradients, so they must be the same on all workers."""
    communicator = communicator_of(self._distribution_strategy)
    if in_run() or communicator is None:
        return original(self, grads, *args)
    with outside_run.same_gradients(communicator, grads):
        return original(self, grads, *args)


def _clip(original: Wrapper, self: keras.Optimizer, grads: list[Gradient]) -> list[Gradient]:
    """With accumulation, Keras gets here once in k steps, just before it updates."""
    if (step := current_step()) is None:
        return original(self, grads)
    grads = step.sum_at(SumAt.CLIPPING, grads)
    if (self.clipnorm or self.global_clipnorm) and on_shards.has_shards(step.variables):
        return on_shards.clip_by_norm(step.replica, self, grads, step.variables)
    return original(self, grads)


def _check_finite(original: Wrapper, self: keras.Optimizer, grads: list[Gradient]) -> tf.Tensor:
    finite, step = original(self, grads), current_step()
    return finite if step is None else step.all_finite(finite)


def _skip_late_sum(original: Wrapper, self: keras.Optimizer, grads_and_vars: Any) -> Any:
    """Keras would sum after clipping."""
    return original(self, grads_and_vars) if current_step() is None else grads_and_vars


def _add_slot(
    original: Wrapper,
    self: keras.Optimizer,
    reference_variable: Any,
    name: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> keras.Variable:
    """Lets `build` be called outside the scope, and shards the rule's own state."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(in_scope(self._distribution_strategy))
        if name not in ("average", "gradient_accumulator"):
            stack.enter_context(update.creating_slot(self, reference_variable))
        return original(self, reference_variable, name, *args, **kwargs)


OVERRIDES: dict[str, Wrapper] = {
    "_backend_apply_gradients": _apply_outside_run,
    "_clip_gradients": _clip,
    "check_finite": _check_finite,
    "_all_reduce_sum_gradients": _skip_late_sum,
    "_apply_weight_decay": update.decay_later,
    "_distributed_tf_update_step": update.update_all,
    "add_variable_from_reference": _add_slot,
}
