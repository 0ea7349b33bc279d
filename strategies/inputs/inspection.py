"""What can be learnt about a tf.data pipeline by looking at its stages."""

import copy
import functools
import itertools
import os
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.inputs import stages
from tfdist_values import _tf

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
        self.has_file_cache = any(map(stages.cache_file, stages.walk(dataset)))
        self.on_step: Callable[[int], None] = lambda mark: None
        _by_serial[self.serial] = self

    def reporting_to(self, on_step: Callable[[int], None]) -> "Pipeline":
        """Returns a copy for one iterator, whose feed calls `on_step` with each batch's mark."""
        result = copy.copy(self)
        result.serial, result.on_step = next(_serials), on_step
        _by_serial[result.serial] = result
        return result

    @staticmethod
    def find(serial: int) -> "Pipeline":
        """An iterator that a function has returned may outlive its dataset, and gets a blank."""
        return _by_serial.get(serial) or _blank()

    @functools.cached_property
    def is_random(self) -> bool:
        """Whether TensorFlow itself may give each worker other batches from the same data."""
        if self._dataset.options().deterministic is False:
            return True
        return any(
            getattr(stage, "_deterministic", None) == "false" or stages.is_random(stage)
            for stage in stages.walk(self._dataset)
        )

    @functools.cached_property
    def has_python_source(self) -> bool:
        """Whether rows come from Python code, so that `digests` says nothing about them."""
        found = list(stages.walk(self._dataset))
        if any("GeneratorDataset" in stages.op_types(stage) for stage in found):
            return True
        only_indices = all(stages.kind(stage) == "Range" for stage in found if not stage._inputs())
        return only_indices and any(map(stages.calls_python, found))

    def digests(self) -> bytes:
        """Returns 8 bytes for the rows in memory or selected, and 8 for the sizes of the files.

        Neither depends on their order, nor on the folder that holds the files.
        """
        found, rows, sizes = list(stages.walk(self._dataset)), 0, 0
        reads = any(map(stages.reads_files, found))
        for stage in found:
            for value in tf.nest.flatten([getattr(stage, name, None) for name in _SELECTORS]):
                if not stages.is_constant(value):
                    continue
                if reads and value.dtype == tf.string and value.shape.rank == 1:
                    sizes += sum(zlib.crc32(b"%d" % _size(name)) for name in value.numpy())
                    value = tf.constant(list(map(os.fsencode, file_keys(value.numpy()))), tf.string)
                count = value.shape[0] if value.shape.rank else 1
                marks = tf.fingerprint(tf.reshape(value, [count, -1 if count else 0]))
                rows += int(marks.numpy().view(np.uint64).sum())
        return (rows % (1 << 64)).to_bytes(8, "little") + sizes.to_bytes(8, "little")

    def listed_files(self) -> list[bytes]:
        """Returns the names in the pipeline's source, if that is one column of them or has one."""
        source = stages.chain(self._dataset)[0]
        if stages.kind(source) == "Csv":
            return list(tf.reshape(source._filenames, [-1]).numpy())
        specs = tf.nest.flatten(source.element_spec)
        if not all(isinstance(spec, tf.TensorSpec) for spec in specs):
            return []
        columns = [v for v in source._tensors if v.dtype == tf.string and v.shape.rank == 1]
        return list(columns[0].numpy()) if columns else []

    def file_names(self, any_stage: bool = False) -> list[bytes] | None:
        """The files that it reads, if it can be divided by file. `any_stage` allows take etc."""
        source, *rest = stages.chain(self._dataset)
        reads = False
        for stage in reversed(rest):
            kind = stages.kind(stage)
            if not (any_stage or kind in _ROW_WISE) or (reads and kind in ("Batch", "Filter")):
                return None
            reads = reads or stages.reads_files(stage)
        if (
            reads
            and stages.kind(source) == "TensorSlice"
            and stages.is_constant(source._tensors[0])
        ):
            return [
                os.path.basename(name) if isinstance(name, bytes) else repr(name).encode()
                for name in source._tensors[0].numpy()
            ]
        return None


@functools.cache
def _blank() -> Pipeline:
    return Pipeline(tf.data.Dataset.range(0))


def file_keys(names: Sequence[bytes]) -> list[str]:
    """Returns the shortest ends of the paths that tell them apart, as each root may differ."""
    paths = [os.path.normpath(os.fsdecode(name)).split(os.sep) for name in names]
    distinct, depth = len(set(map(tuple, paths))), 1
    while len({tuple(path[-depth:]) for path in paths}) < distinct:
        depth += 1
    return ["/".join(path[-depth:]) for path in paths]


def names_digest(names: list[bytes]) -> int:
    return zlib.crc32(b"\0".join(names))


def sharded(dataset: tf.data.Dataset, policy: Any, workers: int, index: int) -> tf.data.Dataset:
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = policy
    return _tf.data_distribute._AutoShardDataset(dataset.with_options(options), workers, index)


def _size(path: bytes) -> int:
    try:
        return tf.io.gfile.stat(path).length
    except tf.errors.OpError:
        return -1
