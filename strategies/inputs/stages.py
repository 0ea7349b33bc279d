"""Reads the stages of a tf.data pipeline, and applies one of them to another input."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfdist_values import _tf

MAPS = frozenset({"Map", "ParallelMap"})
BATCHES = frozenset({"Batch", "ParallelBatch", "PaddedBatch"})
INTERLEAVES = frozenset({"Interleave", "ParallelInterleave"})
# These pick or reorder elements without looking at them, so a map may come before or after.
POSITIONAL = frozenset(
    {"AssertCardinality", "Options", "Prefetch", "Repeat", "Shard", "Shuffle", "Skip", "Take"}
)
REPEATABLE = MAPS | BATCHES | INTERLEAVES | POSITIONAL | {"Cache", "Filter", "FlatMap", "Unbatch"}

_READERS = ("TFRecordDataset", "TextLineDataset", "FixedLengthRecordDataset", "CSVDataset")
_SHUFFLE_SETTINGS = ("buffer_size", "seed", "seed2", "reshuffle_each_iteration")
_CSV_SETTINGS = (
    *("record_defaults", "compression_type", "buffer_size", "header", "field_delim"),
    *("use_quote_delim", "na_value", "select_cols", "exclude_cols"),
)


def unwrapped(stage: Any) -> Any:
    """Returns the stage that does the work of a reader or of a TensorFlow 1 adapter."""
    while (inner := vars(stage).get("_impl", vars(stage).get("_dataset"))) is not None:
        stage = inner
    return stage


def kind(stage: Any) -> str:
    """Returns a short name, such as "Shuffle"."""
    return type(stage).__name__.strip("_").removesuffix("V2").removesuffix("Dataset")


def walk(dataset: Any) -> Iterator[Any]:
    """Yields every stage, from the last to the sources."""
    stage = unwrapped(dataset)
    yield stage
    for source in stage._inputs():
        yield from walk(source)


def chain(dataset: Any) -> list[Any]:
    """Returns the stages in order, from the source or from the last that has several inputs."""
    found = [unwrapped(dataset)]
    while len(found[-1]._inputs()) == 1:
        found.append(unwrapped(found[-1]._inputs()[0]))
    return found[::-1]


def op_types(stage: Any) -> set[str]:
    """Returns the operations in a stage's functions."""
    types = set()
    for wrapper in stage._functions():
        graph = wrapper.function.graph.as_graph_def()
        types |= {node.op for node in graph.node}
        types |= {node.op for function in graph.library.function for node in function.node_def}
    return types


def reads_files(stage: Any) -> bool:
    """Whether a stage turns file names into records."""
    return kind(stage) == "Csv" or any(name.startswith(_READERS) for name in op_types(stage))


def is_random(stage: Any) -> bool:
    """Whether a stage shuffles or draws TensorFlow random numbers."""
    return any("Shuffle" in name or "Random" in name for name in (kind(stage), *op_types(stage)))


def calls_python(stage: Any) -> bool:
    return any("PyFunc" in name for name in op_types(stage))


def is_constant(value: Any) -> bool:
    return isinstance(value, _tf.ops.EagerTensor) and value.dtype.is_numpy_compatible


def cache_file(stage: Any) -> str:
    """Returns the path that a `cache` stage writes, or "" for any other stage."""
    if kind(stage) != "Cache" or not is_constant(stage._filename):
        return ""
    return stage._filename.numpy().decode()


def is_filled(path: str) -> bool:
    """Whether a file cache is complete, so that tf.data only reads it."""
    return bool(path) and tf.io.gfile.exists(f"{path}.index")


def element_of(spec: Any, arguments: tuple[Any, ...]) -> Any:
    """Returns the element that tf.data has spread over a function's arguments."""
    return arguments if type(spec) is tuple else arguments[0]


def mapped(element: Any, maps: Sequence[Any]) -> Any:
    """Returns what some map stages make of one element."""
    for stage in maps:
        (wrapper,) = stage._functions()
        tensors = _tf.structure.to_tensor_list(stage._input_dataset.element_spec, element)
        results = wrapper.function(*tensors)
        element = _tf.structure.from_compatible_tensor_list(wrapper.output_structure, results)
    return element


def repeat_on(dataset: tf.data.Dataset, stage: Any, **changes: Any) -> tf.data.Dataset:
    """Applies a stage of a `REPEATABLE` kind to `dataset`, in a deterministic order.

    Args:
        dataset: The new input.
        stage: The stage to copy.
        **changes: Other values for `filename`, `cycle_length`, or a shuffle's settings.
    """

    def setting(name: str) -> Any:
        return changes.get(name, getattr(stage, f"_{name}"))

    def calling(op: Callable[..., tf.Tensor], key: str = "f", **arguments: Any) -> tf.data.Dataset:
        # The function as it was traced: its Python code might by now do something else.
        function = stage._functions()[0].function
        arguments |= {key: function, "other_arguments": function.captured_inputs}
        variant = op(input_dataset=dataset._variant_tensor, **arguments, **stage._flat_structure)
        return tf.data.experimental.from_variant(variant, stage.element_spec)

    def cycle() -> dict[str, Any]:
        return {name: setting(name) for name in ("cycle_length", "block_length")}

    ops = tf.raw_ops
    copies: dict[str, Callable[[], tf.data.Dataset]] = {
        "AssertCardinality": lambda: dataset.apply(
            tf.data.experimental.assert_cardinality(stage._expected_cardinality)
        ),
        "Batch": lambda: dataset.batch(stage._batch_size, stage._drop_remainder),
        "Cache": lambda: dataset.cache(setting("filename")),
        "Filter": lambda: calling(ops.FilterDataset, "predicate"),
        "FlatMap": lambda: calling(ops.FlatMapDataset),
        "Interleave": lambda: calling(ops.InterleaveDataset, **cycle()),
        "Map": lambda: calling(ops.MapDataset, preserve_cardinality=stage._preserve_cardinality),
        "Options": lambda: dataset.with_options(stage._options_attr),
        "PaddedBatch": lambda: dataset.padded_batch(
            stage._batch_size, stage._padded_shapes, stage._padding_values, stage._drop_remainder
        ),
        "ParallelBatch": lambda: dataset.batch(stage._batch_size, stage._drop_remainder),
        "ParallelInterleave": lambda: calling(
            ops.ParallelInterleaveDatasetV4,
            **cycle(),
            buffer_output_elements=stage._buffer_output_elements,
            prefetch_input_elements=stage._prefetch_input_elements,
            # A reader with `num_parallel_reads` reads its whole cycle at once.
            num_parallel_calls=getattr(stage, "_num_parallel_calls", stage._cycle_length),
            deterministic="true",
        ),
        "ParallelMap": lambda: calling(
            ops.ParallelMapDatasetV2,
            num_parallel_calls=stage._num_parallel_calls,
            preserve_cardinality=stage._preserve_cardinality,
            deterministic="true",
        ),
        "Prefetch": lambda: dataset.prefetch(int(stage._buffer_size)),
        "Repeat": lambda: dataset.repeat(stage._count),
        "Shard": lambda: dataset.shard(stage._num_shards, stage._index),
        "Shuffle": lambda: _shuffle(dataset, *map(setting, _SHUFFLE_SETTINGS)),
        "Skip": lambda: dataset.skip(stage._count),
        "Take": lambda: dataset.take(stage._count),
        "Unbatch": lambda: dataset.unbatch(),
    }
    return copies[kind(stage)]()


def _shuffle(
    dataset: tf.data.Dataset, buffer_size: Any, seed: Any, seed2: Any, reshuffle: bool | None
) -> tf.data.Dataset:
    # `Dataset.shuffle` would mix in this process's global seed.
    variant = tf.raw_ops.ShuffleDatasetV3(
        input_dataset=dataset._variant_tensor,
        buffer_size=buffer_size,
        seed=seed,
        seed2=seed2,
        seed_generator=tf.raw_ops.DummySeedGenerator(),
        reshuffle_each_iteration=reshuffle is not False,
        **dataset._flat_structure,
    )
    return tf.data.experimental.from_variant(variant, dataset.element_spec)


def csv_reader(stage: Any, filenames: tf.Tensor) -> tf.data.Dataset:
    """Returns a `CsvDataset` like `stage` over other files."""
    variant = tf.raw_ops.CSVDatasetV2(
        filenames=filenames,
        output_shapes=stage._flat_shapes,
        **{name: getattr(stage, f"_{name}") for name in _CSV_SETTINGS},
    )
    return tf.data.experimental.from_variant(variant, stage.element_spec)


def reshuffles(stage: Any) -> bool:
    """Whether a stage is a shuffle that takes another order at each pass."""
    return kind(stage) == "Shuffle" and stage._reshuffle_each_iteration is not False
