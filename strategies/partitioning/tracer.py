"""Sees each operation that a step adds to its graph, and keeps it on the replica's rows if it can.

Such an operation is added twice. One works on the placeholders, so that the step sees the shapes
of the whole batch, and is pruned. The other works on the local tensors, and is what runs.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from strategies.partitioning import linearity, routing, rules, sizes, tape
from strategies.partitioning.effects import Changes, Effects
from strategies.partitioning.global_tensor import GlobalTensor
from strategies.partitioning.plan import Plan
from strategies.partitioning.random import slices
from strategies.partitioning.replicated import UNREPEATABLE, ReplicatedOperations
from strategies.partitioning.sharded import Create, ShardedOperations
from strategies.partitioning.view import GlobalView, Scope
from strategies.runtime.graphs import Rewired
from strategies.runtime.patching import Wrapper, setting

_WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
_MAY_SPLIT = frozenset((*rules.RULES, *linearity.OPERATIONS, *sizes.OPERATIONS, *sizes.SHAPES))
_MAY_SPLIT |= routing.OPERATIONS


class _Thread(threading.local):
    tracer: "_Tracer | None" = None


_thread = _Thread()


@contextlib.contextmanager
def tracing(view: GlobalView, changes: Changes) -> Iterator[None]:
    """Takes over the creation of this thread's operations, if the view has a graph."""
    with setting(_thread, tracer=None if view.graph is None else _Tracer(view, changes)):
        yield


def create_op(
    original: Wrapper,
    graph: tf.Graph,
    op_type: str,
    inputs: Sequence[tf.Tensor],
    dtypes: Any = None,
    input_types: Any = None,
    name: str | None = None,
    attrs: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Wraps the method with which the graph of any function adds an operation."""
    names = iter([name])

    def create(tensors: Sequence[tf.Tensor]) -> tf.Operation:
        own_name = next(names, None)
        return original(
            graph, op_type, tensors, dtypes, input_types, own_name, attrs, *args, **kwargs
        )

    tracer = _thread.tracer
    return create(inputs) if tracer is None else tracer.add(graph, op_type, inputs, attrs, create)


class _Tracer:
    """Decides, for one replica and one trace, how each operation runs."""

    def __init__(self, view: GlobalView, changes: Changes) -> None:
        self._view, self._effects = view, Effects(view, changes)
        self._sharded, self._routing = ShardedOperations(view), routing.Routing(view)
        self._replicated = ReplicatedOperations(view, self._sharded)

    def add(
        self, graph: Any, op_type: str, inputs: Sequence[tf.Tensor], attrs: Any, create: Create
    ) -> Any:
        """Adds an operation to the step's graph or to one inside it."""
        view = self._view
        if view.scope is not Scope.INTERNAL and slices.is_draw(op_type):
            create = functools.partial(self._draw, create)
        if graph is not view.graph:  # All that a branch or a loop takes from outside is whole.
            return create(inputs)
        create = functools.partial(self._in_order, create)
        once = functools.partial(self._effects.once, op_type, attrs=attrs or {}, create=create)
        if not view.lazy:
            return once(inputs) if view.scope is Scope.GLOBAL else create(inputs)
        if view.deferred is not None and self._may_see_weights(op_type, inputs):
            view.run_deferred()
        if op := view.weights.on_handle(op_type, inputs, create, view.scope is Scope.GLOBAL):
            return op
        if view.scope is not Scope.GLOBAL:
            return create([self._leaked(tensor, op_type) for tensor in inputs])
        view.check_reverse_mode(inputs)
        with view.internal():
            op = self._on_local_tensors(op_type, list(inputs), create)
            return op or self._replicated.add(op_type, list(inputs), once)

    def _on_local_tensors(self, op_type: str, inputs: list[tf.Tensor], create: Create) -> Any:
        """Adds an operation that needs no whole inputs, or else returns None."""
        view, sharded = self._view, self._sharded
        parts = [part for part in map(view.summed.find, inputs) if part is not None]
        if parts and op_type in ("ReadVariableOp", *_WRITES):
            return self._on_summed_variable(op_type, parts[0], inputs, create)
        view.summed.make_whole(parts)
        if op_type == "IdentityN" and "IdentityN" in view.graph._gradient_override_map:
            return tape.split_custom_gradient(view, create(inputs))
        if op := view.weights.on_shards(op_type, inputs, create):
            return op
        if op := sharded.stateful(op_type, inputs, create):
            return op
        has_placeholders = op_type in _MAY_SPLIT and any(map(view.is_placeholder, inputs))
        if has_placeholders or sharded.is_worth_sharding(op_type, inputs):
            op = create(inputs)
            if sharded.on_sizes(op) or self._routing.place(op):
                return op
            if sharded.on_rows(op, create) or sharded.on_sums(op, create):
                return op
        return None

    def _on_summed_variable(
        self, op_type: str, part: tf.Variable, inputs: list[tf.Tensor], create: Create
    ) -> tf.Operation:
        view = self._view
        if op_type == "ReadVariableOp":
            op = create(inputs)
            view.place(op.outputs[0], view.summed.read(part, op.outputs[0]))
        else:
            op = create([inputs[0], view.partial(inputs[1], op_type)])
            view.summed.wrote(part)
        return op

    def _draw(self, create: Create, inputs: Sequence[tf.Tensor]) -> Any:
        """Adds a random operation that yields the numbers of one device."""
        view, op = self._view, create(inputs)
        with view.internal():
            is_on_own_rows = view.region is not None and not view.draws_apart()
            if is_on_own_rows and op.type != slices.KEY_FROM_SEED:
                return Rewired(op, outputs=[self._draw_in_region(op)])
            if not view.compiled or op._is_stateful:
                return op
            outputs = slices.with_xla(op, inputs)
        for output, plain in zip(outputs, op.outputs, strict=True):
            output.set_shape(plain.shape)
        return Rewired(op, outputs=outputs)

    def _draw_in_region(self, op: tf.Operation) -> tf.Tensor:
        view, region = self._view, self._view.region
        by_row = view.draws_by_row and view.is_top_level() and slices.can_slice(op, view.compiled)
        shape = sizes.of_tensor(op.inputs[0]) if by_row else None
        if region is None or shape is None or not shape.size:
            view.retrace(Plan.SPLIT_OPERATIONS, f"the random numbers of {view.piece}")
        size = shape[0].value
        start, _ = region.bounds(region.whole_length(size))
        return slices.rows_of(op, list(shape), start, size, view.compiled)

    def _in_order(self, create: Create, inputs: Sequence[tf.Tensor]) -> tf.Operation:
        op = create(inputs)
        if self._view.lazy and op.graph._control_dependencies_stack:
            self._redirect_control_inputs(op)
        self._effects.order(op)
        return op

    def _redirect_control_inputs(self, op: tf.Operation) -> None:
        """Makes an operation wait for local tensors, where it would wait for their placeholders."""
        view, controls = self._view, op.control_inputs
        if not any(c.outputs and view.is_placeholder(c.outputs[0]) for c in controls):
            return
        op._remove_all_control_inputs()
        for control in controls:
            if not control.outputs or not view.is_placeholder(control.outputs[0]):
                op._add_control_input(control)
            elif isinstance(value := view.find(control.outputs[0]), GlobalTensor):
                op._add_control_input(value.local.op)

    def _may_see_weights(self, op_type: str, inputs: Sequence[tf.Tensor]) -> bool:
        handles = (tensor for tensor in inputs if tensor.dtype == tf.resource)
        return op_type in UNREPEATABLE or any(self._view.summed.find(h) is None for h in handles)

    def _leaked(self, tensor: tf.Tensor, op_type: str) -> tf.Tensor:
        """Replaces a placeholder that local code, or a branch's gradient, holds in its closure."""
        view = self._view
        if not view.is_placeholder(tensor):
            return tensor
        return (view.whole if view.region is None else view.shared)(tensor, op_type)
