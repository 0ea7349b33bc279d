"""Honours `jit_compile=True` in a function that exchanges values, which XLA cannot compile whole.

Each replica's operations between two exchanges move into a compiled function of their own. Reads
and writes of variables, loops and branches stay outside. TensorFlow's auto-clustering would do
the like, but fails on any CPU device other than the first of a lone worker.
"""

import collections
import contextlib
import functools
import graphlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from strategies.runtime.graphs import add_ancestors, needs
from tfdist_values import _tf

_IN_PARTS = "_tfdist_in_parts"
_SPANS = "_tfdist_spans"
_SKIPPED = "_tfdist_skipped"
_LEAST_OPERATIONS = 8  # Fewer run faster than a call of XLA.
_OPAQUE = (tf.resource, tf.string, tf.variant)


@functools.cache
def is_available() -> bool:
    """Returns whether XLA compiles for this process's GPUs. It does not for a plug-in's."""
    for gpu in tf.config.list_logical_devices("GPU")[:1]:
        try:
            with tf.init_scope(), tf.device(gpu.name):
                tf.function(tf.negative, jit_compile=True, autograph=False)(tf.constant(0.0))
        except tf.errors.OpError:
            return False
    return True


def note_replica(graph: tf.Graph, replica: int | None) -> None:
    """Says which local replica, if any, adds the graph's next operations."""
    setattr(graph, _SPANS, [*getattr(graph, _SPANS, ()), (graph.num_operations(), replica)])


@contextlib.contextmanager
def left_alone() -> Iterator[None]:
    """Keeps the operations that this replica traces meanwhile out of all parts."""
    graph = tf.compat.v1.get_default_graph()
    start, replica = graph.num_operations(), _spans(graph)[-1][1]
    yield
    if graph.building_function:
        skipped = replica, range(start, graph.num_operations())
        setattr(graph, _SKIPPED, [*getattr(graph, _SKIPPED, ()), skipped])


def _spans(graph: tf.Graph) -> list[tuple[int, int | None]]:
    """Returns where each run of one replica's operations starts, and which replica's it is."""
    return getattr(graph, _SPANS, [(0, 0)])


def in_parts(function: Any) -> Any:
    """Returns a concrete function or, if it has `jit_compile`, a copy that compiles in parts."""
    flag = function._attrs.get("_XlaMustCompile")
    if flag is None or not flag.b:
        return function
    if not hasattr(function, _IN_PARTS):
        graph = function.graph
        for members in _by_replica(graph):
            for part in _parts(graph, members):
                _compile(graph, part)
        dropped = ("_XlaMustCompile", "_noinline")
        attributes = {name: v for name, v in function._attrs.items() if name not in dropped}
        duplicate = type(function).from_func_graph(graph, function.function_type, attributes)
        setattr(function, _IN_PARTS, duplicate)
    return getattr(function, _IN_PARTS)


def _by_replica(graph: Any) -> Iterator[set[tf.Operation]]:
    """Yields what XLA can compile of each replica's operations on its own device.

    The graph does not show that replicas wait for each other, so a part that held operations of
    two, or of one and of the code around them, could wait for itself.
    """
    operations = graph.get_operations()
    results = {tensor.op for tensor in graph.outputs}
    kept: dict[int | None, set[tf.Operation]] = collections.defaultdict(results.copy)
    for replica, positions in getattr(graph, _SKIPPED, ()):
        kept[replica].update(operations[position] for position in positions)
    spans = _spans(graph)
    ends = [start for start, _ in spans[1:]] + [len(operations)]
    for (start, replica), end in zip(spans, ends, strict=True):
        own = [op for op in operations[start:end] if op not in kept[replica] and _is_compilable(op)]
        if replica is not None and own:
            ((device, _),) = collections.Counter(op.device for op in own).most_common(1)
            yield {op for op in own if op.device == device}


def _is_compilable(op: tf.Operation) -> bool:
    is_opaque = any(tensor.dtype in _OPAQUE for tensor in (*op.inputs, *op.outputs))
    return bool(op.inputs) and not is_opaque and not op._is_stateful and _has_kernel(op.type)


@functools.cache
def _has_kernel(op_type: str) -> bool:
    _register_kernels()
    if op_type in ("PartitionedCall", "StatelessCase", "StatelessIf", "StatelessWhile"):
        return False
    kernels = _tf.kernels.get_registered_kernels_for_op(op_type).kernel
    return any(kernel.device_type == "XLA_CPU_JIT" for kernel in kernels)


@functools.cache
def _register_kernels() -> None:
    """XLA lists its kernels when it first runs."""
    with tf.init_scope():
        tf.function(tf.negative, jit_compile=True, autograph=False)(tf.constant(0.0))


def _running(graph: Any) -> list[tf.Operation]:
    """The operations that the function's results need, each after its inputs."""
    running = add_ancestors(set(), [*(t.op for t in graph.outputs), *graph.control_outputs])
    return list(graphlib.TopologicalSorter({op: needs(op) for op in running}).static_order())


def _parts(graph: Any, members: set[tf.Operation]) -> list[list[tf.Operation]]:
    """Groups the members by how often a path to them has left the members and come back."""
    depth: dict[tf.Operation, int] = {}
    parts = collections.defaultdict(list)
    for op in _running(graph):
        leaves = op not in members
        depth[op] = max((depth[n] + (leaves and n in members) for n in needs(op)), default=0)
        if not leaves:
            parts[depth[op]].append(op)
    return [part for part in parts.values() if len(part) >= _LEAST_OPERATIONS]


def _compile(graph: Any, part: Sequence[tf.Operation]) -> None:
    """Makes the users of a part's results take them from a compiled copy."""
    inside = set(part)
    users = [op for op in _running(graph) if op not in inside]
    given = {id(t): t for op in part for t in op.inputs if t.op not in inside}
    constants = list(dict.fromkeys(t.op for t in given.values() if t.op.type == "Const"))
    inputs = [tensor for tensor in given.values() if tensor.op.type != "Const"]
    outputs = {id(t): t for op in users for t in op.inputs if t.op in inside}

    def compiled_part(*arguments: tf.Tensor) -> list[tf.Tensor]:
        copies = dict(zip(map(id, inputs), arguments, strict=True))
        for op in (*constants, *part):
            attrs = {name: value for name, value in op.node_def.attr.items() if name[0] != "_"}
            copy = tf.compat.v1.get_default_graph()._create_op_internal(
                op.type, [copies[id(tensor)] for tensor in op.inputs], attrs=attrs
            )
            copies.update(zip(map(id, op.outputs), copy.outputs, strict=True))
        return [copies[key] for key in outputs]

    if not outputs:
        return
    before = [c for op in (*constants, *part) for c in op.control_inputs if c not in inside]
    function = tf.function(compiled_part, jit_compile=True, autograph=False)
    with graph.as_default(), _tf.record.stop_recording():
        concrete = function.get_concrete_function(
            *(tf.TensorSpec(t.shape, t.dtype) for t in inputs)
        )
        with graph.device(None), graph.device(part[0].device), graph.control_dependencies(before):
            results = dict(zip(outputs, concrete(*inputs), strict=True))
    call = next(iter(results.values())).op
    for op in users:
        for position, tensor in enumerate(list(op.inputs)):
            if id(tensor) in results:
                op._update_input(position, results[id(tensor)])
        if inside.intersection(controls := op.control_inputs):
            op._remove_all_control_inputs()
            op._add_control_inputs({call if c in inside else c for c in controls})
