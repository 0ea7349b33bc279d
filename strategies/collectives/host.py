"""Collectives between workers: one contribution from each process, eagerly or in a graph."""

import contextlib
import functools
import json
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.collectives import encoding
from strategies.collectives.bucketing import DEFAULT_BYTES_PER_PACK, Pack, Plan, Spec
from strategies.collectives.compression import HalfPrecision
from strategies.collectives.flags import Flags
from strategies.collectives.host_sequence import sequence_of
from strategies.collectives.rules import Rule
from strategies.health.rollback import Rollback
from strategies.runtime import allocator, graphs
from strategies.transport.base import Transport
from strategies.transport.buffers import LARGEST_SMALL_BLOCK, as_tensor
from strategies.transport.process_group import ProcessGroup
from tfdist_values import _tf

_cached_plan = functools.lru_cache(maxsize=256)(Plan)


class Workers:
    """The processes of one job, as one strategy sees them. A lone worker has no process group."""

    def __init__(
        self,
        process_group: ProcessGroup | None,
        timeout: float,
        compression: HalfPrecision | None = None,
    ) -> None:
        self.process_group, self.timeout, self.compression = process_group, timeout, compression
        self.index, self.size = (
            (process_group.transport.index, process_group.transport.size)
            if process_group
            else (0, 1)
        )
        self.flags, self.rollback = Flags(), Rollback()

    @property
    def host(self) -> str:
        return f"{_tf.context.context().host_address_space()}/device:CPU:0"

    def exchange(
        self, signature: str, detail: str = ""
    ) -> contextlib.AbstractContextManager[Transport]:
        assert self.process_group is not None
        return self.process_group.exchange(signature, self.timeout, detail)

    def combine_arrays(
        self,
        name: str,
        arrays: Sequence[np.ndarray],
        rules: Sequence[Rule],
        is_gradient: bool = False,
        bytes_per_pack: int = DEFAULT_BYTES_PER_PACK,
    ) -> list[np.ndarray]:
        if self.process_group is None:
            return list(arrays)
        specs = [(array.dtype, array.shape) for array in arrays]
        plan = self._plan(name, specs, rules, is_gradient, bytes_per_pack)
        combined = self._run(plan, is_gradient, plan.join(arrays, Pack.join_arrays))
        return plan.split(combined, Pack.split_array)

    def combine(
        self,
        name: str,
        tensors: Sequence[tf.Tensor],
        rules: Sequence[Rule],
        is_gradient: bool = False,
        bytes_per_pack: int = DEFAULT_BYTES_PER_PACK,
    ) -> list[tf.Tensor]:
        if self.process_group is None:
            return list(tensors)
        if not tf.executing_eagerly() and (specs := _static_specs(tensors, rules)):
            # The graph packs a tensor in a fifth of the time that Python takes.
            plan = self._plan(name, specs, rules, is_gradient, bytes_per_pack)
            with tf.device(self.host):
                joined = plan.join(tensors, Pack.join_tensors)
                run = functools.partial(self._run, plan, is_gradient)
                combined = self.on_host(name, run, joined, [tensor.dtype for tensor in joined])
                results = plan.split(combined, Pack.split_tensor)
        else:

            def combine(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
                return self.combine_arrays(name, arrays, rules, is_gradient, bytes_per_pack)

            results = self.on_host(name, combine, tensors, [tensor.dtype for tensor in tensors])
        if not tf.executing_eagerly():
            for result, tensor, rule in zip(results, tensors, rules, strict=True):
                result.set_shape(rule.result_shape(tensor.shape))
        return results

    def _plan(
        self, name: str, specs: list[Spec], rules: Sequence[Rule], is_gradient: bool, limit: int
    ) -> Plan:
        if is_gradient and self.compression is not None:
            name += " (compressed)"
        assert self.process_group is not None
        return _cached_plan(
            name, tuple(specs), tuple(rules), limit, self.process_group.transport.call_cost
        )

    def _run(self, plan: Plan, is_gradient: bool, joined: Sequence[np.ndarray]) -> list[np.ndarray]:
        with self.exchange(plan.signature) as transport:
            return plan.run(transport, joined, self.compression if is_gradient else None)

    def on_host(
        self,
        name: str,
        function: Callable[[list[np.ndarray]], Sequence[np.ndarray]],
        tensors: Sequence[tf.Tensor],
        dtypes: Sequence[tf.DType],
    ) -> list[tf.Tensor]:
        """Calls a function that makes exchanges. In a graph such calls keep program order."""

        def call(*values: Any) -> Sequence[np.ndarray]:
            allocator.trim_if_due()
            arrays = [np.asarray(v, object if isinstance(v, bytes) else None) for v in values]
            with tf.profiler.experimental.Trace(f"tfdist {name}"):
                return function(arrays)

        if tf.executing_eagerly():
            given = [tensor._numpy() for tensor in tensors]
            unchanged = dict(zip(map(id, given), tensors, strict=True))
            with tf.device(self.host):
                return [
                    unchanged[id(array)] if id(array) in unchanged else _adopt(array, dtype)
                    for array, dtype in zip(call(*given), dtypes, strict=True)
                ]
        orders = [sequence_of(self.process_group, self.host)] if self.process_group else []
        graphs.require(orders)
        with tf.device(self.host):
            with tf.control_dependencies([order.step() for order in orders]):
                results = tf.numpy_function(call, tensors, list(dtypes), name=_op_name(name))
            with tf.control_dependencies(results[:1]):
                for order in orders:
                    order.step()
        return list(results)

    def after_freeing_results(self, copy: tf.Tensor) -> tf.Tensor:
        """Returns `copy`, made from an exchange's result, once the graph has freed that result.

        TensorFlow frees an array that came from Python only when it next calls Python. So for a
        large tensor this adds such a call, and makes the users of the tensor wait for it.
        """
        is_large = graphs.nbytes(copy) > LARGEST_SMALL_BLOCK
        if self.process_group is None or tf.executing_eagerly() or not is_large:
            return copy
        first, shape = tf.reshape(copy, [-1])[0], np.array(copy.shape, np.int64)
        # The call gives the shape, as TensorFlow would prune one that is only waited for.
        with tf.device(self.host):
            given = tf.numpy_function(lambda _: shape, [first], tf.int64, stateful=False)
        result = tf.reshape(copy, given)
        result.set_shape(copy.shape)
        return result

    def order_later_exchanges(self) -> None:
        """Makes the graph's later exchanges wait for the current control dependencies."""
        if self.process_group is not None:
            with tf.device(self.host):
                sequence_of(self.process_group, self.host).step()

    def barrier(self, name: str = "barrier") -> None:
        if self.process_group is not None:
            with self.exchange(name) as transport:
                transport.gather(np.zeros(8, np.uint8))

    def gather_bytes(self, name: str, data: bytes) -> list[bytes]:
        if self.process_group is None:
            return [data]
        with self.exchange(name) as transport:
            rows = encoding.gather_bytes(transport, np.frombuffer(data, np.uint8))
        return [row.tobytes() for row in rows]

    def gather_arrays(self, name: str, arrays: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
        """Returns every worker's arrays, whose shapes may differ, but not their dtypes."""
        if self.process_group is None:
            return [list(arrays)]
        with self.exchange(name) as transport:
            return encoding.gather_arrays(transport, arrays)

    def all_to_all_arrays(
        self, name: str, parts: Sequence[Sequence[np.ndarray]], dtypes: Sequence[np.dtype]
    ) -> list[list[np.ndarray]]:
        """Sends each worker some arrays of `dtypes`, or none, and returns those from each."""
        with self.exchange(f"{name} of {', '.join(map(str, dtypes))}") as transport:
            return encoding.all_to_all_arrays(transport, parts, dtypes)

    def gather_json(self, name: str, value: Any) -> list[Any]:
        """Returns every worker's `value`, which travels as JSON."""
        return list(map(json.loads, self.gather_bytes(name, json.dumps(value).encode())))

    def broadcast_arrays(
        self, name: str, arrays: Sequence[np.ndarray], root: int = 0
    ) -> list[np.ndarray]:
        """Returns the root's arrays, bit for bit. The others' give only the dtypes."""
        if self.process_group is None:
            return list(arrays)
        dtypes = [array.dtype for array in arrays]
        with self.exchange(
            f"{name} of {', '.join(map(str, dtypes))} from worker {root}"
        ) as transport:
            data = encoding.encode(arrays) if self.index == root else None
            return encoding.decode(encoding.broadcast_bytes(transport, data, root), dtypes)

    def all_gather_object(self, value: Any) -> list[Any]:
        rows = self.gather_bytes("all_gather_object", pickle.dumps(value))
        return [pickle.loads(row) for row in rows]

    def broadcast_object(self, value: Any, root: int) -> Any:
        if not 0 <= root < self.size:
            raise ValueError(f"root must be a worker index from 0 to {self.size - 1}, not {root}.")
        data = np.frombuffer(pickle.dumps(value) if self.index == root else b"", np.uint8)
        (data,) = self.broadcast_arrays("broadcast_object", [data], root)
        return value if self.index == root else pickle.loads(data.tobytes())

    def step(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds work that holds collectives, so that an error in it reaches the peers."""
        if self.process_group is None:
            return contextlib.nullcontext()
        return sequence_of(self.process_group, self.host).reporting()


def _static_specs(tensors: Sequence[tf.Tensor], rules: Sequence[Rule]) -> list[Spec] | None:
    """Returns None unless the trace knows every size on which the workers must agree."""
    specs = []
    for tensor, rule in zip(tensors, rules, strict=True):
        if tensor.shape.rank is None:
            return None
        shape = rule.shared_shape(tensor.shape)
        if shape.count(None) > (rule.kind == "CONCAT"):
            return None
        specs.append((np.dtype(tensor.dtype.as_numpy_dtype), shape))
    return specs


def _adopt(array: np.ndarray, dtype: tf.DType) -> tf.Tensor:
    return as_tensor(array) if array.nbytes >= 1 << 16 and array.size else tf.constant(array, dtype)


def _op_name(name: str) -> str:
    return "tfdist_" + "".join(letter if letter.isalnum() else "_" for letter in name)
