"""`TPUStrategy`: TensorFlow's own TPU strategy, holding this library's variables."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

import tfdist_values
from strategies.cluster.devices import Destinations, copy_to, devices_of
from strategies.collectives.cross_device_ops import Options
from strategies.runtime import versions
from strategies.runtime.unwrapping import container_of
from strategies.variables import updates
from strategies.variables.creation import create_variable
from tfdist_values import _context, _tf

_OUR_VALUES = (tfdist_values.PerReplica, tfdist_values.Mirrored, tfdist_values.DistributedVariable)


class _TPUExtended(_tf.tpu_strategy.TPUExtended):
    def _create_variable(self, next_creator: Callable[..., tf.Variable], **kwargs: Any) -> Any:
        # TensorFlow's TPU embeddings ask for variables that are not replicated at all.
        if kwargs.get("skip_mirrored_creator") or kwargs.get("custom_tpu_variable_creator"):
            return super()._create_variable(next_creator, **kwargs)
        kwargs.pop("skip_mirrored_creator", None)
        kwargs.pop("custom_tpu_variable_creator", None)
        neighbour = kwargs.get("colocate_with")
        devices = self.worker_devices if neighbour is None else neighbour.devices
        packed = self._container_strategy()._enable_packed_variable_in_eager_mode
        return create_variable(next_creator, devices, kwargs, enable_packed_handle=packed)[0]

    def _update(
        self, var: tf.Variable, fn: Callable[..., Any], args: Any, kwargs: Any, group: bool
    ) -> Any:
        if _context.enclosing_tpu_context() is not None:
            return super()._update(var, fn, args, kwargs, group)
        return updates.update_all(var, fn, args, kwargs, group)

    def _reduce_to(
        self,
        reduce_op: tf.distribute.ReduceOp,
        value: Any,
        destinations: Destinations,
        options: Options,
    ) -> Any:
        if _context.enclosing_tpu_context() is not None:
            return super()._reduce_to(reduce_op, value, destinations, options)
        # TensorFlow would take one of ours for a value that is on one device.
        if isinstance(value, _OUR_VALUES):
            value = self._as_stock_value(value)
        if not isinstance(destinations, _OUR_VALUES):
            return super()._reduce_to(reduce_op, value, destinations, options)
        devices = devices_of(destinations, self.worker_devices)
        total = super()._reduce_to(reduce_op, value, devices[0], options)
        if len(devices) == 1 or not tf.is_tensor(total):
            return total
        return tfdist_values.Mirrored([copy_to(device, total) for device in devices])

    def _gather_to_implementation(
        self, value: Any, destinations: Destinations, axis: int, options: Options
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


class TPUStrategy(tf.distribute.TPUStrategy):
    """Synchronous training on TPU cores, with `tfdist_values` variables.

    Running, input and collectives are TensorFlow's. Inside a replicated computation a variable's
    handle is the replicated one, and while a SavedModel is traced it is the first component's.
    The support for Keras and the fault checks of the other strategies do not apply, and neither
    does the result of one device. It has been traced, but has never run on a TPU.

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
        self._traced_runs: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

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

        _tf.tpu_strategy.validate_run_function(fn)
        if tf.executing_eagerly():
            return self._traced_run(fn, options)(*arguments)

        # A TPU computation takes tensors, so a variable must reach `fn` through a closure.
        converted = tf.__internal__.autograph.tf_convert(
            fn, tf.__internal__.autograph.control_status_ctx()
        )
        fed = {
            index: self.extended._as_stock_value(leaf) if isinstance(leaf, _OUR_VALUES) else leaf
            for index, leaf in enumerate(leaves)
            if not isinstance(leaf, tfdist_values.DistributedVariable)
        }

        def with_variables(inputs: dict[int, Any]) -> Any:
            merged = [inputs.get(index, leaf) for index, leaf in enumerate(leaves)]
            own_args, own_kwargs = tf.nest.pack_sequence_as(arguments, merged)
            return converted(*own_args, **own_kwargs)

        return super().run(with_variables, (fed,), options=options)

    def _traced_run(
        self, fn: Callable[..., Any], options: tf.distribute.RunOptions | None
    ) -> Callable[..., Any]:
        """Returns `run` for `fn` as a `tf.function`, which later calls reuse."""
        by_options = self._traced_runs.setdefault(fn, {})
        if options not in by_options:
            reference: Any = weakref.ref(fn)

            # Not a lambda, as the computation's name scope is made from the function's name.
            def run_on_tpu(args: Any, kwargs: Any) -> Any:
                return self.run(reference(), args, kwargs, options)

            by_options[options] = tf.function(run_on_tpu, autograph=False)
        return by_options[options]
