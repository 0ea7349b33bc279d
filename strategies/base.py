"""What the mirrored and multi-worker strategies have in common."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from strategies import keras_support
from strategies.cluster import devices as device_names
from strategies.collectives import request
from strategies.collectives.communicator import Communicator
from strategies.collectives.cross_device_ops import choose_algorithm
from strategies.collectives.host import Workers
from strategies.extended import Extended
from strategies.partitioning import patches as view_patches
from strategies.partitioning.view import current_view
from strategies.replicas.count import ReplicaCount
from strategies.replicas.cross_replica import copy_to
from strategies.runtime import allocator, patches, signals
from tfdist_values import _tf


class SynchronousStrategy(tf.distribute.Strategy):
    def __init__(
        self,
        workers: Workers,
        devices: Sequence[Any] | None,
        cross_device_ops: Any = None,
        options: Any = None,
        cluster_resolver: Any = None,
        sync_batch_norm: bool = False,
        shard_optimizer: bool = False,
    ) -> None:
        patches.install()
        view_patches.install()
        keras_support.install()
        self._workers = workers
        self._sigterm: signals.SigtermWatch | None = None
        self._sync_batch_norm = sync_batch_norm
        self._shard_optimizer = shard_optimizer
        local = device_names.resolve_devices(devices)
        mine = json.dumps([local, device_names.cards(local)]).encode()
        members, cards = zip(*map(json.loads, workers.gather_bytes("start-up", mine)), strict=True)
        all_cards = [card for on_worker in cards for card in on_worker]
        algorithm = choose_algorithm(
            cross_device_ops,
            implementation=getattr(getattr(options, "implementation", None), "name", "AUTO"),
            all_gpus=None not in all_cards,
            shared_card=len(set(all_cards)) < len(all_cards),
        )
        bytes_per_pack = getattr(options, "bytes_per_pack", 0)
        communicator = Communicator(local, members, workers, algorithm, bytes_per_pack)
        if workers.size > 1 or (len(local) > 1 and not all(map(device_names.is_gpu, local))):
            allocator.keep_freed_memory()
        super().__init__(Extended(self, communicator, cluster_resolver))
        if workers.size > 1:
            keras_support.note_job(self)

    def __deepcopy__(self, memo: dict) -> "SynchronousStrategy":
        """A strategy stands for devices and connections, which cannot be copied."""
        return self

    @property
    def num_replicas_in_sync(self) -> int:
        """The number of replicas on all workers. A Keras step sees the whole batch, and so 1."""
        count = self.extended._num_replicas_in_sync
        if count == 1 or self.extended._reductions.values_are_equal:
            return 1
        return ReplicaCount(count if current_view() is None else 1)

    @property
    def worker_index(self) -> int:
        """This worker's position in the job. The chief's is 0."""
        return self._workers.index

    @property
    def num_workers(self) -> int:
        return self._workers.size

    @property
    def is_chief(self) -> bool:
        return self._workers.index == 0

    def barrier(self) -> None:
        """Returns once every worker has called it."""
        self._require_eager("barrier")
        self._workers.barrier()

    def stop_requested(self) -> bool:
        """Whether any worker has had a SIGTERM. It turns true on all after the same step.

        Call it on every worker, once for each step. From the first call on, which must be on the
        main thread, SIGTERM no longer ends the process, and your own handler still runs. A loop
        over a distributed dataset needs no exchange for this, and learns of it a step later.

        Example:
            for batch in dataset:
                train_step(batch)
                if strategy.stop_requested():
                    manager.save()
                    sys.exit(143)
        """
        self._require_eager("stop_requested")
        workers, flags = self._workers, self._workers.flags
        self._sigterm = self._sigterm or signals.SigtermWatch(flags.note_signal)
        if workers.size == 1 or not flags.is_fresh:
            with workers.step():
                rows = workers.gather_bytes("stop_requested", b"SIGTERM" * flags.signalled)
            flags.any_signalled = any(rows)
        flags.is_fresh = False
        return flags.any_signalled

    def broadcast_object(self, obj: Any = None, root: int = 0) -> Any:
        """Returns worker `root`'s object on every worker. It travels as a pickle."""
        self._require_eager("broadcast_object")
        with self._workers.step():
            return self._workers.broadcast_object(obj, root)

    def all_gather_object(self, obj: Any) -> list[Any]:
        """Returns every worker's object, in worker order. They travel as pickles."""
        self._require_eager("all_gather_object")
        with self._workers.step():
            return self._workers.all_gather_object(obj)

    def run(
        self, fn: Callable[..., Any], args: Any = (), kwargs: Any = None, options: Any = None
    ) -> Any:
        """Calls `fn` on each replica, with that replica's part of any distributed argument."""
        if not isinstance(args, (list, tuple)):
            raise ValueError(f"args must be a list or a tuple, not {type(args).__name__}.")
        if not isinstance(fn, _tf.polymorphic_function.Function):
            autograph = tf.__internal__.autograph
            fn = autograph.tf_convert(fn, autograph.control_status_ctx(), convert_by_default=False)
        return self.extended.call_for_each_replica(fn, args, kwargs)

    def reduce(self, reduce_op: Any, value: Any, axis: Any = None) -> Any:
        """Reduces a nest over all replicas and, if given, along `axis` too.

        Args:
            reduce_op: SUM, MEAN, MIN, MAX or PRODUCT, as a name or a `tf.distribute.ReduceOp`.
            value: What `run` returned, or a distributed batch.
            axis: An axis or several. A MEAN along them weighs every element equally.
        """
        self._require_cross_replica("reduce", "all_reduce")
        op = request.reduce_op_name(reduce_op)
        return self._to_caller(self.extended._reductions.reduce(op, value, axis)[0])

    def gather(self, value: Any, axis: int) -> Any:
        """Joins a nest along `axis` in replica order. The lengths along it may differ."""
        self._require_cross_replica("gather", "all_gather")
        return self._to_caller(self.extended._reductions.gather(value, axis)[0])

    def _to_caller(self, result: Any) -> Any:
        device = _tf.device_util.current() or self._workers.host

        def placed(leaf: Any) -> Any:
            return leaf if getattr(leaf, "device", None) == device else copy_to(device, leaf)

        return tf.nest.map_structure(placed, result)

    def _require_cross_replica(self, method: str, alternative: str) -> None:
        _tf.distribute_lib._require_cross_replica_or_default_context_extended(
            self.extended,
            f"strategy.{method} cannot be called inside strategy.run. Use "
            f"tf.distribute.get_replica_context().{alternative} there.",
        )

    def _require_eager(self, method: str) -> None:
        in_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
        if in_replica or not tf.executing_eagerly():
            raise RuntimeError(
                f"strategy.{method} acts once for each worker, when it is called. Move it out of "
                "tf.function and strategy.run."
            )
