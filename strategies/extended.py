"""One `StrategyExtended` for one worker and for many."""

import contextlib
import itertools
import numbers
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
import tensorflow as tf

from strategies.cluster.devices import Destinations
from strategies.collectives import request
from strategies.collectives.communicator import Communicator
from strategies.collectives.cross_device_ops import Options, ReduceOp
from strategies.inputs import dataset as inputs
from strategies.replicas.context import current_replica
from strategies.replicas.cross_replica import Reductions
from strategies.replicas.run import Run
from strategies.runtime.unwrapping import container_of, unwrapped
from strategies.variables import updates
from strategies.variables.creation import VariableFactory
from tfdist_values import DistributedVariable, Mirrored, PerReplica, _tf, regroup, select_replica

Args: TypeAlias = Sequence[Any]
Kwargs: TypeAlias = Mapping[str, Any]

_serials = itertools.count()


class Extended(tf.distribute.StrategyExtended):
    """What `strategy.extended` is: the lower-level half of `tf.distribute`'s interface."""

    experimental_between_graph = False
    # Tells Keras 2's batch normalisation that a replica may get no rows.
    experimental_enable_get_next_as_optional = True
    experimental_should_init = True

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        communicator: Communicator,
        cluster_resolver: tf.distribute.cluster_resolver.ClusterResolver | None,
    ) -> None:
        super().__init__(strategy)
        self._serial = next(_serials)
        self._communicator = communicator
        self._reductions = Reductions(communicator)
        self._variables = VariableFactory(communicator, strategy._shard_weights)
        self._cluster_resolver = cluster_resolver
        self._retrace_functions_for_each_device = len(communicator.devices) > 1
        self._traced_runs: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    @property
    def worker_devices(self) -> tuple[str, ...]:
        """This worker's devices, one for each of its replicas."""
        return self._communicator.devices

    parameter_devices = worker_devices

    @property
    def should_checkpoint(self) -> bool:
        """Whether this is the chief."""
        return self._communicator.workers.index == 0

    should_save_summary = should_checkpoint

    @property
    def _task_id(self) -> int:
        """KerasTuner and Keras 2 name a worker's scratch folder by it, so it is unique."""
        return self._communicator.workers.index

    @property
    def _num_replicas_in_sync(self) -> int:
        return self._communicator.num_replicas

    def _in_multi_worker_mode(self) -> bool:
        return self._communicator.workers.size > 1

    def _use_merge_call(self) -> bool:
        return False

    def _get_local_replica_id(self, replica_id_in_sync_group: int) -> int:
        return replica_id_in_sync_group - self._communicator.first_replica

    def _get_replica_id_in_sync_group(self, replica_id: int) -> int:
        return replica_id + self._communicator.first_replica

    # Variables

    @contextlib.contextmanager
    def _resource_creator_scope(self) -> Iterator[None]:
        """Surrounds each `strategy.scope()`."""
        # A scope lives on the default graph, which Keras's `clear_session` would replace.
        graphs = vars(_tf.ops._default_graph_stack)
        outermost = "reset" not in graphs
        graphs.setdefault("reset", lambda: None)
        try:
            with self._variables.scope():
                yield
        finally:
            if outermost:
                del graphs["reset"]

    def _create_variable(
        self, next_creator: Callable[..., tf.Variable], **kwargs: Any
    ) -> tf.Variable:
        return self._variables.create(next_creator, **kwargs)

    def _validate_colocate_with_variable(self, variable: tf.Variable) -> None:
        if not self.variable_created_in_scope(variable):
            raise ValueError(
                f"Variable {variable.name!r} was not created in this strategy's scope. Create "
                "the model inside `with strategy.scope():`."
            )

    def variable_created_in_scope(self, v: tf.Variable) -> bool:
        """Returns whether `v`, or the variable that it is a component of, is this strategy's."""
        v = container_of(unwrapped(v))
        return getattr(v, "_distribute_strategy", None) is self._container_strategy()

    def value_container(self, value: Any) -> Any:
        """Returns the distributed variable of which `value` is a component, or else `value`."""
        return container_of(value)

    def read_var(self, variable: tf.Variable) -> tf.Tensor:
        """Returns a variable's value, which for a sync-on-read one is that of all replicas."""
        return tf.identity(variable)

    def _update(
        self, var: tf.Variable, fn: Callable[..., Any], args: Args, kwargs: Kwargs, group: bool
    ) -> Any:
        return updates.update_all(var, fn, args, kwargs, group)

    def non_slot_devices(self, var_list: Sequence[tf.Variable]) -> tuple[str, ...]:
        """Returns the devices of a `tf.compat.v1.train` optimizer's own state: all of them."""
        return self.worker_devices

    def update_non_slot(
        self,
        colocate_with: Sequence[str],
        fn: Callable[..., Any],
        args: Args = (),
        kwargs: Kwargs | None = None,
        group: bool = True,
    ) -> Any:
        """Calls `fn` on each device, where every variable stands for its component there."""
        _tf.distribute_lib._require_cross_replica_or_default_context_extended(self)
        results = []
        with self._container_strategy().scope():
            for index, device in enumerate(self.worker_devices):
                with tf.device(device):
                    results.append(updates.update_one(index, fn, args, kwargs or {}))
        return updates.merged(results, group)

    def _replica_ctx_update(
        self,
        var: tf.Variable,
        fn: Callable[..., Any],
        args: Args = (),
        kwargs: Kwargs | None = None,
        group: bool = True,
    ) -> Any:
        context = current_replica()
        if context is None:
            raise ValueError("This update can only be made inside strategy.run.")
        parts = updates.components(var)
        if len(parts) != len(self.worker_devices):
            self._validate_colocate_with_variable(var)
        return updates.update_one(context.index, fn, (parts[context.index], *args), kwargs or {})

    # Running

    def call_for_each_replica(
        self, fn: Callable[..., Any], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        """Runs `fn` once on each local replica. `strategy.run` is the usual way to call this."""
        _tf.distribute_lib._require_cross_replica_or_default_context_extended(self)
        if not tf.compat.v1.executing_eagerly_outside_functions():
            _refuse_tf1("Running in a TensorFlow 1 graph or session")
        strategy = self._container_strategy()
        # A compiled function stays one, and so does one whose signature converts its arguments.
        if _is_plain_function(fn) and not tf.config.functions_run_eagerly():
            if tf.executing_eagerly():
                return self._traced_run(fn)(args, kwargs)
            fn = _python_function(fn)
        with strategy.scope(), self._communicator.workers.step():
            result = regroup(Run(strategy, self._communicator)(fn, args, kwargs or {}))
        if self._in_multi_worker_mode():
            return self._mark_numbers(result)
        return result

    def _traced_run(self, function: Any) -> Any:
        """Returns one graph for all replicas, which needs no threads at each call."""
        if function not in self._traced_runs:
            reference: Any = weakref.ref(function)

            def run(args: Any, kwargs: Any) -> Any:
                return self.call_for_each_replica(reference(), args, kwargs)

            self._traced_runs[function] = tf.function(
                run, autograph=False, reduce_retracing=function._reduce_retracing
            )
        return self._traced_runs[function]

    def _mark_numbers(self, result: Any) -> Any:
        """A number that this worker's replicas agree on may still differ on another worker."""
        kinds = (numbers.Number, np.ndarray, np.generic)
        if not any(isinstance(leaf, kinds) for leaf in tf.nest.flatten(result)):
            return result
        count = len(self.worker_devices)
        return tf.nest.map_structure(
            lambda leaf: PerReplica([leaf] * count) if isinstance(leaf, kinds) else leaf, result
        )

    def _local_results(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, (tf.distribute.DistributedValues, DistributedVariable)):
            return tuple(value.values)
        if not tf.nest.is_nested(value):
            return (value,)

        def on(replica: int, leaf: Any) -> Any:
            is_variable = isinstance(leaf, DistributedVariable)
            return leaf.values[replica] if is_variable else select_replica(replica, leaf)

        return tuple(
            tf.nest.map_structure(lambda leaf, replica=replica: on(replica, leaf), value)
            for replica in range(len(self.worker_devices))
        )

    # Moving values

    def reduce_to(
        self, reduce_op: ReduceOp, value: Any, destinations: Destinations, options: Options = None
    ) -> Any:
        """Reduces `value` over all replicas, and returns it as a Mirrored on `destinations`."""
        return self.batch_reduce_to(reduce_op, [(value, destinations)], options)[0]

    def batch_reduce_to(
        self,
        reduce_op: ReduceOp,
        value_destination_pairs: Sequence[tuple[Any, Destinations]],
        options: Options = None,
    ) -> list[Any]:
        """Does `reduce_to` for each pair, in one exchange."""
        _tf.distribute_lib._require_cross_replica_or_default_context_extended(self)
        pairs = list(value_destination_pairs)
        op = request.reduce_op_name(reduce_op)
        by_replica = self._reductions.reduce(op, [value for value, _ in pairs], None, options)
        return [
            value
            if by_replica[0][i] is value and not tf.is_tensor(value)
            else self._reductions.place([results[i] for results in by_replica], destinations)
            for i, (value, destinations) in enumerate(pairs)
        ]

    def _gather_to_implementation(
        self, value: Any, destinations: Destinations, axis: int, options: Options
    ) -> Any:
        return self._reductions.place(self._reductions.gather(value, axis, options), destinations)

    def broadcast_to(self, tensor: Any, destinations: Destinations = None) -> Any:
        """Returns a Mirrored with a copy of this worker's `tensor` on each of `destinations`."""
        _tf.distribute_lib._require_cross_replica_or_default_context_extended(self)
        if isinstance(tensor, PerReplica):
            raise TypeError("Cannot broadcast a PerReplica. Reduce it, or pick one of its values.")
        if isinstance(tensor, (int, float)):
            return tensor  # As a tensor it would lose its freedom to take a variable's dtype.
        if isinstance(tensor, (Mirrored, list, np.ndarray)):
            tensor = tf.convert_to_tensor(tensor)
        return self._reductions.place([tensor], destinations)

    # Input

    def _experimental_distribute_dataset(
        self, dataset: tf.data.Dataset, options: tf.distribute.InputOptions | None
    ) -> tf.distribute.DistributedDataset:
        return inputs.distribute(dataset, self._communicator, options)

    def _distribute_datasets_from_function(
        self,
        dataset_fn: Callable[[tf.distribute.InputContext], tf.data.Dataset],
        options: tf.distribute.InputOptions | None,
    ) -> tf.distribute.DistributedDataset:
        return inputs.from_function(dataset_fn, self._communicator, options)

    def _experimental_distribute_values_from_function(self, value_fn: Callable[..., Any]) -> Any:
        values = []
        for replica in range(len(self.worker_devices)):
            replica_id = self._get_replica_id_in_sync_group(replica)
            context = tf.distribute.experimental.ValueContext(
                replica_id, self._num_replicas_in_sync
            )
            values.append(value_fn(context))
        return regroup(values, always_wrap=True)

    def _make_dataset_iterator(self, dataset: Any) -> NoReturn:
        _refuse_tf1("make_dataset_iterator")

    def _make_input_fn_iterator(self, input_fn: Any, replication_mode: Any) -> NoReturn:
        _refuse_tf1("make_input_fn_iterator")


def _refuse_tf1(feature: str) -> NoReturn:
    raise NotImplementedError(
        f"{feature} is TensorFlow 1 API, which these strategies do not support. Use tf.function, "
        "and iter(strategy.experimental_distribute_dataset(dataset)) for input."
    )


def _is_plain_function(fn: Any) -> bool:
    is_function = isinstance(fn, _tf.polymorphic_function.Function)
    return is_function and not fn._jit_compile and not fn.input_signature


def _python_function(function: Any) -> Callable[..., Any]:
    if not function._autograph:
        return function.python_function
    return _tf.autograph_api.convert(recursive=True)(function.python_function)
