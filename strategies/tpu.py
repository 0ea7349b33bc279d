"""`TPUStrategy`: TensorFlow's own TPU strategy, holding this library's variables."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

import tfdist_values
from strategies.runtime import versions
from strategies.runtime.unwrapping import container_of
from tfdist_values import _context, _tf
from tfdist_values._autograph import unconverted

_OUR_VALUES = (tfdist_values.PerReplica, tfdist_values.Mirrored, tfdist_values.DistributedVariable)


class _TPUExtended(_tf.tpu_strategy.TPUExtended):
    def _create_variable(self, next_creator: Callable[..., tf.Variable], **kwargs: Any) -> Any:
        # TensorFlow's TPU embeddings ask for variables that are not replicated at all.
        if kwargs.get("skip_mirrored_creator") or kwargs.get("custom_tpu_variable_creator"):
            return super()._create_variable(next_creator, **kwargs)
        kwargs.pop("skip_mirrored_creator", None)
        kwargs.pop("custom_tpu_variable_creator", None)
        neighbour = kwargs.pop("colocate_with", None)
        devices = self.worker_devices if neighbour is None else neighbour.devices

        synchronization = kwargs.get("synchronization")
        if synchronization == tf.VariableSynchronization.NONE:
            raise ValueError(
                f"Variable {kwargs.get('name')!r} has synchronization NONE, which a strategy "
                "cannot honour. Use ON_WRITE or ON_READ, or create it outside the scope."
            )
        on_read = synchronization == tf.VariableSynchronization.ON_READ
        kind = tfdist_values.SyncOnReadVariable if on_read else tfdist_values.MirroredVariable
        strategy = self._container_strategy()
        with _tf.record.stop_recording():
            return kind(
                _create_components(next_creator, devices, kwargs),
                aggregation=kwargs.get("aggregation") or tf.VariableAggregation.NONE,
                strategy=strategy,
                enable_packed_handle=strategy._enable_packed_variable_in_eager_mode,
            )

    def _update(
        self, var: tf.Variable, fn: Callable[..., Any], args: Any, kwargs: Any, group: bool
    ) -> Any:
        if _context.enclosing_tpu_context() is not None:
            return super()._update(var, fn, args, kwargs, group)
        results = []
        for index, component in enumerate(self._local_results(var)):
            own_args, own_kwargs = tfdist_values.select_replica(index, (args, kwargs))
            with tf.device(component.device), _tf.distribute_lib.UpdateContext(index):
                results.append(fn(component, *own_args, **own_kwargs))
        return tfdist_values.regroup(results, tfdist_values.Mirrored) if group else tuple(results)

    def _reduce_to(self, reduce_op: Any, value: Any, destinations: Any, options: Any) -> Any:
        on_host = _context.enclosing_tpu_context() is None
        if on_host and isinstance(value, _OUR_VALUES):
            # TensorFlow would take one of ours for a value that is the same on every replica.
            value = self._as_stock_value(value)
        return super()._reduce_to(reduce_op, value, destinations, options)

    def _gather_to_implementation(
        self, value: Any, destinations: Any, axis: int, options: Any
    ) -> Any:
        if isinstance(value, _OUR_VALUES):
            value = self._as_stock_value(value)
        return super()._gather_to_implementation(value, destinations, axis, options)

    def _as_stock_value(self, value: Any) -> Any:
        if isinstance(value, tf.Variable):
            value = tfdist_values.PerReplica(part.read_value() for part in value.values)
        return self._experimental_distribute_values_from_function(
            lambda context: tfdist_values.select_replica(context.replica_id_in_sync_group, value)
        )

    def value_container(self, value: Any) -> Any:
        return container_of(value)


def _create_components(
    next_creator: Callable[..., tf.Variable], devices: Sequence[str], options: dict[str, Any]
) -> list[tf.Variable]:
    options = {**options, "caching_device": None}
    if callable(options["initial_value"]):
        # Once, so that a random initializer gives every core the same value.
        with tf.init_scope(), tf.device(devices[0]):
            options["initial_value"] = options["initial_value"]()
    components: list[tf.Variable] = []
    for index, device in enumerate(devices):
        if index:
            options["name"] = f"{components[0]._shared_name}/replica_{index}/"
        with tf.device(device):
            components.append(next_creator(**options))
    return components


@unconverted
class TPUStrategy(tf.distribute.TPUStrategy):
    """Synchronous training on TPU cores, with `tfdist_values` variables.

    Running, input and collectives are TensorFlow's. Inside a replicated computation a variable's
    handle is the replicated one, and while a SavedModel is traced it is the first component's.

    Args:
      tpu_cluster_resolver: Finds the TPU system, which must already be initialised.
      experimental_device_assignment: Places replicas on cores. By default one on each.
      experimental_spmd_xla_partitioning: Supported only with one core for each replica.
    """

    def __init__(
        self,
        tpu_cluster_resolver: tf.distribute.cluster_resolver.ClusterResolver | None = None,
        experimental_device_assignment: tf.tpu.experimental.DeviceAssignment | None = None,
        experimental_spmd_xla_partitioning: bool = False,
    ) -> None:
        versions.check()
        assignment, spmd = experimental_device_assignment, experimental_spmd_xla_partitioning
        if spmd and assignment is not None and assignment.num_cores_per_replica > 1:
            raise NotImplementedError(
                "SPMD partitioning spreads one replica's variable over several cores, which "
                "these variables cannot express. Use tf.distribute.TPUStrategy for it."
            )
        extended = _TPUExtended(
            self,
            tpu_cluster_resolver,
            device_assignment=assignment,
            use_spmd_for_xla_partitioning=spmd,
        )
        # Skips the parent's constructor, whose only work is to build the stock extended object.
        tf.distribute.Strategy.__init__(self, extended)
        self._enable_packed_variable_in_eager_mode = True

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
        options: tf.distribute.RunOptions | None = None,
    ) -> Any:
        """Runs `fn` on every replica, as `tf.distribute.TPUStrategy.run` does."""
        arguments = (tuple(args), kwargs or {})
        leaves = tf.nest.flatten(arguments)
        if not any(isinstance(leaf, _OUR_VALUES) for leaf in leaves):
            return super().run(fn, args, kwargs, options)

        # A TPU computation takes tensors, so a variable must reach `fn` through a closure.
        _tf.tpu_strategy.validate_run_function(fn)
        converted = tf.__internal__.autograph.tf_convert(
            fn, tf.__internal__.autograph.control_status_ctx()
        )
        fed = {
            index: self.extended._as_stock_value(leaf) if isinstance(leaf, _OUR_VALUES) else leaf
            for index, leaf in enumerate(leaves)
            if not isinstance(leaf, tfdist_values.DistributedVariable)
        }

        @unconverted
        def with_variables(inputs: dict[int, Any]) -> Any:
            merged = [inputs.get(index, leaf) for index, leaf in enumerate(leaves)]
            own_args, own_kwargs = tf.nest.pack_sequence_as(arguments, merged)
            return converted(*own_args, **own_kwargs)

        if tf.executing_eagerly():
            with_variables = tf.function(with_variables)
        return super().run(with_variables, (fed,), options=options)
