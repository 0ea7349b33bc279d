"""Lets a record's place in its TFRecord file stand for it, so that only one worker reads its bytes.

A record is 8 bytes of length, 4 of checksum, the data, and 4 of the data's checksum. Its ticket is
one string: that last checksum, the record's offset in decimal digits, and the file's name.
"""

import functools
import itertools
import os
import struct
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

# Below this, a read for each record costs more than reading them all in sequence does.
_MIN_RECORD_BYTES = 8192
_HEADER, _CHECKSUM, _OFFSET = 12, 4, 16


def are_worth_indexing(names: Sequence[bytes]) -> bool:
    """Whether the files are local, and the first records large."""
    if any(b"://" in name for name in names):
        return False
    for name in filter(os.path.isfile, names[:8]):
        if lengths := [length for _, length, _ in itertools.islice(_records(name), 16)]:
            return sum(lengths) >= _MIN_RECORD_BYTES * len(lengths)
    return False


def tickets(name: tf.Tensor) -> tf.data.Dataset:
    """Returns a ticket for each record of a file."""
    places = tf.numpy_function(_places, [name], tf.uint8, stateful=False)
    places.set_shape([None, _CHECKSUM + _OFFSET])
    characters = tf.constant([bytes([value]) for value in range(256)])
    heads = tf.strings.reduce_join(tf.gather(characters, tf.cast(places, tf.int32)), axis=1)
    return tf.data.Dataset.from_tensor_slices(heads + name)


def checksums(ticket: tf.Tensor) -> tf.Tensor:
    """Returns the part of some tickets that is the same wherever the files are."""
    return tf.strings.substr(ticket, 0, _CHECKSUM)


def read(ticket: tf.Tensor) -> tf.data.Dataset:
    """Returns a dataset of one record. TensorFlow's reader checks it, as it would on one device."""
    variant = tf.raw_ops.TFRecordDatasetV2(
        filenames=tf.strings.substr(ticket, _CHECKSUM + _OFFSET, -1),
        compression_type="",
        buffer_size=0,
        byte_offsets=tf.strings.to_number(tf.strings.substr(ticket, _CHECKSUM, _OFFSET), tf.int64),
    )
    return tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string)).take(1)


def _places(name: bytes) -> np.ndarray:
    try:
        status = os.stat(name)
    except FileNotFoundError as error:
        raise tf.errors.NotFoundError(None, None, str(error)) from None
    return _index(name, status.st_size, status.st_mtime_ns)


@functools.lru_cache(maxsize=1 << 16)
def _index(name: bytes, size: int, modified: int) -> np.ndarray:
    rows = b"".join(b"%s%016d" % (checksum, offset) for offset, _, checksum in _records(name))
    return np.frombuffer(rows, np.uint8).reshape(-1, _CHECKSUM + _OFFSET)


def _records(name: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yields each record's offset, length and checksum, and reads 16 bytes for each.

    A broken end of the file counts as one more record, so that reading it raises the usual error.
    """
    with open(name, "rb", buffering=0) as file:
        descriptor, offset = file.fileno(), 0
        size, header = os.fstat(descriptor).st_size, os.pread(descriptor, _HEADER, 0)
        if hasattr(os, "posix_fadvise"):  # Or the kernel would read ahead, into the data.
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        while offset < size:
            length = struct.unpack_from("<Q", header)[0] if len(header) == _HEADER else size
            if (end := offset + _HEADER + length) + _CHECKSUM > size:
                yield offset, 0, bytes(_CHECKSUM)
                return
            following = os.pread(descriptor, _CHECKSUM + _HEADER, end)
            yield offset, length, following[:_CHECKSUM]
            offset, header = end + _CHECKSUM, following[_CHECKSUM:]
