"""Makes a pipeline yield the same batches in another run, and says what that run must do."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from strategies.inputs import stages
from strategies.inputs.agreement import is_seeded

_SPLITS = {"Take", "Skip", "Shard"}
# How often these start their input depends on how far they are read.
_RESTARTS = {"Repeat", "Concatenate", "DirectedInterleave"}


@dataclasses.dataclass(frozen=True)
class Needs:
    """What brings a new copy of a pipeline to the state that it had after some passes.

    Attributes:
        first_batches: Each pass must be started, as that moves a shuffle on to its next order.
        first_pass: The first must be read to its end, as it fills a cache.
        all_passes: All must be read to their ends.
        calls_python: Python's and NumPy's random numbers may decide the batches.
        is_certain: Whether nothing but these decides the batches.
    """

    first_batches: bool
    first_pass: bool
    all_passes: bool
    calls_python: bool
    is_certain: bool


def needs(dataset: tf.data.Dataset) -> Needs:
    found = list(stages.walk(dataset))

    def moves_on(last: Any) -> bool:
        return any(_has_seeds(s) or stages.calls_python(s) for s in stages.walk(last))

    calls_python = any(map(stages.calls_python, found))
    return Needs(
        first_batches=moves_on(dataset),
        first_pass=any(stages.kind(stage) == "Cache" for stage in found),
        all_passes=any(stages.kind(stage) in _RESTARTS and moves_on(stage) for stage in found),
        calls_python=calls_python,
        is_certain=not calls_python and not any(map(_is_unrepeatable, found)),
    )


def seed_variables(dataset: tf.data.Dataset) -> list[tf.Variable]:
    """Returns the states of the Keras random layers that a pipeline's functions call."""
    functions = [each.function for stage in stages.walk(dataset) for each in stage._functions()]
    return [v for f in functions for v in f.variables if "seed_generator_state" in v.name]


def pinned(dataset: tf.data.Dataset, seed: int, anew: bool = False) -> tf.data.Dataset:
    """Returns the dataset with a seed in each shuffle that has none, and in a deterministic order.

    A stage that cannot be copied stays as it is, with all before it. So does a shuffle that splits
    the rows for good, as another dataset may take the rest.

    Args:
        dataset: Any dataset. It is not changed.
        seed: What the new seeds follow from.
        anew: Whether seeded shuffles start again from their first orders too.
    """
    serials, copies, kept = itertools.count(1), dict[int, Any](), _kept(dataset, frozenset())

    def visit(given: Any) -> Any:
        stage = stages.unwrapped(given)
        if id(stage) in kept:
            return given
        if id(stage) not in copies:  # Branches that share a stage must share its copy too.
            old = stage._inputs()
            new, changes = list(map(visit, old)), dict[str, Any]()
            if _has_seeds(stage) and not is_seeded(stage):
                seeds = tf.constant([seed, next(serials)], tf.int64)
                changes = {"seed": seeds[0], "seed2": seeds[1]}
            elif getattr(stage, "_deterministic", None) == "false":
                changes = {"deterministic": "true"}
            differs = changes or (anew and _has_seeds(stage)) or [*map(id, old)] != [*map(id, new)]
            copies[id(stage)] = _copy(stage, new, changes) if differs else None
        return given if copies[id(stage)] is None else copies[id(stage)]

    result = visit(dataset)
    if dataset.options().deterministic is False:
        options = tf.data.Options()
        options.deterministic = True
        result = result.with_options(options)
    return result


def _kept(dataset: Any, later: frozenset[str]) -> set[int]:
    """Returns the ids of the stages that must not be copied for any of their consumers."""
    stage = stages.unwrapped(dataset)
    kind = stages.kind(stage)
    keeps_order = not stages.reshuffles(stage) or "Cache" in later
    splits = kind == "Shuffle" and not is_seeded(stage) and keeps_order and later & _SPLITS
    if (
        splits
        or kind not in {*stages.REPEATABLE, *_OPS}
        or stages.is_filled(stages.cache_file(stage))
    ):
        return set(map(id, stages.walk(stage)))
    return set().union(*(_kept(source, later | {kind}) for source in stage._inputs()))


def _has_seeds(stage: Any) -> bool:
    return stages.kind(stage) in ("Shuffle", "Random")


def _is_unrepeatable(stage: Any) -> bool:
    if _has_seeds(stage):
        return not is_seeded(stage)
    drawn = (name for name in stages.op_types(stage) if "Random" in name or "Shuffle" in name)
    is_stateful = any(not name.startswith("Stateless") for name in drawn)
    return is_stateful or getattr(stage, "_deterministic", None) == "false"


def _copy(stage: Any, inputs: list[Any], changes: dict[str, Any]) -> Any:
    """Returns an object of the stage's own class, so that the pipeline can still be inspected."""
    replacements = dict(zip(map(id, stage._inputs()), inputs, strict=True))
    attributes = {
        name: tf.nest.map_structure(lambda v: replacements.get(id(v), v), value)
        if any(id(leaf) in replacements for leaf in tf.nest.flatten(value))
        else value
        for name, value in vars(stage).items()
        if not name.startswith("_tfdist")
    }
    result = object.__new__(type(stage))
    result.__dict__ = attributes | {f"_{name}": value for name, value in changes.items()}
    if (kind := stages.kind(stage)) in _OPS:
        variants = [source._variant_tensor for source in inputs]
        result._variant_tensor_attr = _OPS[kind](result, variants, **stage._flat_structure)
    else:
        result._variant_tensor_attr = stages.repeat_on(inputs[0], result)._variant_tensor
    return result


def _function(name: str, wrapper: Any, captures: str = "") -> dict[str, Any]:
    captures = captures or f"{name}_other_arguments"
    return {name: wrapper.function, captures: wrapper.function.captured_inputs}


# The stages that `stages.repeat_on` does not copy.
_OPS: dict[str, Callable[..., tf.Tensor]] = {
    "Concatenate": lambda stage, inputs, **types: tf.raw_ops.ConcatenateDataset(
        input_dataset=inputs[0], another_dataset=inputs[1], **types
    ),
    "DirectedInterleave": lambda stage, inputs, **types: tf.raw_ops.DirectedInterleaveDataset(
        selector_input_dataset=inputs[0],
        data_input_datasets=inputs[1:],
        stop_on_empty_dataset=stage._stop_on_empty_dataset,
        **types,
    ),
    "GroupByWindow": lambda stage, inputs, **types: tf.raw_ops.GroupByWindowDataset(
        input_dataset=inputs[0],
        **_function("key_func", stage._key_func),
        **_function("reduce_func", stage._reduce_func),
        **_function("window_size_func", stage._window_size_func),
        **types,
    ),
    "IgnoreErrors": lambda stage, inputs, **types: tf.raw_ops.IgnoreErrorsDataset(
        input_dataset=inputs[0], **types
    ),
    "Random": lambda stage, inputs, **types: tf.raw_ops.RandomDatasetV2(
        seed=stage._seed,
        seed2=stage._seed2,
        seed_generator=tf.raw_ops.DummySeedGenerator(),
        rerandomize_each_iteration=bool(stage._rerandomize),
        **types,
    ),
    "TakeWhile": lambda stage, inputs, **types: tf.raw_ops.TakeWhileDataset(
        input_dataset=inputs[0],
        **_function("predicate", stage._predicate, "other_arguments"),
        **types,
    ),
    "Zip": lambda stage, inputs, **types: tf.raw_ops.ZipDataset(input_datasets=inputs, **types),
}
