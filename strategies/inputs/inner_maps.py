"""Turns `interleave(lambda name: reader(name).map(f))` into `interleave(reader).map(f)`.

The two give the same elements, but only in the second can `f` be left to each record's worker.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from strategies.inputs import stages
from tfdist_values import _tf

_MAP_OPS = ("MapDataset", "ParallelMapDatasetV2")
_STATE = "_tfdist_hoisted"


def hoisted(stage: Any) -> list[Any]:
    """Returns a stage without the maps that end its function and one for them, or itself."""
    if stages.kind(stage) not in stages.INTERLEAVES | {"FlatMap"}:
        return [stage]
    if _STATE not in vars(stage):  # Later stages keep their state only while these stay the same.
        vars(stage)[_STATE] = _split(stage)
    return vars(stage)[_STATE] or [stage]


def _split(stage: Any) -> list[Any]:
    graph = stage._functions()[0].function.graph
    source, parallel = graph.outputs[0].op, False
    maps: list[tuple[Any, list[Any]]] = []
    while source.type == "Identity":
        source = source.inputs[0].op
    while source.type in _MAP_OPS and (arguments := _arguments(source)) is not None:
        maps.insert(0, (graph._get_function(source.get_attr("f").name), arguments))
        parallel, source = source.type != "MapDataset", source.inputs[0].op
    if not maps or not {"output_types", "output_shapes"} <= set(source.node_def.attr):
        return []
    types, shapes = source.get_attr("output_types"), source.get_attr("output_shapes")
    if tf.variant in types:
        return []
    records = tuple(map(tf.TensorSpec, map(tf.TensorShape, shapes), types))
    names, spec = stage._input_dataset, stage.element_spec

    def read(*element: Any) -> tf.data.Dataset:
        given = stages.element_of(names.element_spec, element)
        inputs = [
            *_tf.structure.to_tensor_list(names.element_spec, given),
            *graph.external_captures,
        ]
        return tf.data.experimental.from_variant(_imported(source, inputs), records)

    def parse(*tensors: tf.Tensor) -> Any:
        for function, arguments in maps:
            tensors = function.call_flat(*tensors, *map(tf.convert_to_tensor, arguments))
        flat = _tf.structure.get_flat_tensor_specs(spec)
        sized = [tf.ensure_shape(v, each.shape) for v, each in zip(tensors, flat, strict=True)]
        return _tf.structure.from_compatible_tensor_list(spec, sized)

    if stages.kind(stage) == "FlatMap":
        reader = names.flat_map(read)
    else:
        calls = getattr(stage, "_num_parallel_calls", stage._cycle_length)
        calls = calls if stages.kind(stage) == "ParallelInterleave" else None
        reader = names.interleave(read, stage._cycle_length, stage._block_length, calls)
        parallel = parallel or calls is not None
    return [reader, reader.map(parse, tf.data.AUTOTUNE if parallel else None)]


def _arguments(op: tf.Operation) -> list[Any] | None:
    """Returns the values that a map's function captures, or None if they depend on the file."""
    outside = {inner.ref(): outer for outer, inner in op.graph.captures}
    captured = op.inputs[1 : 1 + len(op.get_attr("Targuments"))]
    values = [outside.get(tensor.ref(), tf.get_static_value(tensor)) for tensor in captured]
    return None if any(value is None for value in values) else values


def _imported(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    """Repeats, in the current graph, the part of a function that leads to `op`."""
    graph = op.graph
    needed, waiting = {}, [op]
    while waiting:
        if (each := waiting.pop()).name not in needed:
            needed[each.name] = each
            waiting += [*(tensor.op for tensor in each.inputs), *each.control_inputs]
    definition = graph.as_graph_def()
    part = tf.compat.v1.GraphDef(node=[n for n in definition.node if n.name in needed])
    part.versions.CopyFrom(definition.versions)
    functions = {function.signature.name: function for function in definition.library.function}
    nodes = list(part.node)
    while nodes:
        for value in nodes.pop().attr.values():
            for called in (value.func, *value.list.func):
                if function := functions.pop(called.name, None):
                    part.library.function.append(function)
                    nodes += function.node_def
    given = {
        inner.name: tf.identity(outer)
        for inner, outer in zip(graph.inputs, inputs, strict=True)
        if inner.op.name in needed
    }
    return tf.graph_util.import_graph_def(part, given, [op.outputs[0].name])[0]
