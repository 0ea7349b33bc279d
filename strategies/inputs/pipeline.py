"""What can be learnt about a tf.data pipeline by looking at its stages."""

import functools
import itertools
import os
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist_values import _tf

_READERS = ("TFRecordDataset", "TextLineDataset", "FixedLengthRecordDataset", "CSVDataset")
# Stages whose meaning does not change when each worker runs them on its own files.
_ROW_WISE = {
    *("Batch", "MapAndBatch", "PaddedBatch", "ParallelBatch", "Rebatch", "Unbatch"),
    *("Filter", "FlatMap", "GroupByWindow", "IgnoreErrors", "Map", "ParallelMap", "ParseExample"),
    *("Cache", "Interleave", "Options", "ParallelInterleave", "Prefetch", "Repeat", "Shuffle"),
}
_SELECTORS = ("_tensors", "_start", "_stop", "_step", "_index", "_num_shards", "_count")

_serials = itertools.count(1)
_by_serial: "weakref.WeakValueDictionary[int, Pipeline]" = weakref.WeakValueDictionary()


class Pipeline:
    """A user's dataset. An iterator carries its `serial`, so that one trace serves them all."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._dataset = dataset
        self.serial = next(_serials)
        self.sources_compared = False
        _by_serial[self.serial] = self

    @staticmethod
    def find(serial: int) -> "Pipeline":
        return _by_serial[serial]

    @functools.cached_property
    def is_random(self) -> bool:
        """Whether TensorFlow itself may give each worker other batches from the same data."""
        if self._dataset.options().deterministic is False:
            return True
        return any(
            getattr(stage, "_deterministic", None) == "false"
            or any(
                "Shuffle" in name or "Random" in name for name in (_kind(stage), *_op_types(stage))
            )
            for stage in _stages(self._dataset)
        )

    def source_digest(self) -> int:
        """Stands for the rows that are held in memory or selected, in whatever order."""
        digest = 0
        for stage in _stages(self._dataset):
            for value in tf.nest.flatten([getattr(stage, name, None) for name in _SELECTORS]):
                if _is_constant(value):
                    rows = value.shape[0] if value.shape.rank else 1
                    marks = tf.fingerprint(tf.reshape(value, [rows, -1 if rows else 0]))
                    digest += int(marks.numpy().view(np.uint64).sum())
        return digest % (1 << 63)

    def file_names(self, any_stage: bool = False) -> list[bytes] | None:
        """The files that it reads, if it can be shared out by file. `any_stage` allows take etc."""
        stage, reads = _unwrapped(self._dataset), False
        while len(stage._inputs()) == 1 and (any_stage or _kind(stage) in _ROW_WISE):
            if reads and _kind(stage) in ("Batch", "Filter"):
                return None
            reads = reads or any(name.startswith(_READERS) for name in _op_types(stage))
            stage = _unwrapped(stage._inputs()[0])
        if reads and _kind(stage) == "TensorSlice" and _is_constant(stage._tensors[0]):
            return [
                os.path.basename(name) if isinstance(name, bytes) else repr(name).encode()
                for name in stage._tensors[0].numpy()
            ]
        return None


def names_digest(names: list[bytes]) -> int:
    return zlib.crc32(b"\0".join(names))


def sharded(dataset: tf.data.Dataset, policy: Any, workers: int, index: int) -> tf.data.Dataset:
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = policy
    return _tf.data_distribute._AutoShardDataset(dataset.with_options(options), workers, index)


def _is_constant(value: Any) -> bool:
    return isinstance(value, _tf.ops.EagerTensor) and value.dtype.is_numpy_compatible


def _unwrapped(stage: Any) -> Any:
    while (inner := vars(stage).get("_impl", vars(stage).get("_dataset"))) is not None:
        stage = inner
    return stage


def _kind(stage: Any) -> str:
    return type(stage).__name__.strip("_").removesuffix("V2").removesuffix("Dataset")


def _stages(dataset: Any) -> Iterator[Any]:
    stage = _unwrapped(dataset)
    yield stage
    for source in stage._inputs():
        yield from _stages(source)


def _op_types(stage: Any) -> set[str]:
    types = set()
    for wrapper in stage._functions():
        graph = wrapper.function.graph.as_graph_def()
        types |= {node.op for node in graph.node}
        types |= {node.op for function in graph.library.function for node in function.node_def}
    return types
