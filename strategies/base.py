"""What the mirrored and multi-worker strategies have in common."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from strategies import keras_support
from strategies.cluster import devices as device_names
from strategies.collectives import request
from strategies.collectives.communicator import Communicator
from strategies.collectives.cross_device_ops import Options, ReduceOp, choose_algorithm
from strategies.collectives.host import Workers
from strategies.extended import Args, Extended, Kwargs
from strategies.keras_support import keras2
from strategies.partitioning import patches as view_patches
from strategies.partitioning.function import Function
from strategies.partitioning.view import current_view
from strategies.replicas.context import in_run
from strategies.replicas.count import Conversions, ReplicaCount
from strategies.replicas.cross_replica import Axis
from strategies.runtime import allocator, patches, signals
from strategies.transport import buffers
from strategies.variables import loaded_functions
from tfdist_values import _tf


class SynchronousStrategy(tf.distribute.Strategy):
    """Runs every step on all replicas together, with a copy of each variable on each."""

    def __init__(
        self,
        workers: Workers,
        devices: Iterable[device_names.Device] | None,
        cross_device_ops: tf.distribute.CrossDeviceOps | None = None,
        options: Options = None,
        cluster_resolver: tf.distribute.cluster_resolver.ClusterResolver | None = None,
        sync_batch_norm: bool = True,
        shard_optimizer: bool = False,
        shard_weights: bool = False,
    ) -> None:
        patches.install()
        view_patches.install()
        loaded_functions.install()
        keras_support.install()
        keras2.install_on_import()
        self._workers = workers
        self._sigterm: signals.SigtermWatch | None = None
        self._sync_batch_norm = sync_batch_norm
        self._shard_optimizer = shard_optimizer
        self._count_conversions: Conversions = {}
        local = device_names.resolve_devices(devices)
        mine = [local, device_names.gpu_identities(local), device_names.has_one_core(local[0])]
        members, gpu_identities, one_core = zip(*workers.gather_json("start-up", mine), strict=True)
        # One core gains little from gathering a weight ahead, and would hold several at once.
        # That changes the order of the exchanges, so the workers decide together.
        self._fetches_ahead = not all(one_core)
        gpus = [gpu for on_worker in gpu_identities for gpu in on_worker]
        algorithm = choose_algorithm(
            cross_device_ops,
            implementation=getattr(getattr(options, "implementation", None), "name", "AUTO"),
            all_gpus=None not in gpus,
            shared_gpu=len(set(gpus)) < len(gpus),
        )
        bytes_per_pack = getattr(options, "bytes_per_pack", 0)
        communicator = Communicator(local, members, workers, algorithm, bytes_per_pack)
        if workers.size > 1 or (len(local) > 1 and not all(map(device_names.is_gpu, local))):
            allocator.tune(allocator.FOR_SHARDED_WEIGHTS if shard_weights else allocator.SETTINGS)
            if shard_weights:
                buffers.keep_small()
        self._shard_weights = shard_weights and communicator.num_replicas > 1
        if self._shard_weights:
            keras_support.install_for_sharding()
        super().__init__(Extended(self, communicator, cluster_resolver))
        if workers.size > 1:
            keras_support.note_job(self)

    def __deepcopy__(self, memo: dict) -> "SynchronousStrategy":
        """A strategy stands for devices and connections, which cannot be copied."""
        return self

    @property
    def num_replicas_in_sync(self) -> Any:
        """The number of replicas on all workers, as a NumPy integer.

        A Keras step and a `strategy.function` see the whole batch. There it counts as 1, even if it
        was read earlier.
        """
        count = self.extended._num_replicas_in_sync
        if count == 1 or self.extended._reductions.values_are_equal:
            return 1
        return ReplicaCount.of(count if current_view() is None else 1, self._count_conversions)

    @property
    def worker_index(self) -> int:
        """This worker's position in the job. The chief's is 0."""
        return self._workers.index

    @property
    def num_workers(self) -> int:
        """The number of processes in the job."""
        return self._workers.size

    @property
    def is_chief(self) -> bool:
        """Whether this is worker 0."""
        return self._workers.index == 0

    def barrier(self) -> None:
        """Returns once every worker has called it, outside `tf.function` and `run`.

        Examples:
            >>> strategies.MultiWorkerMirroredStrategy().barrier()
        """
        self._require_eager("barrier")
        self._workers.barrier()

    def stop_requested(self) -> bool:
        """Whether any worker has had a SIGTERM. It turns true on all after the same step.

        Call it on every worker, once for each step. From the first call on, which must be on the
        main thread, SIGTERM no longer ends the process, and your own handler still runs. A loop
        over a distributed dataset needs no exchange for this, and learns of it a step later.
        Once it is true, save on every worker and exit.

        Examples:
            >>> strategies.MultiWorkerMirroredStrategy().stop_requested()
            False
        """
        self._require_eager("stop_requested")
        workers, flags = self._workers, self._workers.flags
        self._sigterm = self._sigterm or signals.SigtermWatch(flags.note_signal)
        if workers.size == 1 or not flags.is_fresh:
            with workers.step():
                rows = workers.gather_json("stop_requested", flags.signalled)
            flags.any_signalled = any(rows)
        flags.is_fresh = False
        return flags.any_signalled

    def broadcast_object(self, obj: Any = None, root: int = 0) -> Any:
        """Returns worker `root`'s object on every worker.

        Every worker must call it, outside `tf.function` and `run`. The object travels as a
        pickle, so this trusts the other workers.

        Args:
            obj: Anything that can be pickled. Only `root`'s is used.
            root: The index of the worker that sends.

        Examples:
            >>> strategies.MultiWorkerMirroredStrategy().broadcast_object({"seed": 7})
            {'seed': 7}
        """
        self._require_eager("broadcast_object")
        with self._workers.step():
            return self._workers.broadcast_object(obj, root)

    def all_gather_object(self, obj: Any) -> list[Any]:
        """Returns every worker's object, in worker order, with the limits of `broadcast_object`.

        Examples:
            >>> strategy = strategies.MultiWorkerMirroredStrategy()
            >>> strategy.all_gather_object(strategy.worker_index)
            [0]
        """
        self._require_eager("all_gather_object")
        with self._workers.step():
            return self._workers.all_gather_object(obj)

    def function(
        self,
        fn: Callable[..., Any] | None = None,
        *,
        jit_compile: bool | None = None,
        reduce_retracing: bool | None = None,
    ) -> Any:
        """Takes the place of `tf.function`, for a step that was written for one device.

        The step gives that device's result, and each replica computes only its rows. It needs no
        scaling, `run` or `reduce`. Every worker must call it, from Python or from a traced loop.

        Its arguments are nests. A distributed batch, or any `PerReplica`, stands for the replicas'
        rows joined in replica order. Plain tensors and arrays are the global batch. Python values
        work as in `tf.function`. Its results are plain tensors, the same on every worker.

        Args:
            fn: A function, a method or a `tf.function`. Without it, this returns a decorator.
            jit_compile: Whether to compile the step with XLA, between its exchanges.
            reduce_retracing: Whether one trace is to serve many shapes, as in `tf.function`.

        Raises:
            ValueError: When the step is called, if a plain tensor differs between the workers.

        Examples:
            >>> strategy = strategies.MirroredStrategy(["CPU:0", "CPU:1"])
            >>> @strategy.function
            ... def spread(x):
            ...     return tf.reduce_mean(tf.abs(x - tf.reduce_mean(x)))
            >>> rows = tfdist_values.PerReplica([tf.constant([1.0, 2.0]), tf.constant([6.0])])
            >>> float(spread(rows))
            2.0
        """
        decorate = functools.partial(
            Function, self, jit_compile=jit_compile, reduce_retracing=reduce_retracing
        )
        return decorate if fn is None else decorate(fn)

    def run(
        self,
        fn: Callable[..., Any],
        args: Args = (),
        kwargs: Kwargs | None = None,
        options: tf.distribute.RunOptions | None = None,
    ) -> Any:
        """Calls `fn` on each replica, with that replica's part of any distributed argument.

        Every worker must call it, and every replica must run the same collectives in one order.

        Args:
            fn: A function or `tf.function`. It sees one replica's rows.
            args: Its positional arguments, as a list or tuple.
            kwargs: Its keyword arguments.
            options: Unused: all of `tf.distribute.RunOptions` concerns TPUs.

        Returns:
            What `fn` returns, with a `PerReplica` for each leaf that differs between this
            worker's replicas.

        Examples:
            >>> strategy = strategies.MirroredStrategy(["CPU:0", "CPU:1"])
            >>> doubled = strategy.run(lambda x: 2 * x, [tfdist_values.PerReplica([1, 2])])
            >>> strategy.experimental_local_results(doubled)
            (2, 4)
        """
        if not isinstance(args, (list, tuple)):
            raise ValueError(f"args must be a list or a tuple, not {type(args).__name__}.")
        if not isinstance(fn, _tf.polymorphic_function.Function):
            autograph = tf.__internal__.autograph
            fn = autograph.tf_convert(fn, autograph.control_status_ctx(), convert_by_default=False)
        return self.extended.call_for_each_replica(fn, args, kwargs)

    def reduce(self, reduce_op: ReduceOp, value: Any, axis: Axis = None) -> Any:
        """Reduces a nest over all replicas and, if given, along `axis` too.

        Every worker must call it, outside `run`, and all get the result.

        Args:
            reduce_op: SUM, MEAN, MIN, MAX or PRODUCT, as a name or a `tf.distribute.ReduceOp`.
            value: What `run` returned, or a distributed batch.
            axis: An axis or several. A MEAN along them weighs every element equally.

        Examples:
            >>> strategy = strategies.MirroredStrategy(["CPU:0", "CPU:1"])
            >>> rows = tfdist_values.PerReplica([tf.constant([1.0, 2.0]), tf.constant([6.0])])
            >>> float(strategy.reduce("MEAN", rows, axis=0))
            3.0
        """
        self._require_cross_replica("reduce", "all_reduce")
        op = request.reduce_op_name(reduce_op)
        return self._to_caller(self.extended._reductions.reduce(op, value, axis)[0])

    def gather(self, value: Any, axis: int) -> Any:
        """Joins a nest along `axis` in replica order.

        Every worker must call it, outside `run`, and all get the result.

        Args:
            value: What `run` returned, or a distributed batch: dense, ragged or sparse.
            axis: The one axis along which the replicas' lengths may differ.

        Examples:
            >>> strategy = strategies.MirroredStrategy(["CPU:0", "CPU:1"])
            >>> rows = tfdist_values.PerReplica([tf.constant([1, 2]), tf.constant([6])])
            >>> strategy.gather(rows, axis=0).numpy().tolist()
            [1, 2, 6]
        """
        self._require_cross_replica("gather", "all_gather")
        return self._to_caller(self.extended._reductions.gather(value, axis)[0])

    def _to_caller(self, result: Any) -> Any:
        device = _tf.device_util.current() or self._workers.host

        def placed(leaf: Any) -> Any:
            return (
                leaf
                if getattr(leaf, "device", None) == device
                else device_names.copy_to(device, leaf)
            )

        return tf.nest.map_structure(placed, result)

    def _require_cross_replica(self, method: str, alternative: str) -> None:
        _tf.distribute_lib._require_cross_replica_or_default_context_extended(
            self.extended,
            f"strategy.{method} cannot be called inside strategy.run. Use "
            f"tf.distribute.get_replica_context().{alternative} there.",
        )

    def _require_eager(self, method: str) -> None:
        if in_run() or not tf.executing_eagerly():
            raise RuntimeError(
                f"strategy.{method} acts once for each worker, when it is called. Move it out of "
                "tf.function and strategy.run."
            )
