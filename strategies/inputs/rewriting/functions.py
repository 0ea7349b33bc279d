"""Takes the traced function of a tf.data stage apart, and copies parts of it into another."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from strategies.inputs import stages
from tfdist_values import _tf


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """An operation of a function in which all calls have been inlined."""

    op: tf.Operation
    inputs: tuple["Value", ...]
    controls: tuple["Node", ...]


Value = tuple[Node, int]  # One of a node's outputs.


class Body:
    """The function of a stage that has one.

    Attributes:
        nodes: Its operations, each after its inputs.
        arguments: The tensors of the element that it takes.
        captures: The tensors from outside that it uses, by the values that stand for them.
        results: The tensors that it returns.
    """

    def __init__(self, stage: Any) -> None:
        function = stage._functions()[0].function
        inputs = [(Node(tensor.op, (), ()), 0) for tensor in function.graph.inputs]
        count = len(inputs) - len(function.captured_inputs)
        self._spec = stage._input_dataset.element_spec
        self.nodes: list[Node] = []
        self.arguments = inputs[:count]
        self.captures = dict(zip(inputs[count:], function.captured_inputs, strict=True))
        self.results = self._inline(function.graph, inputs)

    def _inline(self, graph: Any, inputs: Sequence[Value]) -> list[Value]:
        values = {tensor.name: value for tensor, value in zip(graph.inputs, inputs, strict=True)}
        nodes: dict[str, Node] = {}
        for op in graph.get_operations():
            if op.outputs and op.outputs[0].name in values:
                continue
            given = tuple(values[tensor.name] for tensor in op.inputs)
            if op.type.endswith("PartitionedCall") and (called := _graph_called_by(op)):
                outputs = self._inline(called, given)
            else:
                controls = tuple(nodes[c.name] for c in op.control_inputs if c.name in nodes)
                self.nodes.append(nodes.setdefault(op.name, Node(op, given, controls)))
                outputs = [(self.nodes[-1], index) for index in range(len(op.outputs))]
            values.update(zip((tensor.name for tensor in op.outputs), outputs, strict=True))
        return [values[tensor.name] for tensor in graph.outputs]

    def leading_to(self, targets: Iterable[Node]) -> set[Node]:
        """Returns the nodes, and all the nodes and inputs from which they take values."""
        needed = set(targets)
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(source for source, _ in node.inputs)
        return needed

    def given(self, element: Any) -> dict[Value, tf.Tensor]:
        """Returns the values of the function's inputs when it is called with an element."""
        tensors = _tf.structure.to_tensor_list(self._spec, element)
        return {**self.captures, **dict(zip(self.arguments, tensors, strict=True))}

    def replay(self, wanted: set[Node], values: dict[Value, tf.Tensor]) -> None:
        """Adds some of the nodes to the current graph, and their outputs to `values`."""
        graph, added = tf.compat.v1.get_default_graph(), dict[Node, tf.Operation]()
        for node in filter(wanted.__contains__, self.nodes):
            op, definition = node.op, node.op.node_def
            for called in stages.functions_named_by(definition):
                graph._add_function_recursive(op.graph._get_function(called.name))
            with tf.control_dependencies([added[c] for c in node.controls if c in added]):
                added[node] = graph.create_op(
                    op.type,
                    [graph.capture(values[value]) for value in node.inputs],
                    [tensor.dtype for tensor in op.outputs],
                    attrs={name: v for name, v in definition.attr.items() if name != "_class"},
                )
            for index, (new, old) in enumerate(zip(added[node].outputs, op.outputs, strict=True)):
                new.set_shape(old.shape)
                values[node, index] = new


def _graph_called_by(op: tf.Operation) -> Any:
    """Returns None for a function that XLA compiles, or of which there is only the definition."""
    function = op.graph._get_function(op.get_attr("f").name)
    is_compiled = function.cached_definition.attr.get("_XlaMustCompile")
    return None if is_compiled and is_compiled.b else function.graph


def called_with(element: Any, maps: Sequence[Any]) -> Any:
    """Returns what some map stages make of one element."""
    for stage in maps:
        (wrapper,) = stage._functions()
        tensors = _tf.structure.to_tensor_list(stage._input_dataset.element_spec, element)
        results = wrapper.function(*tensors)
        element = _tf.structure.from_compatible_tensor_list(wrapper.output_structure, results)
    return element


def restored(spec: Any, tensors: Sequence[tf.Tensor]) -> Any:
    """Returns the element of type `spec` that tf.data holds as `tensors`."""
    flat = _tf.structure.get_flat_tensor_specs(spec)
    sized = [tf.ensure_shape(v, each.shape) for v, each in zip(tensors, flat, strict=True)]
    return _tf.structure.from_compatible_tensor_list(spec, sized)
