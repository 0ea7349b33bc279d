"""Lets a map that draws random numbers run on another worker for each row.

A seeded draw depends on how many came before it. So the operations that keep that count run on
every worker, for every row, and their results travel in the row's ticket. For Keras's random layers
that is only the seed. For `tf.random` it is the numbers themselves.
"""

from typing import Any

import tensorflow as tf

from strategies.inputs import stages
from strategies.inputs.rewriting.functions import Body, Node, restored
from strategies.inputs.stages import Effect
from tfdist_values import _tf


def is_repeatable(stage: Any) -> bool:
    """Whether one device calls a map's function for one element after another."""
    if stages.kind(stage) != "ParallelMap" or _tf.config.is_op_determinism_enabled():
        return True
    return int(stage._num_parallel_calls) == 1


class Draws:
    """A map's function in two parts: that which moves state on, and the rest.

    Attributes:
        is_separable: Whether the first part can run without the element.
        variables: The handle and dtype of each variable in which it keeps a count.
    """

    def __init__(self, stage: Any) -> None:
        self._spec, self._body = stage.element_spec, Body(stage)
        body = self._body
        effects = {n: set(map(stages.effect_of, stages.nodes_of(n.op))) for n in body.nodes}
        written = {h for n in body.nodes if Effect.WRITE in effects[n] for h in _handles(n)}
        self._stateful = {
            node
            for node in body.nodes
            if written & _handles(node) or (Effect.SEEDED in effects[node] and is_repeatable(stage))
        }
        self._first = body.leading_to(self._stateful)
        used = [v for node in body.nodes if node not in self._stateful for v in node.inputs]
        self._passed = [v for v in dict.fromkeys(used + body.results) if v[0] in self._stateful]
        self.is_separable = not (
            any(node in self._first for node, _ in body.arguments)
            or any(Effect.PYTHON in effects.get(node, ()) for node in self._first)
            or not all(n.op.outputs[i].dtype.is_numpy_compatible for n, i in self._passed)
        )
        counts = {
            node.inputs[0]: node.op.outputs[0].dtype
            for node in body.nodes
            if node in self._stateful and node.op.type in ("ReadVariableOp", "RngReadAndSkip")
        }
        self.variables = [
            (body.captures[handle], dtype)
            for handle, dtype in counts.items()
            if handle in body.captures and dtype.is_integer
        ]

    def __bool__(self) -> bool:
        return bool(self._stateful)

    def draw(self) -> tuple[tf.Tensor, ...]:
        """Moves the state on by one call, and returns what the rest of that call needs."""
        values = dict(self._body.captures)
        self._body.replay(self._first, values)
        return tuple(values[value] for value in self._passed)

    def finish(self, element: Any, drawn: tuple[tf.Tensor, ...]) -> Any:
        values = self._body.given(element) | dict(zip(self._passed, drawn, strict=True))
        self._body.replay(set(self._body.nodes) - self._stateful, values)
        return restored(self._spec, [values[value] for value in self._body.results])


def _handles(node: Node) -> set[Any]:
    pairs = zip(node.inputs, node.op.inputs, strict=True)
    return {value for value, tensor in pairs if tensor.dtype == tf.resource}


def reseeded(stage: Any, worker: int) -> Any:
    """Returns a map like `stage` whose seeded random operations draw this worker's own numbers.

    Workers that are seeded alike would otherwise give different rows the same noise.
    """
    if worker == 0 or Effect.SEEDED not in stages.effects(stage):
        return stage
    function = stage._functions()[0].function
    definition = function.graph.as_graph_def()
    library = definition.library.function
    nodes = [*definition.node, *(node for each in library for node in each.node_def)]
    for node in nodes:
        if stages.effect_of(node) is Effect.SEEDED:
            node.attr["seed2"].i ^= worker << 32
    # A changed function cannot keep the name of the one that TensorFlow already knows.
    suffix, context = f"_worker_{worker}", _tf.context.context()
    for called in [name for node in nodes for name in stages.functions_named_by(node)]:
        called.name += suffix
    for each in library:
        each.signature.name += suffix
        if not context.has_function(each.signature.name):
            context.add_function_def(each)
    del definition.library.gradient[:], definition.library.registered_gradients[:]

    def call(*arguments: Any) -> Any:
        spec = stage._input_dataset.element_spec
        tensors = _tf.structure.to_tensor_list(spec, stages.element_of(spec, arguments))
        pairs = zip(function.graph.inputs, [*tensors, *function.captured_inputs], strict=True)
        given = {inner.name: tf.identity(outer) for inner, outer in pairs}
        names = [tensor.name for tensor in function.graph.outputs]
        results = tf.graph_util.import_graph_def(definition, given, names)
        return restored(stage.element_spec, results)

    return stage._input_dataset.map(call, getattr(stage, "_num_parallel_calls", None))
