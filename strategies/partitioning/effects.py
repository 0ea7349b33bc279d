"""Changes state that a worker's replicas share once, and not once for each replica.

Such state is Python's, and every variable, table or iterator that was made outside the strategy's
scope. The replicas are traced one after another into one graph. The first adds the operations on
shared state, and the others take its results.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from strategies.partitioning.view import GlobalView
from strategies.replicas.gradients import is_recorded
from strategies.runtime.graphs import Rewired
from tfdist_values import _tf

_ON_THE_PROCESS = ("EagerPyFunc", "PrintV2", "PyFunc")
_READS = ("LookupTableFindV2", "ReadVariableOp", "ResourceGather", "ResourceGatherNd")

_Create = Callable[[Sequence[tf.Tensor]], tf.Operation]


@dataclasses.dataclass
class Change:
    """An operation of the first replica on shared state, and a variable's value before it."""

    op: tf.Operation
    before: tf.Tensor | None = None


# By the state, and by the number of changes to it that came before.
Changes = dict[tuple[Hashable, int], Change]


class Effects:
    """One replica's operations on shared state, in one trace.

    Args:
        view: That of the replica.
        changes: What the first replica has done. All replicas of the trace share it.
    """

    def __init__(self, view: GlobalView, changes: Changes) -> None:
        self._view, self._is_first, self._changes = view, view.replica.index == 0, changes
        self._counts: collections.Counter[Hashable] = collections.Counter()

    def once(self, op_type: str, inputs: Sequence[tf.Tensor], attrs: Any, create: _Create) -> Any:
        """Adds an operation whose inputs are the same on all replicas."""
        if len(self._view.replica.communicator.devices) == 1:
            return create(inputs)
        if calls_functions(self._view.graph.op_def_for_type(op_type)):
            return self._with_own_copies(op_type, list(inputs), attrs, create)
        state = self._changed_by(op_type, inputs)
        if state is None:
            return create(inputs)
        if self._is_first:
            return self._note(state, Change(create(inputs))).op
        first = self._next_change(state, op_type).op
        with self._view.internal():
            outputs = list(map(tf.identity, first.outputs))
            return Rewired(first, outputs=outputs) if outputs else tf.no_op()

    def order(self, op: tf.Operation) -> None:
        """Puts a later replica's read between the same two writes as the first replica's."""
        for tensor in op.inputs if self._changes and not self._is_first else ():
            count = self._counts.get(id(tensor), 0)
            if earlier := self._changes.get((id(tensor), count - 1)):
                op._add_control_input(earlier.op)
            if later := self._changes.get((id(tensor), count)):
                later.op._add_control_input(op)

    def _with_own_copies(
        self, op_type: str, inputs: list[tf.Tensor], attrs: Any, create: _Create
    ) -> tf.Operation:
        """Adds a branch or a loop. Every replica must run it, so later ones write to copies."""
        written = {i: _stored(inputs[i]) for i in self._written_by_functions(inputs, attrs)}
        variables = {i: stored for i, stored in written.items() if stored is not None}
        with self._view.internal(), _tf.record.stop_recording():
            if self._is_first:
                values = {i: _read(inputs[i], *stored) for i, stored in variables.items()}
            for index in () if self._is_first else variables:
                before = self._next_change(id(inputs[index]), op_type).before
                inputs[index] = _scratch_variable(inputs[index], before)
        op = create(inputs)
        for index in variables if self._is_first else ():
            self._note(id(inputs[index]), Change(op, values[index]))
        return op

    def _written_by_functions(self, inputs: Sequence[tf.Tensor], attrs: Any) -> list[int]:
        """Returns the positions of the shared handles that a called function may write to."""
        shared = [i for i, t in enumerate(inputs) if t.dtype == tf.resource and _is_shared(t)]
        called = [f for value in attrs.values() for f in (value.func, *value.list.func) if f.name]
        written = set()
        for function in called if shared else ():
            graph = getattr(self._view.graph._get_function(function.name), "graph", None)
            if graph is not None:
                first = len(inputs) - len(graph.inputs)  # A branch's condition comes before these.
                utils = _tf.auto_control_deps.utils
                read_only = utils.get_read_only_resource_input_indices_graph(graph)
                written |= {i for i in shared if i - first not in read_only}
        return sorted(written)

    def _note(self, state: Hashable, change: Change) -> Change:
        self._changes[state, self._counts[state]] = change
        self._counts[state] += 1
        return change

    def _next_change(self, state: Hashable, op_type: str) -> Change:
        change = self._changes.get((state, self._counts[state]))
        if change is None or change.op.type != op_type:
            raise RuntimeError(
                f"The replicas' steps differ: only some of them have this {op_type}. A step must "
                "not depend on how often Python has called it."
            )
        self._counts[state] += 1
        return change

    def _changed_by(self, op_type: str, inputs: Sequence[tf.Tensor]) -> Hashable | None:
        """Returns what the operation may change, if the replicas share that."""
        if op_type in _ON_THE_PROCESS:
            # Each run of a `tf.py_function` keeps the tape for just one gradient.
            is_taped = op_type == "EagerPyFunc" and any(map(is_recorded, inputs))
            return None if is_taped else op_type
        handles = [tensor for tensor in inputs if tensor.dtype == tf.resource]
        if not handles or op_type in _READS or not all(map(_is_shared, handles)):
            return None
        return id(handles[0]) if self._view.graph.op_def_for_type(op_type).is_stateful else None


def calls_functions(definition: Any) -> bool:
    """Returns whether operations with this definition run functions, as branches and loops do."""
    return any(attr.type in ("func", "list(func)") for attr in definition.attr)


def _is_shared(handle: Any) -> bool:
    """Follows a handle out through all enclosing functions, to see where it was made."""
    while tf.is_symbolic_tensor(handle):
        captures = getattr(handle.graph, "captures", ())
        handle = next((outer for outer, inner in captures if inner is handle), None)
    return handle is not None and not hasattr(handle, "_tfdist_component")


def _stored(handle: tf.Tensor) -> tuple[tf.DType, tf.TensorShape] | None:
    """Returns the dtype and shape of a variable, or None for another kind of resource."""
    found = _tf.resource_variable_ops.get_eager_safe_handle_data(handle).shape_and_type
    if len(found) != 1 or found[0].dtype == tf.variant:
        return None
    return tf.as_dtype(found[0].dtype), tf.TensorShape(found[0].shape)


def _read(handle: tf.Tensor, dtype: tf.DType, shape: tf.TensorShape) -> tf.Tensor:
    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
    value.set_shape(shape)
    return value


def _scratch_variable(like: tf.Tensor, value: Any) -> tf.Tensor:
    """Returns the handle of a variable that starts at `value`, and lasts for one step."""
    name = _tf.context.anonymous_name()
    handle = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=value.shape, shared_name=name)
    _tf.handle_data_util.copy_handle_data(like, handle)
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return handle
