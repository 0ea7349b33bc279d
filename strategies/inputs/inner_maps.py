"""Turns `interleave(lambda name: reader(name).map(f))` into `interleave(reader).map(f)`.

The two give the same elements, but only in the second can `f` be left to each record's worker.
"""

from typing import Any

import tensorflow as tf

from strategies.inputs import graphs, stages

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
        variant = graphs.copy_up_to(source, graphs.inputs_of(stage, element))
        return tf.data.experimental.from_variant(variant, records)

    def parse(*tensors: tf.Tensor) -> Any:
        for function, arguments in maps:
            tensors = function.call_flat(*tensors, *map(tf.convert_to_tensor, arguments))
        return graphs.restored(spec, tensors)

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
