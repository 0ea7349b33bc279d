"""`Step`, which runs a function that was written for one device on all of a strategy's replicas.

`strategy.function` and the steps of Keras 3 and Keras 2 all go through it.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from strategies.cluster.devices import copy_to, is_gpu
from strategies.partitioning import batches, own_rows, report, tracer
from strategies.partitioning.effects import Changes
from strategies.partitioning.own_rows import Signature
from strategies.partitioning.plan import Plan, Retrace
from strategies.partitioning.random.state import RandomState, Trace
from strategies.partitioning.random.stateful import Draws
from strategies.partitioning.regions import TENSORS, tensors_with_rows
from strategies.partitioning.view import GlobalView
from strategies.replicas.context import ReplicaContext, current_replica
from strategies.runtime import graphs, user_code
from tfdist_values import PerReplica, select_replica

_WHOLE = ". That keeps the one-device result, but is no faster than one device."
_SEPARATE = ", so each replica's layers see only its own batch."
_FALLBACKS = {
    Plan.WHOLE: "runs on the whole batch on every replica",
    Plan.SPLIT_OPERATIONS: "gathers the batch for its loops and for what per_replica wraps",
}
_serials = itertools.count()


@dataclasses.dataclass(frozen=True)
class Options:
    """How a step is traced.

    Attributes:
        name: What messages call it.
        jit_compile: Whether to compile it with XLA, between its exchanges.
        reduce_retracing: As for `tf.function`.
        has_one_trace: Whether one device would serve all shapes with one trace.
        is_alone: Whether this worker runs it without the others, on whole batches.
        is_for_keras: Whether its argument is one batch and its results are for callbacks. If the
            leaves of such a batch have different numbers of rows, as with a graph's nodes and
            edges, each replica's layers see only their own.
        results_on_host: Whether to copy the results from a GPU.
        may_defer: Whether no Python in it depends on when the optimizer's update is traced.
        summed: Returns the summed variables that it is likely to use, to fetch them together.
    """

    name: str
    jit_compile: bool = False
    reduce_retracing: bool = True
    has_one_trace: bool = False
    is_alone: bool = False
    is_for_keras: bool = False
    results_on_host: bool = False
    may_defer: bool = False
    summed: Callable[[], Sequence[Any]] = tuple


class Step:
    """A function of one nest, which every replica runs in the global view.

    In that nest, a `PerReplica` holds the replicas' own rows. Other tensors must be the same on all
    workers. The results are whole, and the same on all workers.

    Attributes:
        random_state: What its next random numbers depend on.
    """

    def __init__(self, strategy: Any, function: Callable[[Any], Any], options: Options) -> None:
        self._strategy, self._communicator = strategy, strategy.extended._communicator
        self._function, self._options = function, options
        self.random_state = RandomState(
            self._communicator, options.reduce_retracing, options.is_alone
        )
        self._plan = Plan.ALONE if options.is_alone else Plan.SPLIT
        self._traced: dict[Plan, Any] = {}
        self._general: dict[Any, Signature] = {}
        self._signatures: dict[Signature, Signature] = {}
        self._serial, self._runs, self._caller = next(_serials), 0, ""

    def __call__(
        self, arguments: Any, eagerly: bool = False, slices: Sequence[PerReplica] = ()
    ) -> Any:
        """Runs the step. `slices` may hold the result of `batches.slices_on_gpus`."""
        eagerly = (eagerly or tf.config.functions_run_eagerly()) and tf.executing_eagerly()
        self._caller = self._caller or f", called{user_code.place()}"
        self.random_state.agree(eagerly)
        leaves = tf.nest.flatten(arguments)
        own = [leaf for leaf in leaves if _has_own_rows(leaf)]
        shapes = tuple(tuple(v.shape) for v in leaves if isinstance(v, TENSORS) and v.shape.rank)
        counts = signature = None
        if own:
            own, counts, signature, own_shapes = self._compared(own, eagerly)
            given, shapes = iter(own), shapes + own_shapes
            leaves = [next(given) if _has_own_rows(leaf) else leaf for leaf in leaves]
            arguments = tf.nest.pack_sequence_as(arguments, leaves)
        has_traces = not (eagerly or self._options.has_one_trace)
        self._begin_draws(Trace(_python_values(leaves), shapes) if has_traces else Trace())
        while True:
            plan = self._plan
            try:
                run = self._run if eagerly else self._traced_run()
                return run(arguments, list(slices), counts, signature)
            except Exception:  # Keras and Autograph raise errors of their own in place of ours.
                if self._plan is plan:
                    raise

    def _compared(self, own: list[PerReplica], eagerly: bool) -> tuple[Any, Any, Signature, Any]:
        """Returns the leaves to pass, their counts, the trace's signature, and the whole shapes."""
        if not tf.executing_eagerly():
            counts, signature = None, own_rows.of_symbolic(own)
            shapes = signature.whole_shapes()
        else:
            own, exact = own_rows.compare(self._communicator, own, self._options.is_for_keras)
            counts, shapes = tf.constant(exact.counts, tf.int32), exact.whole_shapes()
            ranks = tuple(map(len, shapes))
            general = self._general[ranks] = self._general.get(ranks, exact).relaxed(exact)
            exact = dataclasses.replace(
                exact, groups=general.groups, uneven_widths=general.uneven_widths
            )
            signature = exact if eagerly or exact in self._signatures else general
        if not eagerly:  # A `tf.function` only keeps a weak reference to such an argument.
            signature = self._signatures.setdefault(signature, signature)
        return own_rows.as_specified(own, signature), counts, signature, shapes

    def _begin_draws(self, trace: Trace) -> None:
        def begin(_: Any = None) -> None:
            if tf.executing_eagerly():
                state.begin_call(trace)

        state = self.random_state
        with tf.init_scope() if tf.inside_function() else contextlib.nullcontext():
            begin()
        if not tf.executing_eagerly():
            graphs.on_each_call(begin)

    def _traced_run(self) -> Any:
        if self._plan not in self._traced:
            self._traced[self._plan] = tf.function(
                lambda *args: self._run(*args),  # A new function object has traces of its own.
                autograph=False,
                jit_compile=self._options.jit_compile or None,
                reduce_retracing=self._options.reduce_retracing,
            )
        return self._traced[self._plan]

    def _run(self, arguments: Any, slices: Any, counts: Any, signature: Signature | None) -> Any:
        """Calls the function on each replica, and returns the first one's results."""
        self._runs += 1
        changes: Changes = {}
        draws: list[Draws] = []

        def on_replica() -> Any:
            replica = current_replica()
            assert replica is not None
            replica.step = self._serial
            draws.append(replica.state(Draws))
            draws[-1].begin(self.random_state, self._runs)
            if replica.count == 1:
                return self._function(select_replica(0, arguments))
            view = self._new_view(replica, signature)
            try:
                with replica.seeing(view), tracer.tracing(view, changes):
                    if not view.lazy and view.joins_others:
                        summed = self._options.summed()
                        view.summed.make_whole([v._values[replica.index] for v in summed])
                    seen = _as_seen(view, arguments, slices, counts, signature)
                    results = self._finish(view, self._function(seen))
            finally:
                if view.next_plan is not None:
                    self._change_plan(*view.next_plan)
            if view.next_plan is not None:  # The step has caught the error.
                raise Retrace
            return results

        results = select_replica(0, self._strategy.extended.call_for_each_replica(on_replica))
        if tf.executing_eagerly():
            self.random_state.end_eager_call(draws[0].eager_seeds)
        to_host = self._options.results_on_host and is_gpu(self._communicator.devices[0])
        return copy_to(self._communicator.workers.host, results) if to_host else results

    def _new_view(self, replica: ReplicaContext, signature: Signature | None) -> GlobalView:
        options, plan, is_eager = self._options, self._plan, tf.executing_eagerly()
        has_groups = options.is_for_keras and signature and len(set(signature.groups)) > 1
        if has_groups and plan in (Plan.SPLIT, Plan.SPLIT_OPERATIONS):
            plan = Plan.SPLIT_LAYERS
        view = GlobalView(replica, plan, options.jit_compile and not is_eager)
        view.own_batches = bool(has_groups or (signature and signature.uneven_widths))
        view.may_defer, view.checks_drift = options.may_defer, not options.is_for_keras
        if view.sees_own_batches():
            news = f"The replicas' batches in {options.name} differ in shape, and cannot be joined"
            report.say_once(self._strategy, news, _SEPARATE)
        if is_eager and view.joins_others:
            news = f"{options.name} runs eagerly, and so on the whole batch on every replica"
            report.say_once(self._strategy, news, self._caller + _WHOLE)
        return view

    def _change_plan(self, plan: Plan, cause: str) -> None:
        self._plan = plan
        if plan in _FALLBACKS:
            news = f"{self._options.name} {_FALLBACKS[plan]}, because of {cause}"
            detail = _WHOLE if plan is Plan.WHOLE else ". That keeps the one-device result."
            report.say_once(self._strategy, news, detail)

    def _finish(self, view: GlobalView, results: Any) -> Any:
        """Returns the results whole, and the same on every replica."""
        results = tf.nest.map_structure(_read, results)
        view.sum_together(tf.nest.flatten(results))
        results = view.all_whole(results)
        view.run_deferred()
        with view.internal():
            view.summed.end_step()
            if not view.lazy and view.joins_others:
                results = _first_replicas_scalars(view, results)
        view.report.log(self._strategy, self._caller)
        return results


def _has_own_rows(leaf: Any) -> bool:
    return isinstance(leaf, PerReplica) and bool(tensors_with_rows(leaf.values[0]))


def _as_seen(
    view: GlobalView, arguments: Any, slices: Any, counts: Any, signature: Signature | None
) -> Any:
    """Returns the arguments as the step is to see them on one replica."""
    index = view.replica.index
    if signature is None:
        return batches.from_whole(view, select_replica(index, arguments), slices)
    leaves = tf.nest.flatten(arguments)
    own = [leaf.values[index] for leaf in leaves if _has_own_rows(leaf)]
    seen = iter(own_rows.from_own(view, own, counts, signature))
    leaves = [next(seen) if _has_own_rows(v) else select_replica(index, v) for v in leaves]
    return tf.nest.pack_sequence_as(arguments, leaves)


def _python_values(leaves: Sequence[Any]) -> str:
    """Returns text that differs wherever `tf.function` would trace again for a Python value."""
    values = [leaf for leaf in leaves if not isinstance(leaf, (*TENSORS, PerReplica))]
    return repr([v if isinstance(v, (int, float, str, type(None))) else id(v) for v in values])


def _read(leaf: Any) -> Any:
    is_value = isinstance(leaf, (*TENSORS, tf.IndexedSlices))
    return tf.convert_to_tensor(leaf) if tf.is_tensor(leaf) and not is_value else leaf


def _first_replicas_scalars(view: GlobalView, results: Any) -> Any:
    """Gives all workers the same logs, even from a step that draws from NumPy."""
    leaves = tf.nest.flatten(results)
    scalars = [v if isinstance(v, tf.Tensor) and v.shape.rank == 0 else None for v in leaves]
    firsts = view.replica.reduce("FIRST", scalars, "logs")
    chosen = [leaf if first is None else first for leaf, first in zip(leaves, firsts, strict=True)]
    return tf.nest.pack_sequence_as(results, chosen)
