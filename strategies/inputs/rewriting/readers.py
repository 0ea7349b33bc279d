"""Moves work out of the function of an `interleave` or a `flat_map`, where every worker does it."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from strategies.inputs import stages
from strategies.inputs.rewriting import copies, tfrecords
from strategies.inputs.rewriting.functions import Body, Node, restored

_MAP_OPS = ("MapDataset", "ParallelMapDatasetV2")
_POSITIONAL_OPS = {f"{kind}Dataset" for kind in stages.POSITIONAL} | {"Identity"}
_HOISTED = "_tfdist_hoisted"


def opens_datasets(stage: Any) -> bool:
    return stages.kind(stage) in stages.INTERLEAVES | {"FlatMap"}


def has_work(stage: Any) -> bool:
    """Whether a stage's function maps the elements of the datasets that it opens, or loads them."""
    types = stages.op_types(stage) if opens_datasets(stage) else set()
    return bool(types & {*_MAP_OPS, "ReadFile"}) and "GeneratorDataset" not in types


def hoisted(stage: Any) -> Any:
    """Turns `interleave(lambda name: reader(name).map(f))` into `interleave(reader).map(f)`.

    The two give the same elements, but only in the second can `f` be left to each row's worker.
    Any other stage is returned as it is.
    """
    if not opens_datasets(stage):
        return stage
    if _HOISTED not in vars(stage):
        vars(stage)[_HOISTED] = _without_maps(stage)
    return stage if vars(stage)[_HOISTED] is None else vars(stage)[_HOISTED]


def hoisted_inputs(stage: Any) -> list[Any]:
    return list(map(hoisted, stages.inputs(stage)))


def walk(dataset: tf.data.Dataset) -> list[Any]:
    """Is `stages.walk`, with each stage as `hoisted` returns it."""
    return stages.walk(hoisted(stages.unwrapped(dataset)), inputs=hoisted_inputs)


def _without_maps(stage: Any) -> Any:
    body = Body(stage)
    source, parallel = body.results[0][0], stages.kind(stage) == "ParallelInterleave"
    maps: list[tuple[Any, list[Any]]] = []
    while source.op.type == "Identity":
        source = source.inputs[0][0]
    while source.op.type in _MAP_OPS and (arguments := _arguments(body, source)) is not None:
        maps.insert(0, (source.op.graph._get_function(source.op.get_attr("f").name), arguments))
        parallel, source = parallel or source.op.type != "MapDataset", source.inputs[0][0]
    if not maps or (records := _element_spec(source.op)) is None:
        return None

    def read(element: Any) -> tf.data.Dataset:
        values = body.given(element)
        body.replay(body.leading_to([source]), values)
        return tf.data.experimental.from_variant(values[source, 0], records)

    def parse(*tensors: tf.Tensor) -> Any:
        for function, arguments in maps:
            tensors = function.call_flat(*tensors, *map(tf.convert_to_tensor, arguments))
        return restored(stage.element_spec, tensors)

    reader = _with_function(stage, read)
    mapped = reader.map(parse, tf.data.AUTOTUNE if parallel else None)
    reader._map_func._func = mapped._map_func._func = stage._map_func._func  # For messages.
    return mapped


def _element_spec(op: tf.Operation) -> tuple[tf.TensorSpec, ...] | None:
    """Returns the types of a dataset's elements, if its operation states them."""
    attrs = op.node_def.attr
    types = next((op.get_attr(n) for n in ("output_types", "Toutput_types") if n in attrs), None)
    if not types or tf.variant in types or "output_shapes" not in attrs:
        return None
    return tuple(map(tf.TensorSpec, map(tf.TensorShape, op.get_attr("output_shapes")), types))


def _arguments(body: Body, node: Node) -> list[Any] | None:
    """Returns the values that a map's function captures, or None if they depend on the file."""
    captured = node.inputs[1 : 1 + len(node.op.get_attr("Targuments"))]
    values = [
        body.captures.get(value, tf.get_static_value(value[0].op.outputs[value[1]]))
        for value in captured
    ]
    return None if any(value is None for value in values) else values


def _with_function(stage: Any, read: Callable[[Any], tf.data.Dataset]) -> Any:
    names = stage._input_dataset
    traced = names.flat_map(lambda *parts: read(stages.element_of(names.element_spec, parts)))
    spec = traced.element_spec
    return copies.copy(stage, [names], map_func=traced._map_func, structure=spec, element_spec=spec)


def can_index(stage: Any) -> bool:
    """Whether a stage yields the records of uncompressed TFRecord files without looking at them."""
    return opens_datasets(stage) and _tfrecord_reader(Body(stage)) is not None


def indexed(stage: Any) -> Any:
    """Returns a stage like one that `can_index`, which yields a ticket in place of each record."""
    body = Body(stage)
    reader = _tfrecord_reader(body)
    assert reader is not None
    string = tf.TensorSpec([], tf.string)

    def read(element: Any) -> tf.data.Dataset:
        values = body.given(element)
        body.replay(before := body.leading_to([reader.inputs[0][0]]), values)
        if (names := values[reader.inputs[0]]).dtype == tf.variant:
            names = tf.data.experimental.from_variant(names, string)
        else:
            names = tf.data.Dataset.from_tensor_slices(tf.reshape(names, [-1]))
        values[reader, 0] = tf.data.experimental.to_variant(names.flat_map(tfrecords.tickets))
        body.replay(set(body.nodes) - before - {reader}, values)
        return tf.data.experimental.from_variant(values[body.results[0]], stage.element_spec)

    return _with_function(stage, read)


def _tfrecord_reader(body: Body) -> Node | None:
    """Returns the operation that reads files one after another, if only their order is changed."""
    node = body.results[0][0]
    while node.op.type in _POSITIONAL_OPS:
        node = node.inputs[0][0]
    op = node.op
    if op.type == "FlatMapDataset":  # This is what `tf.data.TFRecordDataset` builds.
        graph = op.graph._get_function(op.get_attr("f").name).graph
        if graph is None:
            return None
        op = graph.outputs[0].op
        while op.type == "Identity":
            op = op.inputs[0].op
        if not op.inputs or op.inputs[0] is not graph.inputs[0]:
            return None
    is_plain = op.type == "TFRecordDataset" and tf.get_static_value(op.inputs[1]) == b""
    return node if is_plain else None
