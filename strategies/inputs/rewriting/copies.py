"""Copies a stage of a tf.data pipeline onto other inputs, with its functions as they were traced.

Tracing them again would run the user's Python code, which may by now do something else.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from strategies.inputs import stages
from tfdist_values import _tf

# The operation behind each kind of stage. Its definition says what else the copy needs.
_OPS = {
    "Batch": "BatchDatasetV2",
    "Cache": "CacheDatasetV2",
    "Csv": "CSVDatasetV2",
    "PaddedBatch": "PaddedBatchDatasetV2",
    "ParallelBatch": "BatchDatasetV2",
    "ParallelInterleave": "ParallelInterleaveDatasetV4",
    "ParallelMap": "ParallelMapDatasetV2",
    "Random": "RandomDatasetV2",
    "Rebatch": "RebatchDatasetV2",
    "Shuffle": "ShuffleDatasetV3",
} | {
    kind: f"{kind}Dataset"
    for kind in (
        *("AssertCardinality", "Concatenate", "DirectedInterleave", "Filter", "FlatMap"),
        *("GroupByWindow", "IgnoreErrors", "Interleave", "Map", "Options", "Prefetch", "Repeat"),
        *("Scan", "Shard", "Skip", "Take", "TakeWhile", "TensorSlice", "Unbatch", "Unique"),
        *("Window", "Zip"),
    )
}
# The arguments that a stage does not keep under their own name.
_ARGUMENTS: dict[str, Callable[[Any], Any]] = {
    "cache": lambda stage: tf.raw_ops.DummyMemoryCache(),
    "cardinality": lambda stage: stage._expected_cardinality,
    "components": lambda stage: stage._tensors,
    "deterministic": lambda stage: "true",
    "initial_state": lambda stage: _tf.structure.to_tensor_list(
        stage._state_structure, stage._initial_state
    ),
    # A reader with `num_parallel_reads` reads its whole cycle at once.
    "num_parallel_calls": lambda stage: stage._cycle_length,
    "rerandomize_each_iteration": stages.reshuffles,
    "seed_generator": lambda stage: tf.raw_ops.DummySeedGenerator(),
    "serialized_options": lambda stage: stage._options_attr._to_proto().SerializeToString(),
}


def can_copy(stage: Any) -> bool:
    return stages.kind(stage) in {*_OPS, "Restructured", "DenseToRagged"}


def copy(stage: Any, inputs: Sequence[Any], **changes: Any) -> Any:
    """Returns a stage like `stage` that reads `inputs`, and yields in a deterministic order.

    The copy is of the stage's own class, so that its pipeline can be inspected and copied again.

    Args:
        stage: One for which `can_copy` is true.
        inputs: A dataset for each of its inputs.
        **changes: Other values for its attributes, which are named without their underscore.
    """
    replacements = dict(zip(map(id, stage._inputs()), inputs, strict=True))
    result = object.__new__(type(stage))
    for name, value in vars(stage).items():
        if any(id(leaf) in replacements for leaf in _tf.data_nest.flatten(_as_nest(value))):
            value = _tf.data_nest.map_structure(lambda v: replacements[id(v)], _as_nest(value))
            value = list(value) if isinstance(vars(stage)[name], list) else value
        if not name.startswith(("_tfdist", "_seed_generator")):
            vars(result)[name] = value
    if "_deterministic" in vars(stage):
        result._deterministic = "true"
    vars(result).update({f"_{name}": value for name, value in changes.items()})
    result._graph_attr = tf.compat.v1.get_default_graph()
    result._variant_tensor_attr = _variant(result, inputs)
    return result


def _as_nest(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _variant(stage: Any, inputs: Sequence[Any]) -> tf.Tensor:
    kind, variants = stages.kind(stage), [source._variant_tensor for source in inputs]
    if kind == "Restructured":
        return variants[0]
    if kind == "DenseToRagged":
        return copy(stage._mapped_dataset, inputs)._variant_tensor
    definition = _tf.op_def_registry.get(_OPS[kind])
    function_names = [attr.name for attr in definition.attr if attr.type == "func"]
    functions = [wrapper.function for wrapper in stage._functions()]
    arguments = dict(zip(function_names, functions, strict=True))
    arguments["output_shapes"] = stage._flat_shapes
    if kind not in ("Csv", "PaddedBatch", "TensorSlice"):  # These infer it from their inputs.
        arguments["output_types"] = stage._flat_types
    for argument in definition.input_arg:
        if argument.type == tf.variant:
            arguments[argument.name] = variants if argument.number_attr else variants.pop(0)
        elif argument.name.endswith("other_arguments"):
            arguments[argument.name] = functions.pop(0).captured_inputs
        elif argument.number_attr or argument.type_list_attr:
            arguments[argument.name] = tf.nest.flatten(_setting(stage, argument.name))
        else:
            arguments[argument.name] = _setting(stage, argument.name)
    for attr in definition.attr:
        is_open = attr.name not in arguments and attr.name != "metadata"
        if is_open and (value := _setting(stage, attr.name)) is not None:
            arguments[attr.name] = value
    return getattr(tf.raw_ops, definition.name)(**arguments)


def _setting(stage: Any, name: str) -> Any:
    if (value := vars(stage).get(f"_{name}")) is not None:
        return value
    return _ARGUMENTS[name](stage) if name in _ARGUMENTS else None


def rewrite(datasets: Sequence[Any], change: Callable[[Any, list[Any]], Any]) -> list[Any]:
    """Returns the datasets with some stages changed, and with copies of all stages after those.

    Branches that share a stage share its copy too.

    Args:
        datasets: They are not changed.
        change: Takes a stage and its new inputs, and returns what takes its place, or None.
    """
    new: dict[int, Any] = {}
    for stage in stages.walk(*datasets):
        old = stages.inputs(stage)
        inputs = [new[id(source)] for source in old]
        if (result := change(stage, inputs)) is None:
            result = stage if [*map(id, old)] == [*map(id, inputs)] else copy(stage, inputs)
        new[id(stage)] = result
    results = [new[id(stages.unwrapped(dataset))] for dataset in datasets]
    pairs = zip(datasets, results, strict=True)
    return [old if result is stages.unwrapped(old) else result for old, result in pairs]


def in_order(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Overrides the option `deterministic=False`."""
    options = tf.data.Options()
    options.deterministic = True
    return dataset.with_options(options)
