"""What the workers tell each other about a pipeline before they divide its work."""

import dataclasses
import itertools
import os
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.collectives.host import Workers
from strategies.inputs import stages
from strategies.inputs.inspection import file_keys
from strategies.inputs.rewriting import python_code, readers, shuffles, tfrecords
from strategies.runtime import cores

# The settings of a stage that decide which rows it yields.
_SETTINGS = (
    *("_start", "_stop", "_step", "_index", "_num_shards", "_count", "_batch_size"),
    *("_drop_remainder", "_cycle_length", "_block_length", "_size", "_shift", "_stride"),
)
_DIGEST = "_tfdist_digest"


class IndivisibleError(Exception):
    """The text says why every worker must run the whole pipeline."""


@dataclasses.dataclass(frozen=True)
class Agreement:
    """What makes every worker go through the rows in the chief's order. Stages are named by id.

    Attributes:
        row_orders: For a source whose rows are in another order here, the places of the chief's.
        cycle_length: For an `interleave` that would count the cores, or 0 if all count alike.
        filled: The file caches that every worker finds complete.
        indexed: The readers whose records are large enough to be read one at a time.
        python_draws: Says which Python code would draw other numbers if it were divided, if any.
    """

    row_orders: dict[int, np.ndarray]
    cycle_length: int
    filled: frozenset[int]
    indexed: frozenset[int]
    python_draws: str | None


def agree(dataset: tf.data.Dataset, workers: Workers) -> Agreement:
    """Compares pipelines that have the same kinds of stages. This is a collective.

    Raises:
        IndivisibleError: On every worker, if they would not make the same rows of one ticket.
    """
    found = readers.walk(dataset)
    later = stages.later_kinds(found[-1], inputs=readers.hoisted_inputs)
    is_alone = workers.size == 1
    mine = [
        {
            "settings": 0 if is_alone else _settings(stage),
            "rows": 0 if is_alone else _digest(stage),
            "python": python_code.describe(stage) if stages.kind(stage) in stages.MAPS else {},
            "filled": stages.is_filled(stages.cache_file(stage)),
            "indexed": _is_worth_indexing(stage),
            "cached": workers.index == 0 and _may_be_cached(stage, later[id(stage)]),
        }
        for stage in found
    ]
    everyone = workers.gather_json("the comparison of pipelines", [mine, len(cores.usable())])
    by_stage = list(zip(found, zip(*(own for own, _ in everyone), strict=True), strict=True))
    for stage, reports in by_stage:
        _compare(stage, reports)
    orders = {
        id(stage): _chiefs_order(stage, workers)
        for stage, reports in by_stage
        if any(report["rows"] != reports[0]["rows"] for report in reports)
    }
    counts = [count for _, count in everyone]
    return Agreement(
        row_orders={key: order for key, order in orders.items() if order is not None},
        cycle_length=counts[0] if len(set(counts)) > 1 else 0,
        filled=frozenset(id(s) for s, reports in by_stage if all(r["filled"] for r in reports)),
        indexed=frozenset(id(s) for s, reports in by_stage if all(r["indexed"] for r in reports)),
        python_draws=next(filter(None, itertools.starmap(_python_draws, by_stage)), None),
    )


def _python_draws(stage: Any, reports: Sequence[dict[str, Any]]) -> str | None:
    python = [report["python"] for report in reports]
    if not python[0] or not python_code.repeat_draws(python):
        return None
    return f"the Python code in {stages.describe(stage)} {python_code.SEEDED_ALIKE}"


def _compare(stage: Any, reports: Sequence[dict[str, Any]]) -> None:
    name = stages.describe(stage)
    if reports[0]["cached"]:
        raise IndivisibleError(f"{name} fills a cache that has been read outside the strategy")
    if any(report["settings"] != reports[0]["settings"] for report in reports):
        raise IndivisibleError(f"the settings or constants of {name} differ between the workers")
    python = [report["python"] for report in reports]
    if python[0] and not python_code.have_same_data(python):
        raise IndivisibleError(f"the Python code in {name} has other data on each worker")


def _may_be_cached(stage: Any, later: frozenset[str]) -> bool:
    """Whether the user's own cache may hold one of a seeded shuffle's orders."""
    is_cached = "Cache" in later and stages.reshuffles(stage) and stages.is_seeded(stage)
    return is_cached and shuffles.Orders.of(stage).passes() > 0


def _is_worth_indexing(stage: Any) -> bool:
    if not readers.can_index(stage):
        return False
    columns = [column for source in stages.walk(stage) for column in stages.columns(source)]
    names = [c for c in columns if c.dtype == tf.string and c.shape.rank == 1]
    return any(tfrecords.are_worth_indexing(column.numpy()) for column in names)


def _settings(stage: Any) -> int:
    """Returns a digest of a stage's settings, and of the constants in its functions."""
    tensors = [vars(stage).get(name) for name in _SETTINGS]
    tensors += (
        [stage._buffer_size, stages.reshuffles(stage)] if stages.kind(stage) == "Shuffle" else []
    )
    tensors += stage._tensors if stages.kind(stage) == "Tensor" else []
    tensors += [t for wrapper in stage._functions() for t in wrapper.function.captured_inputs]
    tensors = [tf.constant(value) if isinstance(value, (bool, int)) else value for value in tensors]
    # A lone string may be the folder in which this worker has its files.
    marks = [
        _row_marks([tf.reshape(t, [1, tf.size(t)])]).tobytes()
        for t in filter(stages.is_constant, tensors)
        if t.dtype != tf.string or t.shape.rank
    ]
    constants = (node.attr["value"].tensor for node in stages.nodes(stage) if node.op == "Const")
    marks += sorted(
        constant.SerializeToString()
        for constant in constants
        if constant.dtype != tf.string or constant.tensor_shape.dim
    )
    return zlib.crc32(b"".join(marks))


def _digest(stage: Any) -> int:
    """Returns a digest of a source's rows in their order, or 0 for any other stage."""
    if not (columns := stages.columns(stage)):
        return 0
    if _DIGEST not in vars(stage):
        vars(stage)[_DIGEST] = zlib.crc32(_row_marks(columns).tobytes())
    return vars(stage)[_DIGEST]


def _row_marks(columns: Sequence[tf.Tensor]) -> np.ndarray:
    """Returns a 64-bit fingerprint of each row."""
    marks = []
    for column in columns:
        if column.dtype == tf.variant:  # These are ragged or sparse rows.
            whole = tf.fingerprint(tf.io.serialize_tensor(column)[None])
            marks.append(tf.tile(whole, [len(column), 1]))
        elif column.shape.num_elements():
            marks.append(tf.fingerprint(column))
    if not marks:
        return np.zeros(len(columns[0]), np.uint64)
    return tf.fingerprint(tf.concat(marks, 1)).numpy().view(np.uint64).ravel()


def _chiefs_order(stage: Any, workers: Workers) -> np.ndarray | None:
    """Returns the places of the chief's rows among this worker's, or None if they are the same."""
    own = _row_marks([_without_roots(column) for column in stages.columns(stage)])
    (chiefs,) = workers.broadcast_arrays("the order of a dataset's rows", [own])
    is_same = np.array_equal(np.sort(own), np.sort(chiefs))
    if not all(workers.gather_json("the comparison of a dataset's rows", is_same)):
        raise IndivisibleError("the workers hold different data")
    order = np.empty(len(own), np.int64)
    order[np.argsort(chiefs, kind="stable")] = np.argsort(own, kind="stable")
    return None if np.array_equal(own, chiefs) else order


def _without_roots(column: tf.Tensor) -> tf.Tensor:
    """Shortens a column of paths, since each worker may keep its files in another folder."""
    if column.dtype != tf.string or column.shape.rank != 1 or not len(column):
        return column
    first = column[0].numpy()
    is_path = b"://" in first or (b"\0" not in first and os.path.exists(first))
    return tf.constant(list(map(os.fsencode, file_keys(column.numpy())))) if is_path else column
