"""Runs an optimizer on the shards of sharded weights, in the place of the weights themselves.

Most of what an optimizer does treats each element by itself: its rule, weight decay, averages,
accumulators and loss scaling. That needs no change. Norms for clipping are summed over the
replicas, and any other rule or constraint gets one whole variable at a time.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from strategies.keras_support.optimizers import update_rule
from strategies.optimization import execution
from strategies.optimization.execution import Gradient
from strategies.placement import Partial, Replicate, redistribute
from strategies.replicas.context import CallState, ReplicaContext
from strategies.runtime import graphs
from strategies.runtime.patching import setting
from strategies.runtime.unwrapping import unwrapped
from strategies.variables.gathered_weights import GatheredWeights
from strategies.variables.sharded_weight import ShardedWeight, Shards

# An optimizer that has its own version of one of these may do anything with a variable.
_STAGES = ("apply", "_backend_apply_gradients", "_backend_update_step", "_clip_gradients")


def has_shards(variables: Sequence[Any]) -> bool:
    """Returns whether shards stand for some of an optimizer's variables at the moment."""
    return any(isinstance(unwrapped(variable), Shards) for variable in variables)


def is_sharded(variable: Any) -> bool:
    """Returns whether a variable's gradient is summed here, and not by the update's plan."""
    return isinstance(unwrapped(variable), (ShardedWeight, Shards))


class OnShards(CallState):
    """Lets shards stand for the sharded weights, during one replica's optimizer step."""

    def __init__(self, replica: ReplicaContext) -> None:
        super().__init__(replica)
        self._replaced: list[tuple[keras.Variable, ShardedWeight]] = []
        self._weights: dict[int, ShardedWeight] = {}

    def summed(
        self, optimizer: keras.Optimizer, grads: Sequence[Gradient], variables: Sequence[Any]
    ) -> tuple[list[Gradient], bool]:
        """Sums the gradients of sharded weights. Also returns whether the results are shards."""
        replica, view = self.replica, self.replica.view
        if replica.mode.updating or not variables:  # An outer optimizer has done that.
            return list(grads), False
        takes_shards = view is not None and view.is_tracing() and _takes_shards(optimizer, grads)
        results = []
        for grad, variable in zip(grads, variables, strict=True):
            dealt = view.weights.find(grad) if view and takes_shards else None
            part = None if dealt else execution.local_gradients([grad], is_summed=False)[0]
            partition = unwrapped(variable).shards.partition(replica)
            with contextlib.nullcontext() if view is None else view.internal():
                if not takes_shards:
                    results += redistribute(replica, [part], Partial(), Replicate(), "gradient")
                elif isinstance(part, tf.IndexedSlices):
                    results.append(partition.to_owners(part))
                else:
                    part = None if dealt else tf.broadcast_to(part, variable.shape)
                    results.append(
                        partition.padded(dealt.local if dealt else partition.sum_own(part))
                    )
        return results, takes_shards

    def own_part(self, value: tf.Tensor, variable: Any) -> tf.Tensor:
        """Returns this replica's shard of a whole value, or all of it if `variable` is no shard."""
        if not isinstance(shards := unwrapped(variable), Shards):
            return value
        own = shards.layout.own(value, self.replica.global_index)
        return shards.partition(self.replica).padded(own)

    @contextlib.contextmanager
    def standing_in(self, optimizer: keras.Optimizer, variables: Sequence[Any]) -> Iterator[Any]:
        """Puts shards in the optimizer's Keras variables. Yields the variables to give to it."""
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        known = [*variables, *inner._trainable_variables, *optimizer.variables]
        weights = {id(v): (v, unwrapped(v)) for v in known if is_sharded(v)}
        self.replica.state(GatheredWeights).empty([weight for _, weight in weights.values()])
        self._weights = {id(weight.shards): weight for _, weight in weights.values()}
        self._replaced = [pair for pair in weights.values() if pair[0] is not pair[1]]

        def replaced(given: Sequence[Any]) -> list[Any]:
            return [v.shards if isinstance(v, ShardedWeight) else v for v in given]

        with contextlib.ExitStack() as stack:
            updating = set(map(id, self._weights.values()))
            stack.enter_context(setting(self.replica.state(GatheredWeights), updating=updating))
            for variable, weight in weights.values():
                shards, constraint = weight.shards_for_graph(), variable.constraint
                constrain = constraint and functools.partial(self._constrain, shards, constraint)
                identity = weight._unique_id  # An optimizer finds its slots by this.
                stack.enter_context(setting(shards, _constraint=constrain, _unique_id=identity))
                if variable is not weight:
                    fields = {"_value": shards, "_shape": shards.shape, "_constraint": constrain}
                    stack.enter_context(_with_fields(variable, fields))
            for each in {id(o): o for o in (optimizer, inner)}.values():
                trained = replaced(each._trainable_variables)
                stack.enter_context(_with_fields(each, {"_trainable_variables": trained}))
            yield replaced(variables)

    def one_at_a_time(self, work: Callable[..., None], pairs: Sequence[tuple[Any, Any]]) -> None:
        """Calls `work` with pairs of a gradient, or None, and a variable, which are both whole.

        It gets each sharded weight by itself, once it is done with the one before.
        """
        graph, done = tf.compat.v1.get_default_graph(), list[tf.Operation]()
        if others := [pair for pair in pairs if not isinstance(unwrapped(pair[1]), Shards)]:
            work(others)
        for gradient, variable in pairs:
            if not isinstance(shards := unwrapped(variable), Shards):
                continue
            partition, start = shards.partition(self.replica), graph.num_operations()
            with contextlib.ExitStack() as stack:
                stack.enter_context(tf.control_dependencies(done))
                for each, weight in self._replaced:
                    stack.enter_context(
                        _with_fields(each, {"_value": weight, "_shape": weight.shape})
                    )
                stack.enter_context(self.replica.state(GatheredWeights).only_inside())
                if gradient is not None:
                    gradient = partition.gather_any(partition.unpadded(gradient))
                work([(gradient, self._weights[id(shards)] if variable is shards else variable)])
            done = [tf.group(graphs.writes_since(graph, start))]

    def _constrain(self, shards: Shards, constraint: Callable[..., Any], _: Any) -> tf.Tensor:
        partition = shards.partition(self.replica)
        whole = constraint(partition.gather_any(partition.unpadded(shards.read_value())))
        return self.own_part(whole, shards)


def clip_by_norm(
    replica: ReplicaContext, optimizer: keras.Optimizer, grads: Sequence[Any], variables: Any
) -> list[tf.Tensor]:
    """Applies `clipnorm` or `global_clipnorm` to gradients of which some are shards."""
    squares = []
    for grad, variable in zip(grads, map(unwrapped, variables), strict=True):
        if isinstance(grad, tf.IndexedSlices):  # Keras squares repeated rows one by one.
            grad = grad.values
        elif isinstance(variable, Shards):
            grad = variable.partition(replica).unpadded(grad)
        squares.append(2 * tf.nn.l2_loss(grad))
    parts = [i for i, v in enumerate(variables) if isinstance(unwrapped(v), Shards)]
    totals = redistribute(replica, [squares[i] for i in parts], Partial(), Replicate(), "norms")
    for position, total in zip(parts, totals, strict=True):
        squares[position] = total
    limit = optimizer.clipnorm or optimizer.global_clipnorm
    norms = tf.sqrt(tf.stack(squares) if optimizer.clipnorm else tf.add_n(squares))
    scales = limit / tf.maximum(norms, limit)
    # A global norm that is not finite makes every gradient NaN, as in Keras.
    scales = tf.unstack(scales) if optimizer.clipnorm else [scales + (norms - norms)] * len(grads)
    return [tf.convert_to_tensor(grad) * scale for grad, scale in zip(grads, scales, strict=True)]


def _takes_shards(optimizer: keras.Optimizer, grads: Sequence[Gradient]) -> bool:
    is_scaler = type(optimizer) is keras.optimizers.LossScaleOptimizer
    inner = optimizer.inner_optimizer if is_scaler else optimizer
    if update_rule.is_elementwise(inner):
        return True
    is_plain = all(getattr(type(inner), n) is getattr(keras.Optimizer, n) for n in _STAGES)
    return is_plain and not any(isinstance(grad, tf.IndexedSlices) for grad in grads)


@contextlib.contextmanager
def _with_fields(owner: Any, fields: dict[str, Any]) -> Iterator[None]:
    """Is `setting`, unseen by Keras's tracking of attributes."""
    previous = {name: vars(owner)[name] for name in fields}
    vars(owner).update(fields)
    try:
        yield
    finally:
        vars(owner).update(previous)
