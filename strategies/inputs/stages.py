"""Reads the stages of a tf.data pipeline, and what their traced functions do."""

import enum
import inspect
import os
import weakref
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
# How often these start an input again depends on how far they are read.
RESTARTS = frozenset({"Repeat", "Concatenate", "DirectedInterleave"})

_READERS = ("TFRecordDataset", "TextLineDataset", "FixedLengthRecordDataset", "CSVDataset")
_VARIABLE_READS = ("ReadVariableOp", "ResourceGather", "VariableShape", "VarIsInitializedOp")
# Stateful operations whose results follow from their inputs.
_HARMLESS = ("Assert", "CheckNumerics", "Dummy", "LookupTableFind", "LookupTableSize", "Print")

_nodes: "weakref.WeakKeyDictionary[Any, list[Any]]" = weakref.WeakKeyDictionary()


class Effect(enum.Enum):
    """Why an operation may give other results for the same inputs. Each value is for messages."""

    PYTHON = "calls Python"
    SEEDED = "draws seeded random numbers"
    UNSEEDED = "draws random numbers or has no fixed order"
    READ = "reads a variable"
    WRITE = "keeps state, as Keras's random layers do"


def unwrapped(stage: Any) -> Any:
    """Returns the stage that does the work of a reader or of a TensorFlow 1 adapter."""
    while (inner := vars(stage).get("_impl", vars(stage).get("_dataset"))) is not None:
        stage = inner
    return stage


def kind(stage: Any) -> str:
    """Returns a short name, such as "Shuffle"."""
    return type(stage).__name__.strip("_").removesuffix("V2").removesuffix("Dataset")


def describe(stage: Any) -> str:
    """Names a stage for a message, by its function where it has one."""
    functions = [wrapper._func for wrapper in stage._functions()]
    if not functions or (code := getattr(inspect.unwrap(functions[0]), "__code__", None)) is None:
        return f"its {kind(stage)} stage"
    place = f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
    return f"its {kind(stage)} stage ({code.co_name}, {place})"


def inputs(stage: Any) -> list[Any]:
    return list(map(unwrapped, stage._inputs()))


def walk(*datasets: Any, inputs: Callable[[Any], list[Any]] = inputs) -> list[Any]:
    """Returns every stage once, each after its inputs."""
    found: dict[int, Any] = {}

    def visit(stage: Any) -> None:
        if id(stage) not in found:
            for source in inputs(stage):
                visit(source)
            found[id(stage)] = stage

    for dataset in datasets:
        visit(unwrapped(dataset))
    return list(found.values())


def later_kinds(
    *datasets: Any, inputs: Callable[[Any], list[Any]] = inputs
) -> dict[int, frozenset[str]]:
    """Returns, by each stage's id, the kinds of the stages that its elements go on to."""
    found = walk(*datasets, inputs=inputs)
    later = {id(stage): frozenset[str]() for stage in found}
    for stage in reversed(found):
        for source in inputs(stage):
            later[id(source)] |= later[id(stage)] | {kind(stage)}
    return later


def splits(kinds: frozenset[str]) -> bool:
    """Whether such stages may pick rows by position, so that another dataset can take the rest."""
    filters_by_count = "Filter" in kinds and bool(kinds & {"Zip", "Scan"})
    return filters_by_count or bool(kinds & {"Take", "Skip", "Shard", "TakeWhile"})


def chain(dataset: Any) -> list[Any]:
    """Returns the stages in order, from the source or from the last that has several inputs."""
    found = [unwrapped(dataset)]
    while len(found[-1]._inputs()) == 1:
        found += inputs(found[-1])
    return found[::-1]


def nodes(stage: Any) -> Iterator[Any]:
    """Yields the definitions of the operations in a stage's functions, and in those they call."""
    for wrapper in stage._functions():
        graph = wrapper.function.graph
        if graph not in _nodes:
            _nodes[graph] = [n for op in graph.get_operations() for n in nodes_of(op)]
        yield from _nodes[graph]


def nodes_of(op: tf.Operation) -> list[Any]:
    """Returns an operation's definition, and those in the functions that it calls."""
    found, seen = [op.node_def], set[str]()
    for node in found:
        for name in {called.name for called in functions_named_by(node)} - seen:
            seen.add(name)
            found += op.graph._get_function(name).cached_definition.node_def
    return found


def functions_named_by(node: Any) -> Iterator[Any]:
    for value in node.attr.values():
        yield from (called for called in (value.func, *value.list.func) if called.name)


def op_types(stage: Any) -> set[str]:
    return {node.op for node in nodes(stage)}


def effect_of(node: Any) -> Effect | None:
    """Classifies one operation by its definition. Those that it calls are not looked at."""
    definition = _tf.op_def_registry.get(node.op)
    if "PyFunc" in node.op:
        return Effect.PYTHON
    if "deterministic" in node.attr and node.attr["deterministic"].s == b"false":
        return Effect.UNSEEDED
    if definition is None or not definition.is_stateful or node.op.startswith(_HARMLESS):
        return None
    if any(attr.name == "seed2" for attr in definition.attr):
        is_seeded = any(name in node.attr and node.attr[name].i for name in ("seed", "seed2"))
        return Effect.SEEDED if is_seeded else Effect.UNSEEDED
    if any(argument.name == "seed2" for argument in definition.input_arg):
        return Effect.UNSEEDED  # A shuffle in a function, whose seeds are only known as it runs.
    if "Dataset" in node.op or any(functions_named_by(node)):
        return None
    if node.op.startswith(_VARIABLE_READS):
        return Effect.READ
    has_resource = any(argument.type == tf.resource for argument in definition.input_arg)
    return Effect.WRITE if has_resource else Effect.UNSEEDED


def effects(stage: Any) -> set[Effect]:
    return set(filter(None, map(effect_of, nodes(stage))))


def reads_files(stage: Any) -> bool:
    """Whether a stage turns file names into records."""
    return kind(stage) == "Csv" or any(name.startswith(_READERS) for name in op_types(stage))


def is_random(stage: Any) -> bool:
    """Whether a stage shuffles, or draws TensorFlow random numbers."""
    return has_seeds(stage) or bool(effects(stage) & {Effect.SEEDED, Effect.UNSEEDED, Effect.WRITE})


def calls_python(stage: Any) -> bool:
    return Effect.PYTHON in effects(stage)


def is_arithmetic(stage: Any) -> bool:
    """Whether a stage only computes on numbers, which costs less than sending its results would."""
    return not effects(stage) - {Effect.READ} and not any(
        tensor.dtype == tf.string and tensor.op.type != "Const"
        for wrapper in stage._functions()
        for op in wrapper.function.graph.get_operations()
        if op.type not in ("Identity", "Assert")
        for tensor in op.inputs
    )


def has_seeds(stage: Any) -> bool:
    """Whether a stage is a shuffle, or the source of `sample_from_datasets`'s choices."""
    return kind(stage) in ("Shuffle", "Random")


def is_seeded(stage: Any) -> bool:
    return bool(int(stage._seed) or int(stage._seed2))


def reshuffles(stage: Any) -> bool:
    """Whether a stage takes another random order at each pass."""
    if kind(stage) == "Random":
        return bool(stage._rerandomize)
    return kind(stage) == "Shuffle" and stage._reshuffle_each_iteration is not False


def is_constant(value: Any) -> bool:
    return isinstance(value, _tf.ops.EagerTensor) and value.dtype.is_numpy_compatible


def columns(stage: Any) -> Sequence[tf.Tensor]:
    """Returns the tensors whose rows a source goes through, or none for any other stage."""
    if kind(stage) == "Csv":
        return [tf.reshape(stage._filenames, [-1])]
    return stage._tensors if kind(stage) == "TensorSlice" else ()


def cache_file(stage: Any) -> str:
    """Returns the path that a `cache` stage writes, or "" for any other stage."""
    if kind(stage) != "Cache" or not is_constant(stage._filename):
        return ""
    return stage._filename.numpy().decode()


def is_filled(path: str) -> bool:
    """Whether a file cache is complete, so that tf.data only reads it."""
    return bool(path) and tf.io.gfile.exists(f"{path}.index")


def own_cache(path: str, index: int, workers: int) -> str:
    """Returns the file for one worker's part of what `cache(path)` would hold."""
    return f"{path}.worker-{index}-of-{workers}"


def element_of(spec: Any, arguments: tuple[Any, ...]) -> Any:
    """Returns the element that tf.data has spread over a function's arguments."""
    return arguments if type(spec) is tuple else arguments[0]
