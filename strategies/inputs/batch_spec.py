"""The structure of a batch, and how its leaves are cut, emptied and compared."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdist_values import _tf

_SPECS = (tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec)


class Layout:
    """Pipelines carry a flat tuple of leaves. This puts the nest and its Nones back."""

    def __init__(self, element_spec: Any) -> None:
        self.structure = element_spec
        self._flat = tf.nest.flatten(element_spec)
        self.specs = self.leaves(element_spec)
        for spec in self.specs:
            if not isinstance(spec, _SPECS):
                raise TypeError(
                    "A distributed batch may hold dense, ragged and sparse tensors, extension "
                    f"types of those, and None, but this one holds {spec}. Map it to those first."
                )

    def leaves(self, element: Any) -> tuple[Any, ...]:
        pairs = zip(self._flat, tf.nest.flatten(element), strict=True)
        return tuple(leaf for spec, value in pairs for leaf in _fields(spec, value))

    def nest(self, leaves: Sequence[Any]) -> Any:
        remaining = iter(leaves)
        flat = [_from_fields(spec, remaining) for spec in self._flat]
        return tf.nest.pack_sequence_as(self.structure, flat)

    def nest_replicas(self, by_replica: Sequence[Sequence[Any]], wrap: Callable[..., Any]) -> Any:
        """Returns one nest, with `wrap` of the replicas' values wherever there are several."""
        nests = list(map(self.nest, by_replica))
        if len(nests) == 1:
            return nests[0]
        return tf.nest.map_structure(lambda *v: None if v[0] is None else wrap(v), *nests)

    def flatten(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        return dataset.map(lambda *element: self.leaves(element))

    def require_rows(self) -> None:
        if not any(map(has_rows, self.specs)):
            raise ValueError(
                f"The elements {self.structure} have no batch axis to divide. Call "
                "dataset.batch(global_batch_size) first."
            )


def _fields(spec: Any, value: Any) -> list[Any]:
    """Returns the leaves of a value or of its spec. An extension type has one for each field."""
    if not isinstance(spec, tf.experimental.ExtensionTypeSpec):
        return [] if _is_none(spec) else [value]
    parts = value._component_specs if isinstance(value, tf.TypeSpec) else spec._to_components(value)
    pairs = zip(spec._component_specs, parts, strict=True)
    return [leaf for pair in pairs for leaf in _fields(*pair)]


def _from_fields(spec: Any, leaves: Iterator[Any]) -> Any:
    """Reverses `_fields`, taking as many leaves as it needs."""
    if not isinstance(spec, tf.experimental.ExtensionTypeSpec):
        return None if _is_none(spec) else next(leaves)
    parts = [_from_fields(part, leaves) for part in spec._component_specs]
    if not any(isinstance(part, tf.TypeSpec) for part in parts):
        return spec._from_components(parts)
    return spec._deserialize(
        tf.nest.map_structure(
            lambda field: parts.pop(0) if isinstance(field, tf.TypeSpec) else field,
            spec._serialize(),
        )
    )


def _is_none(spec: Any) -> bool:
    # Keras stands an empty Optional in for None in what a generator yields.
    is_placeholder = isinstance(spec, tf.OptionalSpec) and spec._element_spec is None
    return spec is None or is_placeholder or isinstance(spec, _tf.structure.NoneTensorSpec)


def has_rows(leaf: Any) -> bool:
    return leaf.shape.rank != 0


def count_rows(leaf: Any) -> Any:
    """Returns a Python int where the count is known while tracing."""
    if leaf.shape.rank and leaf.shape[0] is not None:
        return leaf.shape[0]
    if isinstance(leaf, tf.RaggedTensor):
        return leaf.nrows(tf.int64)
    return tf.shape(leaf, out_type=tf.int64)[0]


def with_rows(spec: Any, rows: int | None) -> Any:
    if not spec.shape.rank:
        return spec
    shape = [rows, *spec.shape[1:]]
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)


def slice_start(rows: Any, replica: Any, replicas: int) -> Any:
    """Where a replica's slice starts. The first replicas take one row more, if need be."""
    both_known = isinstance(rows, int) and isinstance(replica, int)
    return replica * (rows // replicas) + (min if both_known else _minimum)(
        replica, rows % replicas
    )


def _minimum(a: Any, b: Any) -> tf.Tensor:
    return tf.minimum(tf.cast(a, tf.int64), tf.cast(b, tf.int64))


def slice_rows(leaf: Any, replica: Any, replicas: int, rotation: int = 0) -> Any:
    """Returns a replica's rows. With a `rotation`, sizes are those of replicas that much later."""
    if not has_rows(leaf):
        return leaf
    rows = count_rows(leaf)

    def start(index: Any) -> Any:
        if not rotation:
            return slice_start(rows, index, replicas)
        laps, rest = (index + rotation) // replicas, (index + rotation) % replicas
        return (
            laps * rows + slice_start(rows, rest, replicas) - slice_start(rows, rotation, replicas)
        )

    begin, end = start(replica), start(replica + 1)
    if isinstance(leaf, tf.Tensor) and isinstance(end, int):
        # Eagerly, `leaf[begin:end]` takes several times as long, and so would lists here.
        first, last, one = np.array([[begin], [end], [1]], np.int64)
        return tf.raw_ops.StridedSlice(input=leaf, begin=first, end=last, strides=one)
    if not isinstance(leaf, tf.SparseTensor):
        return leaf[begin:end]
    others = leaf.dense_shape[1:]
    part = tf.sparse.slice(
        leaf, tf.concat([[begin], 0 * others], 0), tf.concat([[end - begin], others], 0)
    )
    if leaf.shape.rank:
        part.set_shape([end - begin if isinstance(end, int) else None, *leaf.shape[1:]])
    return part


def filler(spec: Any) -> Any:
    """Returns a value of `spec` with as few elements as it allows."""
    shape = [n or 0 for n in spec.shape] if spec.shape.rank is not None else [0]
    if isinstance(spec, tf.SparseTensorSpec):
        return tf.SparseTensor(
            tf.zeros([0, len(shape)], tf.int64), tf.zeros([0], spec.dtype), shape
        )
    if isinstance(spec, tf.TensorSpec) or not spec.ragged_rank:
        return tf.zeros(shape, spec.dtype)
    counts = [shape[0]]
    for width in shape[1 : spec.ragged_rank + 1]:
        counts.append(counts[-1] * width)
    value = tf.zeros([counts[-1], *shape[spec.ragged_rank + 1 :]], spec.dtype)
    for level in reversed(range(spec.ragged_rank)):
        rows, width = (
            tf.constant(n, spec.row_splits_dtype) for n in (counts[level], shape[level + 1])
        )
        if spec.shape[level + 1] is None:
            value = tf.RaggedTensor.from_row_lengths(value, tf.zeros([rows], rows.dtype))
        else:
            value = tf.RaggedTensor.from_uniform_row_length(value, width, rows)
    return value


def fingerprint(leaves: Any) -> tf.Tensor:
    """Returns an int64 that stands for the contents."""
    pieces = tf.nest.flatten(leaves, expand_composites=True)
    marks = [tf.fingerprint(tf.reshape(piece, [1, tf.size(piece)])) for piece in pieces]
    return tf.bitcast(tf.fingerprint(tf.concat(marks, 1))[0], tf.int64)
