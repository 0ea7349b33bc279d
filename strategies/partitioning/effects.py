"""State that a worker's replicas share, which a step must change once and not once for each.

That is Python's, and every variable, table or iterator that was made outside the strategy's scope.
The replicas are traced one after another into one graph. The first adds the operations on such
state, and the others take its results.
"""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from strategies.partitioning.view import GlobalView
from strategies.replicas.gradients import is_recorded

_ON_THE_PROCESS = ("EagerPyFunc", "PrintV2", "PyFunc")
_READS = ("LookupTableFindV2", "ReadVariableOp", "ResourceGather", "ResourceGatherNd")


class WithOutputs:
    """An operation, with other tensors in the place of its outputs."""

    def __init__(self, op: tf.Operation, outputs: list[tf.Tensor]) -> None:
        self._op, self.outputs = op, outputs

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)


class Effects:
    """One replica's operations on shared state, in one trace."""

    def __init__(self, view: GlobalView) -> None:
        self._view, self._is_first = view, view.replica.index == 0
        if self._is_first:
            view.graph._tfdist_effects = {}
        self._firsts: dict[tuple[Hashable, int], tf.Operation] = view.graph._tfdist_effects
        self._counts: collections.Counter[Hashable] = collections.Counter()

    def once(self, op_type: str, inputs: Sequence[tf.Tensor], create: Callable[..., Any]) -> Any:
        """Adds an operation whose inputs are alike on all replicas."""
        state = self._changed_by(op_type, inputs)
        if state is None:
            return create(inputs)
        key = (state, self._counts[state])
        if self._is_first:
            self._firsts[key] = create(inputs)
        first = self._firsts.get(key)
        if first is None or first.type != op_type:
            raise RuntimeError(
                f"The replicas' steps differ: only some of them have this {op_type}. A step must "
                "not depend on how often Python has called it."
            )
        self._counts[state] += 1
        if self._is_first:
            return first
        with self._view.internal():
            outputs = list(map(tf.identity, first.outputs))
            return WithOutputs(first, outputs) if outputs else tf.no_op()

    def order(self, op: tf.Operation) -> None:
        """Puts a later replica's read between the same two writes as the first replica's."""
        for tensor in op.inputs if self._firsts and not self._is_first else ():
            count = self._counts.get(id(tensor), 0)
            if earlier := self._firsts.get((id(tensor), count - 1)):
                op._add_control_input(earlier)
            if later := self._firsts.get((id(tensor), count)):
                later._add_control_input(op)

    def _changed_by(self, op_type: str, inputs: Sequence[tf.Tensor]) -> Hashable | None:
        """What the operation may change, if the replicas share that."""
        if op_type in _ON_THE_PROCESS:
            # Each run of a `tf.py_function` keeps the tape for just one gradient.
            is_taped = op_type == "EagerPyFunc" and any(map(is_recorded, inputs))
            return None if is_taped else op_type
        handles = [tensor for tensor in inputs if tensor.dtype == tf.resource]
        if not handles or op_type in _READS or not all(map(_is_shared, handles)):
            return None
        definition = self._view.graph.op_def_for_type(op_type)
        return id(handles[0]) if definition.is_stateful and not calls(definition) else None


def calls(definition: Any) -> bool:
    """Whether operations of a type run functions, as branches and loops do."""
    return any(attr.type in ("func", "list(func)") for attr in definition.attr)


def _is_shared(handle: Any) -> bool:
    """Follows the captures of a loop's body too, such as that of `steps_per_execution`."""
    while tf.is_symbolic_tensor(handle):
        captures = getattr(handle.graph, "captures", ())
        handle = next((outer for outer, inner in captures if inner is handle), None)
    return handle is not None and not hasattr(handle, "_tfdist_component")
