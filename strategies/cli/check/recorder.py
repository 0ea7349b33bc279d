"""Watches a script's first optimizer steps from inside a worker, and then ends the script."""

import atexit
import contextlib
import importlib
import inspect
import json
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import wrapt

from strategies.base import SynchronousStrategy
from strategies.cli.check.records import Records, Update
from strategies.cluster.devices import resolve_devices
from strategies.inputs.feeds.global_batches import WholeBatches
from strategies.inputs.iterator import DistributedIterator
from strategies.keras_support import checking
from strategies.replicas.context import current_replica, in_run
from strategies.runtime import graphs, user_code
from strategies.runtime.patching import Patch, Wrapper
from strategies.runtime.unwrapping import unwrapped
from tfdist_values import _tf


class _CountAlone(np.int64):
    """Is 1, except that a product such as `64 * count` is what it is on all replicas."""

    replicas: int
    records: Records

    @classmethod
    def of(cls, replicas: int, records: Records) -> "_CountAlone":
        count = cls(1)
        count.replicas, count.records = replicas, records
        return count

    def __mul__(self, other: Any) -> Any:
        # In a step, and as a mere conversion to a float, the count must stay that of one device.
        if in_run() or (isinstance(other, float) and other == 1):
            return other * 1
        self.records.multiplies_count = True
        return other * self.replicas

    __rmul__ = __mul__

    def __rfloordiv__(self, other: Any) -> Any:
        return other // 1


class Recorder:
    """Implements `checking.Observer`. Its patches last, as the process is only for the check.

    Args:
        folder: Where to write the records.
        steps: How many optimizer steps to record.
        stands_for: In the run on one device, the number of replicas of the other run. Else 0.
    """

    def __init__(self, folder: Path, steps: int, stands_for: int) -> None:
        self._folder, self._steps, self._stands_for = folder, steps, stands_for
        self._worker = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
        self._records, self._pid, self._syncs_batch_norm = Records(), os.getpid(), True
        self.scratch = str(folder / "scratch")

    def install(self) -> None:
        tf.config.experimental.enable_tensor_float_32_execution(False)  # Its rounding is 1e-3.
        for patch in (
            Patch(SynchronousStrategy, "__init__", self._create_strategy),
            Patch(SynchronousStrategy, "run", self._start_step),
            Patch(_tf.concrete_function.ConcreteFunction, "_call_flat", self._start_step),
            Patch(DistributedIterator, "_read", self._read),
            Patch(tf.GradientTape, "gradient", self._differentiate),
            Patch(_tf.random_seed, "get_seed", self._draw),
            Patch(tf.random.Generator, "_preprocess_key", self._draw),
        ):
            patch.apply()
        if self._stands_for:
            SynchronousStrategy.num_replicas_in_sync = property(self._count_alone)  # type: ignore[method-assign,assignment]
        checking.install(self)
        wrapt.register_post_import_hook(self._install_keras2, "tf_keras")
        atexit.register(self._write)

    def _install_keras2(self, _: object) -> None:
        importlib.import_module("strategies.keras_support.keras2.checking").install(self)

    def note_update(self, variables: Sequence[Any], gradients: Sequence[Any], rate: Any) -> None:
        replica = current_replica()
        if replica is None or replica.index > 0:
            return
        pairs = [(v, g) for v, g in zip(variables, gradients, strict=True) if g is not None]
        names = [getattr(v, "path", None) or v.name.removesuffix(":0") for v, _ in pairs]
        self._records.replicas = replica.count
        self._records.has_half_precision |= replica.communicator.workers.compression is not None

        def tensors() -> list[tf.Tensor]:
            norms = [tf.norm(tf.cast(tf.abs(unwrapped(v)), tf.float64)) for v, _ in pairs]
            dense = [tf.convert_to_tensor(g) for _, g in pairs if self._worker == 0]
            return [tf.convert_to_tensor(rate), tf.stack(norms), *dense]

        def note(rate: np.ndarray, norms: np.ndarray, *arrays: np.ndarray) -> None:
            if not self._has_enough():
                kept = [np.array(a, np.float32 if a.itemsize < 4 else None) for a in arrays]
                self._records.updates.append(Update(names, kept, norms.tolist(), float(rate)))

        _when_run(note, tensors)

    def note_logs(self, logs: dict[str, Any]) -> None:
        if "loss" in logs:
            self._records.logged_losses.append(float(np.mean(logs["loss"])))
        self._stop_if_done()

    def note_half_precision(self) -> None:
        self._records.has_half_precision = True

    def note_draw(self) -> None:
        self._records.draws_in_step |= checking.draws_by_replica()

    def note_batch_norm(self) -> None:
        self._records.has_local_batch_norm = not self._syncs_batch_norm

    def _create_strategy(self, original: Wrapper, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        self._syncs_batch_norm = call.arguments.get("sync_batch_norm", True)
        if self._stands_for:
            call.arguments["devices"] = resolve_devices(call.arguments["devices"])[:1]
        original(*call.args, **call.kwargs)

    def _count_alone(self, strategy: SynchronousStrategy) -> Any:
        """Returns 1, in a form that gives the script the products that it gets on all replicas."""
        frame, called = user_code.innermost()
        if in_run() or frame is None or called[-1] != "_count_alone":
            return 1
        self._records.reads_count_at = self._records.reads_count_at or user_code.place(frame)
        return _CountAlone.of(self._stands_for, self._records)

    def _start_step(self, original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and tf.executing_eagerly() and current_replica() is None:
            self._stop_if_done()
        return original(*args, **kwargs)

    def _read(self, original: Wrapper, iterator: DistributedIterator) -> Any:
        has_value, slices = original(iterator)
        if self._worker and isinstance(iterator._feed, WholeBatches):
            return has_value, slices  # It is the chief's batch too.

        def tensors() -> list[tf.Tensor]:
            dense = [
                [v for v in own if isinstance(v, tf.Tensor) and v.shape.rank] for own in slices
            ]
            numbers = [v for own in dense for v in own if v.dtype.is_floating or v.dtype.is_integer]
            sums = [tf.reduce_sum(tf.abs(tf.cast(v, tf.float64))) for v in numbers]
            rows = [tf.shape(own[0])[0] for own in dense if own]
            return [tf.reduce_sum(rows), tf.reduce_sum(sums)]

        def note(rows: np.ndarray, checksum: np.ndarray) -> None:
            if self._records.rows is None:
                self._records.rows, self._records.checksum = int(rows), float(checksum)

        _when_run(note, tensors)
        return has_value, slices

    def _differentiate(
        self, original: Wrapper, tape: tf.GradientTape, target: Any, sources: Any, *a: Any, **k: Any
    ) -> Any:
        replica = current_replica()
        of_weights = all(isinstance(unwrapped(v), tf.Variable) for v in tf.nest.flatten(sources))
        if replica and replica.view is None and of_weights and isinstance(target, tf.Tensor):
            losses = self._records.tape_losses.setdefault(replica.global_index, [])
            _when_run(lambda loss: losses.append(float(loss)), lambda: [tf.reduce_sum(target)])
        return original(tape, target, sources, *a, **k)

    def _draw(self, original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        self.note_draw()
        return original(*args, **kwargs)

    def _has_enough(self) -> bool:
        return len(self._records.updates) >= self._steps

    def _stop_if_done(self) -> None:
        if self._has_enough():
            self._write()
            raise SystemExit(0)

    def _write(self) -> None:
        if os.getpid() == self._pid:
            self._records.write(self._folder, self._worker)


def _when_run(note: Callable[..., None], tensors: Callable[[], list[tf.Tensor]]) -> None:
    """Calls `note` with the tensors' values: now, or each time that the traced function runs."""
    view = getattr(current_replica(), "view", None)
    with _tf.record.stop_recording(), view.internal() if view else contextlib.nullcontext():
        if tf.executing_eagerly():
            note(*(np.asarray(tensor) for tensor in tensors()))
            return
        graphs.require()  # XLA cannot call Python.
        values = tensors()
        with tf.device("CPU:0"):
            tf.numpy_function(note, values, [])
