"""What a function sees of the other replicas while it runs on one."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import tensorflow as tf

from strategies.cluster.devices import is_gpu
from strategies.collectives import request as requests
from strategies.collectives.request import Request
from strategies.collectives.shape_check import SharedCheck
from strategies.replicas import gradients, scatter
from strategies.replicas.scheduler import SyncPoint
from strategies.runtime import graphs
from strategies.runtime.patching import IN_GLOBAL_VIEW, setting
from tfdist_values import _tf, regroup, select_replica


class View(Protocol):
    """What a replica needs of a step's global view, which `partitioning/view.py` implements."""

    lazy: bool
    region: Any
    summed: Any
    weights: Any

    def is_tracing(self) -> bool: ...
    def internal(self) -> contextlib.AbstractContextManager[None]: ...
    def all_whole(self, structure: Any, cause: str | None = None) -> Any: ...
    def run_deferred(self, parts: Sequence[tf.Tensor] = ()) -> list[tf.Tensor]: ...
    def draws_apart(self) -> bool: ...
    def trace_key(self) -> Hashable: ...


class Mode(NamedTuple):
    """What a replica is doing. A `tf.function` gets a trace for each mode that it is called in.

    Attributes:
        setting_up: It is building a layer or an optimizer, on behalf of all replicas.
        updating: It is in an optimizer's update, where all replicas write the same values.
        gradients_summed: That update's gradients are those of all replicas already.
    """

    setting_up: bool = False
    updating: bool = False
    gradients_summed: bool = False


class CallState:
    """What a higher layer keeps for one replica, for the length of one `strategy.run`."""

    def __init__(self, replica: "ReplicaContext") -> None:
        self.replica = replica

    def finish(self) -> None:
        """Called once the user's function has returned."""


_State = TypeVar("_State", bound=CallState)


class ReplicaContext(tf.distribute.ReplicaContext):
    """Collectives go into the replica's own graph. Only eager ones and merge calls use threads.

    Attributes:
        index: The replica's position on this worker.
        global_index: Its position among all replicas.
        count: The number of replicas, whatever `num_replicas_in_sync` says.
        graph: The graph in which `strategy.run` was called, unless it `runs_eagerly`.
        view: Set while a step sees the whole batch. The public methods then act as on one device.
        mode: What the replica is doing, where that changes what is traced.
        step: Stands for the step in progress, whose nested functions are traced for it alone.
    """

    def __init__(self, run: Any, index: int) -> None:
        self._run, self.communicator = run, run.communicator
        self.index, self.global_index = index, run.communicator.first_replica + index
        self.device = run.communicator.devices[index]
        self.count, self.host = run.communicator.num_replicas, run.communicator.workers.host
        self.graph, self.runs_eagerly = run.graph, run.eager
        self.view: View | None = None
        self.step: Hashable = None
        self.backward_order = gradients.BackwardOrder()
        self.mode, self._check = Mode(), SharedCheck()
        self._states: dict[type, Any] = {}
        self._gradients_named: collections.Counter[tf.Graph | None] = collections.Counter()
        super().__init__(run.strategy, self.global_index)

    def __enter__(self) -> None:
        super().__enter__()
        _tf.summary_ops_v2._summary_state.is_recording_distribution_strategy = self._is_recording

    def _is_recording(self) -> tf.Tensor:
        """Only the first replica writes summaries, even where all take themselves for it."""
        is_first = tf.constant(self.global_index == 0)
        if self.view is None or not self.view.lazy:
            return is_first
        # Hidden from the trace, so that every replica joins in gathering what is written.
        with self.view.internal():
            return tf.raw_ops.PlaceholderWithDefault(input=is_first, shape=[])

    @property
    def devices(self) -> tuple[str, ...]:
        return (self.device,)

    @property
    def num_replicas_in_sync(self) -> int:
        return self.strategy.num_replicas_in_sync

    @property
    def replica_id_in_sync_group(self) -> tf.Tensor:
        return super().replica_id_in_sync_group if self.view is None else tf.constant(0)

    @contextlib.contextmanager
    def seeing(self, view: View | None) -> Iterator[None]:
        """Sets `view` for a while."""
        with setting(self, view=view), IN_GLOBAL_VIEW.applied():
            yield

    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        """Reduces a nest over all replicas. SUM and MEAN of dense tensors are differentiable."""
        op = requests.reduce_op_name(reduce_op)
        tensors = self._as_tensors(value)
        if self.view is None:
            tensors = self.differentiable_reduce(op, tensors, "all_reduce", options)
        return tf.nest.pack_sequence_as(value, tensors)

    def differentiable_reduce(
        self, op: str, inputs: list[Any], name: str, options: Any = None
    ) -> list[Any]:
        outputs, gradient_name = self.reduce(op, inputs, name, options), self.gradient_name(name)

        def backward(upstream: list[tf.Tensor]) -> Sequence[tf.Tensor]:
            if op not in ("SUM", "MEAN"):
                raise TypeError(f"all_reduce {op} has no gradient. Use tf.stop_gradient on it.")
            return self.for_gradient().differentiable_reduce(op, upstream, gradient_name, options)

        return gradients.attach(self.backward_order, inputs, outputs, backward)

    def gradient_name(self, name: str) -> str:
        """Numbered, so that backward passes in different orders are an error, not a wrong sum."""
        place = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        self._gradients_named[place] += 1
        return f"the gradient of {name} {self._gradients_named[place]}"

    def all_gather(self, value: Any, axis: int, options: Any = None) -> Any:
        """Joins a nest along `axis` in replica order. The lengths along it may differ."""
        tensors = self._as_tensors(value)
        if self.view is None:
            tensors = self.gather(tensors, axis, options)
        return tf.nest.pack_sequence_as(value, tensors)

    def gather(
        self, inputs: list[Any], axis: int, options: Any = None, name: str = "all_gather"
    ) -> list[Any]:
        """The differentiable exchange behind `all_gather`."""
        request = requests.gathering(inputs, axis, name)
        dense = [i for i, tensor in enumerate(inputs) if gradients.is_differentiable(tensor)]
        for position in dense:
            request.add(tf.identity, (tf.shape(inputs[position])[axis][None], requests.CONCAT))
        results = self.exchange(request, options)
        outputs, lengths = results[: len(inputs)], results[len(inputs) :]
        name = self.gradient_name(name)

        def backward(upstream: list[tf.Tensor]) -> Sequence[tf.Tensor]:
            totals = self.for_gradient().differentiable_reduce("SUM", upstream, name, options)
            return [
                gradients.own_slice(total, by_replica, self.global_index, axis)
                for total, by_replica in zip(totals, lengths, strict=True)
            ]

        return gradients.attach(self.backward_order, inputs, outputs, backward)

    def reduce_scatter(self, reduce_op: Any, value: Any, axis: int = 0) -> Any:
        """Reduces a nest of dense tensors, and returns this replica's part of each along `axis`.

        Where the replicas do not divide that length, the first ones get one more, as with a batch.
        SUM and MEAN are differentiable.

        Args:
            reduce_op: "SUM", "MEAN", "MIN", "MAX" or "PRODUCT".
            value: This replica's tensors, which have the same shapes on all.
            axis: The axis to divide.

        Examples:
            >>> strategy = strategies.MirroredStrategy(["CPU:0", "CPU:1"])
            >>> def step():
            ...     return tf.distribute.get_replica_context().reduce_scatter("SUM", tf.range(3.0))
            >>> [part.numpy().tolist() for part in strategy.run(step).values]
            [[0.0, 2.0], [4.0]]
        """
        op, tensors = requests.reduce_op_name(reduce_op), self._as_tensors(value)
        if self.view is None and self.count > 1:
            tensors = [scatter.reduce_scatter(self, op, tensor, axis) for tensor in tensors]
        return tf.nest.pack_sequence_as(value, tensors)

    def all_to_all(self, value: Any, split_axis: int = 0, concat_axis: int = 0) -> Any:
        """Sends part i of each dense tensor in a nest to replica i, which joins what it receives.

        Parts are cut as by `reduce_scatter`. It is differentiable.

        Args:
            value: This replica's tensors. Each part travels through the host, to its own worker.
            split_axis: The axis to cut into parts.
            concat_axis: The axis along which to join the parts that arrive.

        Examples:
            >>> strategy = strategies.MirroredStrategy(["CPU:0", "CPU:1"])
            >>> def step():
            ...     return tf.distribute.get_replica_context().all_to_all(tf.range(2))
            >>> [part.numpy().tolist() for part in strategy.run(step).values]
            [[0, 0], [1, 1]]
        """
        tensors = self._as_tensors(value)
        if self.view is None and self.count > 1:
            tensors = [scatter.all_to_all(self, t, split_axis, concat_axis) for t in tensors]
        return tf.nest.pack_sequence_as(value, tensors)

    def reduce(self, op: str, values: Sequence[Any], name: str, options: Any = None) -> list[Any]:
        """An all-reduce with no gradient, which messages and the profiler call `name`."""
        return self.exchange(requests.reduction(op, values, self.count, name), options)

    def exchange(self, request: Request, options: Any = None) -> list[Any]:
        communicator = self.communicator
        if self.view is not None:
            self.view.run_deferred()
        internal = contextlib.nullcontext() if self.view is None else self.view.internal()
        request.is_for_replicas = True
        with _tf.record.stop_recording(), internal:
            if not tf.executing_eagerly():
                is_alike = request.is_gradient or self.view is not None
                check = self._check if is_alike and self.is_top_level() else None
                self._check = check or SharedCheck()
                with graphs.not_colocated(self.device):
                    results = communicator.in_replica(self.index, request, options, check)
                return request.open(results)
            if not self.is_top_level() and self.count > 1:
                raise RuntimeError(
                    f"{request.name} was called in tf.init_scope() while a step is traced, where "
                    "the other replicas cannot join it. Move it out of that scope."
                )

            def resolve(all_requests: list[Request]) -> Sequence[Any]:
                with _tf.record.stop_recording():
                    return communicator.across_replicas(all_requests, options)

            combined = self._run.synchronize(self.index, SyncPoint(request.name, request, resolve))
            if len(communicator.devices) > 1 or is_gpu(self.device):
                combined = [t if t.device == self.device else tf.identity(t) for t in combined]
            return request.open(combined)

    def _merge_call(self, merge_fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        lifted = self._run.is_lifted() and not self.mode.setting_up
        if not self.is_top_level() and not lifted:
            raise RuntimeError(
                "merge_call was called inside tf.cond, tf.while_loop or a nested tf.function, "
                "where the replicas cannot pause for each other. Move it to the top level of the "
                "step, or use the replica context's all_reduce or all_gather, which work anywhere."
            )
        if self.view is not None:
            self.view.run_deferred()
            args, kwargs = self.view.all_whole((args, kwargs), "merge_call")

        def resolve(payloads: list[Any]) -> Sequence[Any]:
            merged_args, merged_kwargs = regroup(payloads)
            merge = super(ReplicaContext, self)._merge_call
            with (
                tf.init_scope() if lifted else contextlib.nullcontext(),
                setting(self.strategy.extended._reductions, values_are_equal=self.view is not None),
            ):
                result = merge(merge_fn, merged_args, merged_kwargs)
            return [select_replica(replica, result) for replica in range(len(payloads))]

        return self._run.synchronize(self.index, SyncPoint("merge_call", (args, kwargs), resolve))

    def is_top_level(self) -> bool:
        return self._run.is_top_level()

    def is_setting_up(self) -> bool:
        """Whether this is one-time eager work, such as a layer's build, that one replica does."""
        return tf.executing_eagerly() and (self.mode.setting_up or not self.is_top_level())

    def blocking(self) -> contextlib.AbstractContextManager[None]:
        """Lets the other replicas run Python while this one waits for them in TensorFlow."""
        return self._run.away(self.index)

    def in_mode(self, **changes: bool) -> contextlib.AbstractContextManager[None]:
        """Changes fields of `mode` for a while."""
        return setting(self, mode=self.mode._replace(**changes))

    def trace_key(self) -> tuple[Hashable, ...]:
        view = None if self.view is None else self.view.trace_key()
        return (self.strategy.extended._serial, self.index, self.mode, view, self.step)

    def state(self, kind: type[_State]) -> _State:
        """Returns this call's object of a class, which is made on first use."""
        if kind not in self._states:
            self._states[kind] = kind(self)
        return self._states[kind]

    def finish(self) -> None:
        for position in itertools.count():  # Finishing one may make another.
            if position == len(self._states):
                return
            list(self._states.values())[position].finish()

    def _as_tensors(self, value: Any) -> list[Any]:
        composite = (tf.IndexedSlices, tf.RaggedTensor, tf.SparseTensor)
        return [
            leaf if leaf is None or isinstance(leaf, composite) else tf.convert_to_tensor(leaf)
            for leaf in tf.nest.flatten(select_replica(self.index, value))
        ]

    def for_gradient(self) -> "ReplicaContext":
        """A cached function's gradient may be asked for in a later run than its trace."""
        context = current_replica()
        if context is None or context.trace_key()[:2] != self.trace_key()[:2]:
            raise RuntimeError(
                "The gradient of all_reduce or all_gather needs every replica, so it can only be "
                "taken inside strategy.run. Move the GradientTape into the step."
            )
        return context


def in_run() -> bool:
    """Whether this is inside the `run` of any strategy."""
    return tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()


def current_replica() -> ReplicaContext | None:
    """The replica in progress, if it is one of ours."""
    context = tf.distribute.get_replica_context()
    return context if isinstance(context, ReplicaContext) else None
