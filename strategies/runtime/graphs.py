"""Helpers for the graph that is being traced, and marks on it that `patches.py` acts on."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Protocol

import tensorflow as tf

from tfdist_values import _tf

GUARDS = "_tfdist_guards"
ON_CALL = "_tfdist_on_call"


class Rewired:
    """An operation as its caller is to see it: with other `inputs` or `outputs`."""

    def __init__(self, op: Any, **tensors: Sequence[tf.Tensor]) -> None:
        vars(self).update(tensors, _op=op)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)


class Guard(Protocol):
    def guarding(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds each execution of a function that this object has put operations in."""


# Called before any function executes, with or without collectives.
before_execution: "weakref.WeakSet[Any]" = weakref.WeakSet()
# Called with the captured tensors of a function that has no collectives, before it executes.
before_local_call: set[Callable[[Sequence[tf.Tensor]], None]] = set()


def _enclosing_graphs() -> Iterator[Any]:
    graph = tf.compat.v1.get_default_graph()
    while graph is not None and graph.building_function:
        yield graph
        graph = getattr(graph, "outer_graph", None)


def _mark(attribute: str, members: Iterable[Any]) -> None:
    for graph in _enclosing_graphs():
        setattr(graph, attribute, getattr(graph, attribute, {}) | dict.fromkeys(members))


def require(guards: Collection[Guard] = ()) -> None:
    """Marks the functions being traced: they run under `guards`, and under XLA only in parts.

    The rest of each is traced as an ordinary function, whose control flow may span devices.
    """
    _mark(GUARDS, guards)
    graph = tf.compat.v1.get_default_graph()
    while graph is not None:
        if _tf.control_flow_util.GetContainingXLAContext(graph._get_control_flow_context()):
            graph._set_control_flow_context(None)
        if hasattr(graph, "_forward_graph") and not isinstance(graph.capture, functools.partial):
            graph.capture = functools.partial(_capture_by_way_of, graph.outer_graph, graph.capture)
        graph = getattr(graph, "outer_graph", None)


def _capture_by_way_of(outer: Any, capture: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """The gradient of a loop or branch can only take resources from the graph just outside it."""
    if isinstance(tensor, _tf.ops.EagerTensor) and tensor.dtype == tf.resource:
        tensor = outer.capture(tensor)
    return capture(tensor, *args, **kwargs)


def on_each_call(callback: Callable[[Any], None]) -> None:
    """Calls `callback` with any function that is now being traced, whenever that is called."""
    _mark(ON_CALL, [callback])


def function_graph() -> Any:
    """The graph of the function being traced, outside its branches and loops."""
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph


@contextlib.contextmanager
def not_colocated(device: str) -> Iterator[None]:
    """Lifts any `colocate_with` of the caller's, which would keep operations off the host."""
    graph = tf.compat.v1.get_default_graph()
    with contextlib.ExitStack() as stack:
        if graph._colocation_stack:
            stack.enter_context(graph.colocate_with(None, ignore_existing=True))
            stack.enter_context(tf.device(device))
        yield


@contextlib.contextmanager
def at_top_level(graph: tf.Graph, device: str) -> Iterator[None]:
    """Adds operations to `graph` and on `device`, whatever branch or colocation is in force."""
    # A FuncGraph's own `as_default` swaps state that the replicas' threads share.
    with tf.Graph.as_default(graph), graph.colocate_with(None, True), tf.device(device):
        yield


def in_control_flow() -> bool:
    return not tf.executing_eagerly() and function_graph() is not tf.compat.v1.get_default_graph()


def writes_since(graph: Any, count: int) -> list[tf.Operation]:
    """The operations after the first `count` that may write a variable."""
    since = graph.get_operations()[count:]
    return [op for op in since if op._is_stateful and op.type != "ReadVariableOp"]


def may_have_effect(op: tf.Operation) -> bool:
    """Whether `op` is stateful or takes a resource, so that TensorFlow may keep it in order."""
    return op._is_stateful or any(tensor.dtype is tf.resource for tensor in op.inputs)


def nbytes(value: Any) -> int:
    """The size of a tensor or variable, or 0 if its shape is not known."""
    return (tf.TensorShape(value.shape).num_elements() or 0) * tf.as_dtype(value.dtype).size


def needs(op: tf.Operation) -> list[tf.Operation]:
    """The operations that `op` has an edge from."""
    return [*(tensor.op for tensor in op.inputs), *op.control_inputs]


def producers(values: Sequence[Any], graph: tf.Graph) -> list[tf.Operation]:
    """Returns the operations of a graph that yield values, but none from outside that graph."""
    tensors = tf.nest.flatten(values, expand_composites=True)
    return [t.op for t in tensors if tf.is_symbolic_tensor(t) and t.graph is graph]


def add_ancestors(known: set[tf.Operation], ops: Iterable[tf.Operation]) -> list[tf.Operation]:
    """Adds `ops` and all that they wait for to `known`. Returns those that were new."""
    new, stack = [], list(ops)
    while stack:
        if (op := stack.pop()) not in known:
            known.add(op)
            new.append(op)
            stack += needs(op)
    return new


def has_guard(guard: Guard) -> bool:
    return guard in getattr(tf.compat.v1.get_default_graph(), GUARDS, ())


def plain_variable(value: Any, device: str, name: str) -> tf.Variable:
    """Returns a variable for the library's own use, unseen by any scope or function."""
    with tf.init_scope(), tf.device(device):
        variable = _tf.resource_variable_ops.ResourceVariable(value, trainable=False, name=name)
    # Each replica makes its own writes to it. A user's plain variable is written once for all.
    variable.handle._tfdist_component = True
    return variable
