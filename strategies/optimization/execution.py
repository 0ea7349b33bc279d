"""Carries out an `UpdatePlan` on one replica.

The gradients are summed before anything that is not linear, such as clipping or the search for
overflow. After that, every replica makes the same update to its own copies of the variables.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from strategies.cluster.devices import is_gpu
from strategies.optimization import fused, phases, rows, sharded, windows
from strategies.optimization.fused import Rule, Update
from strategies.optimization.plan import Limits, Method, SumAt, UpdatePlan, Window
from strategies.partitioning.pending_sums import needs_exchange
from strategies.partitioning.view import GlobalView, current_view
from strategies.placement import Partial, Replicate, Shard, redistribute
from strategies.replicas.context import CallState, ReplicaContext, current_replica
from strategies.runtime import graphs, xla
from strategies.runtime.patching import setting
from tfdist_values import _tf

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices


def limits(replica: ReplicaContext, total_bytes: int) -> Limits:
    """Returns the sizes of buckets and windows for variables of that size."""
    # Eagerly the backward pass is over, so buckets would only add waits.
    bucket = math.inf if tf.executing_eagerly() else replica.communicator.bytes_per_pack
    return Limits(bucket, windows.size(replica, total_bytes))


def are_summed(replica: ReplicaContext, grads: Sequence[Gradient]) -> bool:
    """Returns whether this replica can have the whole batch's gradients without an exchange."""
    view = current_view()
    if view is None:
        return replica.mode.gradients_summed
    view.run_deferred()
    found = [view.find(getattr(grad, "values", grad)) for grad in grads if view.is_tracing()]
    return view.lazy and not any(
        needs_exchange(each) if isinstance(each.placement, Partial) else each.whole is None
        for each in found
        if each is not None and not isinstance(each.placement, Replicate)
    )


def local_gradients(grads: Sequence[Gradient], is_summed: bool) -> list[Gradient]:
    """Returns what this replica holds of the gradients that a step sees: all, or its parts."""
    view = current_view()
    if view is None:
        return list(grads)
    with view.internal():
        return view.all_whole(list(grads)) if is_summed else [_part(view, g) for g in grads]


class OptimizerStep:
    """One replica's side of one optimizer step.

    The optimizer's own code runs in `run`, and calls the other methods on its way.

    Args:
        replica: The replica in progress.
        plan: What to do.
        variables: Those of the plan's parameters.
    """

    def __init__(self, replica: ReplicaContext, plan: UpdatePlan, variables: Sequence[Any]) -> None:
        self.replica, self.plan, self.variables = replica, plan, variables
        self._passengers = _Passengers(())

    def run(
        self, apply: Callable[[list[Gradient]], None], grads: Sequence[Gradient], may_defer: bool
    ) -> None:
        """Calls `apply` with the gradients, which are summed first if the plan says so.

        With `may_defer`, that happens once the step needs a sum or a weight. The sums that it has
        come to need by then, such as its metrics', travel with the gradients.
        """

        def execute(others: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            self._passengers = passengers = _Passengers(others)
            is_early = self.plan.sum_at in (SumAt.NOWHERE, SumAt.START)
            with self._updating(gradients_summed=is_early):
                given = self.sum_at(SumAt.START, grads)
                with self._after([*given, *passengers.totals], is_early):
                    apply(given)
            return passengers.totals

        view = current_view()
        if len(self.plan.windows) == 1 and not self.replica.mode.updating:
            phases.keep_backward_order(self.replica, grads)
        # Compression would round what travels with the gradients.
        carries = self.plan.takes_passengers and not self.replica.communicator.workers.compression
        if view is not None and may_defer and view.may_defer and view.is_tracing() and carries:
            view.deferred = execute
        else:
            execute(())

    def sum_at(self, point: SumAt, grads: Sequence[Gradient]) -> list[Gradient]:
        """Returns the gradients, summed if this is where the plan sums them."""
        is_here = self.plan.sum_at is point
        return self._all_reduce(grads, self.plan.buckets) if is_here else list(grads)

    def all_finite(self, finite: tf.Tensor) -> tf.Tensor:
        """Returns whether no replica's gradients overflow, given whether this one's do not."""
        is_summed = self.plan.sum_at in (SumAt.NOWHERE, SumAt.START)
        if is_summed and not self.replica.strategy._shard_weights:
            return finite
        overflows = tf.cast(tf.logical_not(finite), tf.float32)  # A sum can stay on the GPUs.
        return tf.equal(self.replica.reduce("SUM", [overflows], "overflow check")[0], 0)

    def update(
        self,
        rule: Rule,
        updates: Sequence[Update],
        decay: Callable[[list[tf.Variable]], None],
        by_optimizer: Callable[[list[Update]], None],
    ) -> None:
        """Updates the variables window by window.

        Args:
            rule: The optimizer's rule, for the fused and the sharded variables.
            updates: One for each of the plan's parameters.
            decay: Applies the optimizer's weight decay.
            by_optimizer: Applies its own update, without weight decay.
        """
        gradients = [[updates[i].gradient for i in each.positions] for each in self.plan.windows]
        for window, _ in zip(
            self.plan.windows, windows.in_turn(self.replica, gradients), strict=True
        ):
            self._update_window(window, rule, list(updates), decay, by_optimizer)

    def _update_window(
        self,
        window: Window,
        rule: Rule,
        updates: list[Update],
        decay: Callable[[list[tf.Variable]], None],
        by_optimizer: Callable[[list[Update]], None],
    ) -> None:
        sums = self._all_reduce([each.gradient for each in updates], window.buckets)
        decays_first = len(window.passes) > 1
        if decays_first:  # Keras decays a variable as often as it is listed, before any update.
            decay([updates[i].variable for i in window.positions])
        for one_pass in window.passes:
            chosen: dict[Method, list[Update]] = {method: [] for method in Method}
            for i in one_pass:
                decays = updates[i].decays and not decays_first
                chosen[self.plan.methods[i]].append(
                    updates[i]._replace(gradient=sums[i], decays=decays)
                )
            is_summed = self.plan.sum_at is not SumAt.UPDATE
            with _tf.record.stop_recording(), xla.left_alone():
                fused.update(rule, chosen[Method.FUSED])
                for each in chosen[Method.ROWS]:
                    rows.update(rule, each, is_gpu(self.replica.device))
                sharded.update(self.replica, rule, chosen[Method.SHARDED], is_summed)
            if rest := chosen[Method.BY_OPTIMIZER]:
                decay([each.variable for each in rest if each.decays])
                by_optimizer(rest)

    def _all_reduce(self, grads: Sequence[Gradient], buckets: Sequence[Sequence[int]]) -> list[Any]:
        """Sums the gradients in some buckets. The first such call takes the passengers along."""
        replica, results = self.replica, list(grads)
        if not buckets:
            return results
        for i in (i for bucket in buckets for i in bucket):
            results[i] = _with_known_shape(grads[i], self.variables[i])
        others, exchanges = self._passengers.board(), [list(bucket) for bucket in buckets]
        # Only the host sums integers, and a GPU's gradients must not wait for that.
        on_gpus = replica.communicator.has_device_collectives
        if on_gpus and not all(other.dtype.is_floating for other in others):
            exchanges.append([])
        exchanges[-1] += range(len(grads), len(grads) + len(others))
        results += others
        with phases.next_phase(replica, [results[i] for bucket in exchanges for i in bucket]):
            for bucket in exchanges:
                parts, name = [results[i] for i in bucket], "gradient all_reduce"
                with _tf.record.stop_recording():
                    sums = redistribute(
                        replica, parts, Partial(), Replicate(), name, is_gradient=True
                    )
                for i, total in zip(bucket, sums, strict=True):
                    results[i] = total
        self._passengers.totals += results[len(grads) :]
        return results[: len(grads)]

    def _after(
        self, sums: Sequence[Any], is_summed: bool
    ) -> contextlib.AbstractContextManager[Any]:
        """With backups, no part of an update starts until it can no longer lose a worker."""
        if self.replica.communicator.workers.rollback.is_used:
            return phases.after(sums)
        return phases.next_phase(self.replica, sums) if is_summed else contextlib.nullcontext()

    @contextlib.contextmanager
    def _updating(self, gradients_summed: bool) -> Iterator[None]:
        replica = self.replica
        with contextlib.ExitStack() as stack:
            if replica.view is not None:
                stack.enter_context(replica.view.internal())
                stack.enter_context(replica.seeing(None))
            if not replica.mode.updating:
                stack.enter_context(self._before_later_exchanges())
            stack.enter_context(setting(replica.state(_InProgress), step=self))
            stack.enter_context(replica.in_mode(updating=True, gradients_summed=gradients_summed))
            stack.enter_context(_tf.distribute_lib.UpdateContext(replica.index))
            yield

    @contextlib.contextmanager
    def _before_later_exchanges(self) -> Iterator[None]:
        """Makes a graph finish the writes that are traced meanwhile before its next exchange.

        Otherwise one worker may wait in that exchange while another writes, and only then start
        on its own writes. A GPU needs no such order, as it works on while the host waits.
        """
        replica, workers = self.replica, self.replica.communicator.workers
        if tf.executing_eagerly() or workers.size == 1 or replica.index or is_gpu(replica.device):
            yield
            return
        graph = tf.compat.v1.get_default_graph()
        start = graph.num_operations()
        yield
        with tf.control_dependencies(graphs.writes_since(graph, start)):
            workers.order_later_exchanges()


def current_step() -> OptimizerStep | None:
    """Returns the innermost optimizer step of the replica in progress, if it is in one."""
    replica = current_replica()
    return None if replica is None else replica.state(_InProgress).step


class _InProgress(CallState):
    step: OptimizerStep | None = None


class _Passengers:
    """Partial sums that travel with the gradients, and their totals once they have."""

    def __init__(self, waiting: Sequence[tf.Tensor]) -> None:
        self._waiting = list(waiting)
        self.totals: list[tf.Tensor] = []

    def board(self) -> list[tf.Tensor]:
        waiting, self._waiting = self._waiting, []
        return waiting


def _part(view: GlobalView, grad: Any) -> Gradient:
    """Returns a gradient whose sum over the replicas is the one that the step sees."""
    if not isinstance(grad, tf.IndexedSlices):
        if view.is_tracing() and view.find(grad, Partial):
            return view.partial(grad)
        return tf.convert_to_tensor(grad) / view.replica.count
    values, indices = (view.find(tensor, Shard) for tensor in (grad.values, grad.indices))
    if view.is_tracing() and values and indices and not view.shard(grad.values):
        return tf.IndexedSlices(values.local, indices.local, grad.dense_shape)
    kept = slice(None if view.replica.global_index == 0 else 0)
    return tf.IndexedSlices(grad.values[kept], grad.indices[kept], grad.dense_shape)


def _with_known_shape(grad: Gradient, variable: tf.Variable) -> Gradient:
    """Gives the trace the variable's shape, so that all replicas' traces know the same."""
    if not isinstance(grad, (tf.Tensor, tf.IndexedSlices)) or tf.executing_eagerly():
        return grad
    shape = tf.TensorShape(variable.shape)
    if isinstance(grad, tf.IndexedSlices):
        values = tf.ensure_shape(grad.values, tf.TensorShape([None]).concatenate(shape[1:]))
        return tf.IndexedSlices(values, tf.ensure_shape(grad.indices, [None]), grad.dense_shape)
    is_open = not grad.shape.is_fully_defined() and grad.shape.is_compatible_with(shape)
    return tf.ensure_shape(grad, shape) if is_open else grad
