"""Runs a one-device step on a strategy's replicas."""

import contextlib
import secrets
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from strategies.partitioning import batches, report, tracer
from strategies.partitioning.batches import OwnBatches, Signature
from strategies.partitioning.view import GlobalView, Plan, Retrace
from strategies.replicas.context import current_replica
from tfdist_values import PerReplica, _tf, select_replica

_WHOLE = ". That keeps the one-device result, but is no faster than one device."
_SEPARATE = ", so each replica's layers see only its own batch."


class Step:
    """A function of a batch, which every replica runs in the global view.

    Args:
        strategy: One of ours, with several replicas.
        function: The one-device step.
        name: What messages call it.
        summed: Returns the summed variables that it is likely to use, to fetch them together.
        plan: The first to try. A trace that cannot keep to it is made again under another.
        may_defer: Whether no Python in it depends on when the optimizer's update is traced.
    """

    def __init__(
        self,
        strategy: Any,
        function: Callable[[Any], Any],
        name: str,
        summed: Callable[[], Sequence[Any]] = tuple,
        plan: Plan = Plan.SPLIT,
        may_defer: bool = False,
    ) -> None:
        self._strategy, self._communicator = strategy, strategy.extended._communicator
        self._function, self._name, self._summed, self.plan = function, name, summed, plan
        self._may_defer = may_defer
        self._seed: int | None = None
        self._caller = ""
        self._eager_calls = [0] * len(self._communicator.devices)
        self._traces: dict[Signature, Any] = {}
        self._general: Signature | None = None

    def call(self, run: Callable[[], Any]) -> Any:
        """Calls `run`, which executes the step and may trace it first."""
        if self._seed is None:
            self._seed, self._caller = self._shared_seed(), f", called{report.users_line()[1]}"
        while True:
            plan = self.plan
            try:
                return run()
            except Exception:  # Keras and Autograph raise errors of their own in place of ours.
                if self.plan is plan:
                    raise

    def on_whole_batch(self, batch: Any) -> Any:
        """For `strategy.run`, where every replica is given all of the batch."""
        with self._view(self.plan, batch) as view:
            return self._finish(view, self._function(batches.from_whole(view, batch)))

    def on_own_batches(self, element: Any, eagerly: bool) -> Any:
        """Runs one step, given each local replica's rows. Returns the first replica's result.

        Workers must trace alike, so the shapes that a trace knows are those that all agree on.
        """
        own = batches.compare(self._communicator, element)
        general = self._general = (self._general or own.signature).relaxed(own.signature)
        exact = own.signature._replace(groups=general.groups, uneven_widths=general.uneven_widths)
        if eagerly or tf.config.functions_run_eagerly():
            return self.call(lambda: self._run(own.batches, own.counts, exact))
        signature = exact if exact in self._traces else general
        if signature not in self._traces:
            self._traces[signature] = self.call(lambda: self._trace(own, signature))
        return self._traces[signature](own.batches, own.counts)

    def _trace(self, own: OwnBatches, signature: Signature) -> Any:
        first = self._communicator.first_replica
        specs = [batches.specs(b, signature, r) for r, b in enumerate(own.batches, first)]
        function = tf.function(lambda b, counts: self._run(b, counts, signature), autograph=False)
        return function.get_concrete_function(specs, tf.TensorSpec.from_tensor(own.counts))

    def _run(self, own: Sequence[Any], counts: tf.Tensor, signature: Signature) -> Any:
        plan = self.plan
        if plan is Plan.SPLIT and len(set(signature.groups)) > 1:
            plan = Plan.SPLIT_LAYERS
        if not signature.joins and (plan is not Plan.SPLIT or tf.executing_eagerly()):
            news = f"The replicas' batches in {self._name} differ in shape, and cannot be joined"
            report.say_once(self._strategy, news, _SEPARATE)

        def on_replica(index: int) -> Any:
            with self._view(plan, signature) as view:
                batch = batches.from_own(view, own[index], counts, signature)
                return self._finish(view, self._function(batch))

        results = self._strategy.run(on_replica, (PerReplica(list(range(len(own)))),))
        return select_replica(0, results)

    @contextlib.contextmanager
    def _view(self, plan: Plan, shapes: Any) -> Iterator[GlobalView]:
        replica = current_replica()
        assert replica is not None
        view = GlobalView(replica, plan, self._seeds(replica.index, shapes))
        view.may_defer = self._may_defer
        if view.graph is None and view.joins_others:
            news = f"{self._name} runs eagerly, and so on the whole batch on every replica"
            report.say_once(self._strategy, news, self._caller + _WHOLE)
        try:
            with replica.seeing(view), tracer.tracing(view):
                if not view.lazy and view.joins_others:
                    view.summed.make_whole([v._values[replica.index] for v in self._summed()])
                yield view
        finally:
            if view.next_plan is not None:
                self._change_plan(*view.next_plan)
        if view.next_plan is not None:  # The step has caught the error.
            raise Retrace

    def _change_plan(self, plan: Plan, cause: str) -> None:
        self.plan = plan
        if plan is Plan.WHOLE:
            news = f"{self._name} runs on the whole batch on every replica, because of {cause}"
            report.say_once(self._strategy, news, _WHOLE)

    def _finish(self, view: GlobalView, results: Any) -> Any:
        """Returns the results whole, and alike on every replica."""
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

    def _shared_seed(self) -> int:
        """The chief's seed for `tf.random`, or a negative random number if it has none."""
        seed = _tf.context.global_seed()
        seed = -1 - secrets.randbits(30) if seed is None else abs(seed)
        if self.plan is Plan.ALONE:
            return seed
        return int(self._communicator.workers.gather_bytes("the step's seed", b"%d" % seed)[0])

    def _seeds(self, replica: int, shapes: Any) -> tuple[int, int]:
        """The global seed, and that of the first operation. A kernel starts anew in each trace."""
        assert self._seed is not None
        if tf.executing_eagerly():
            self._eager_calls[replica] += 1
            return abs(self._seed), zlib.crc32(b"%d" % self._eager_calls[replica])
        if self._seed >= 0:
            return self._seed, 0
        known = tf.nest.map_structure(lambda leaf: getattr(leaf, "shape", leaf), shapes)
        return self._seed, zlib.crc32(repr(known).encode())


def _read(leaf: Any) -> Any:
    is_value = isinstance(leaf, (tf.Tensor, tf.RaggedTensor, tf.SparseTensor, tf.IndexedSlices))
    return tf.convert_to_tensor(leaf) if tf.is_tensor(leaf) and not is_value else leaf


def _first_replicas_scalars(view: GlobalView, results: Any) -> Any:
    """Callbacks must see the same logs, even from a step that draws from NumPy."""
    leaves = tf.nest.flatten(results)
    scalars = [v if isinstance(v, tf.Tensor) and v.shape.rank == 0 else None for v in leaves]
    firsts = view.replica.reduce("FIRST", scalars, "logs")
    chosen = [leaf if first is None else first for leaf, first in zip(leaves, firsts, strict=True)]
    return tf.nest.pack_sequence_as(results, chosen)
