"""Reads and sets how many passes a shuffle has made, which with its seeds decides its next order.

TensorFlow keeps that count in a seed generator, and only shows it in an iterator's checkpoint.
"""

import contextlib
import secrets
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from strategies.inputs import stages
from strategies.inputs.rewriting import copies
from tfdist_values import _tf

_ORDERS = "_tfdist_orders"
_COUNT = "epoch_num_random_samples"  # Each pass takes two samples, which are its seeds.
# A slot of a shuffle's buffer takes as long to checkpoint as this much data takes to serialize.
_BYTES_FOR_A_SLOT = 2000
_QUICK_BYTES, _MAX_BYTES = 32 << 20, 1 << 30


class _Probe:
    """An iterator of a shuffle that is never read. Making it counts as a pass."""

    def __init__(self, shuffle: tf.data.Dataset) -> None:
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        self._iterator = iter(shuffle.with_options(options))

    def read(self) -> dict[str, int]:
        """Returns the numbers in the shuffle's own part of the checkpoint."""
        _, part = self._parts()
        names = [name.rpartition(":")[2] for name in part.metadata.decode().split("@@")[1:]]
        return dict(zip(names, map(int, self._values(part)), strict=True))

    def set_count(self, count: int) -> None:
        others, part = self._parts()
        values = self._values(part)
        keys = part.metadata.decode().split("@@")[1:]
        values = [count if key.endswith(_COUNT) else v for key, v in zip(keys, values, strict=True)]
        del part.tensors[:]
        part.tensors.extend(tf.make_tensor_proto(int(value), tf.int64) for value in values)
        scalar = _tf.tensor_pb2.TensorProto(dtype=tf.variant.as_datatype_enum, variant_val=[part])
        changed = tf.io.parse_tensor(scalar.SerializeToString(), tf.variant)
        tf.raw_ops.DeserializeIterator(
            resource_handle=self._iterator._iterator_resource,
            serialized=tf.stack([changed, *others]),
        )

    def _parts(self) -> tuple[Iterator[tf.Tensor], Any]:
        """Returns the parts for the buffer, and as a protocol buffer, that for the shuffle."""
        state = tf.raw_ops.SerializeIterator(
            resource_handle=self._iterator._iterator_resource, external_state_policy=1
        )
        for index in range(len(state)):
            data = tf.io.serialize_tensor(state[index]).numpy()
            content = _tf.tensor_pb2.TensorProto.FromString(data).tensor_content
            if _COUNT.encode() in content:
                # The content starts with its length, whose last byte is the first below 128.
                start = next(place for place, byte in enumerate(content) if byte < 128) + 1
                others = (state[other] for other in range(len(state)) if other != index)
                return others, _tf.tensor_pb2.VariantTensorDataProto.FromString(content[start:])
        raise RuntimeError(f"TensorFlow {tf.__version__} does not checkpoint a shuffle's passes.")

    def _values(self, part: Any) -> list[Any]:
        compressed = tf.io.parse_tensor(part.tensors[0].SerializeToString(), tf.variant)
        count = part.metadata.count(b"@@")
        return tf.raw_ops.UncompressElement(
            compressed=compressed, output_types=[tf.int64] * count, output_shapes=[[]] * count
        )


class SeedGenerator:
    """Gives a shuffle its seeds for each pass.

    Attributes:
        handle: What a shuffle takes as its `seed_generator`.
    """

    def __init__(self, handle: tf.Tensor, reshuffles: bool = True) -> None:
        self.handle = handle
        shuffle = tf.data.Dataset.range(0)
        variant = tf.raw_ops.ShuffleDatasetV3(
            input_dataset=shuffle._variant_tensor,
            buffer_size=1,
            seed=1,
            seed2=1,
            seed_generator=handle,
            **shuffle._flat_structure,
        )
        self._probe = _Probe(tf.data.experimental.from_variant(variant, shuffle.element_spec))
        state = self._probe.read()
        self.seeds_of_next_pass = state["seed"], state["seed2"]
        if reshuffles:
            self.passes = state[_COUNT] // 2 - 1

    @classmethod
    def create(cls, seeds: tuple[int, int]) -> "SeedGenerator":
        handle, _ = tf.raw_ops.AnonymousSeedGenerator(seed=seeds[0], seed2=seeds[1], reshuffle=True)
        return cls(handle)

    @property
    def passes(self) -> int:
        return self._probe.read()[_COUNT] // 2

    @passes.setter
    def passes(self, count: int) -> None:
        self._probe.set_count(2 * count)


class Orders:
    """The orders of one of the user's shuffles, of which its copies take the next as it would.

    Attributes:
        seeds: Those that it has, or that TensorFlow has chosen for its one order, or new ones.
    """

    def __init__(self, stage: Any, is_unread: bool) -> None:
        self._own: SeedGenerator | None = None
        self._passes = 0
        # Each copy's generator, the passes that it had when last counted, and what uses it.
        self._lent: list[tuple[SeedGenerator, int, Any]] = []
        self.seeds = secrets.randbits(62) + 1, secrets.randbits(62)
        if stages.is_seeded(stage):
            self.seeds = int(stage._seed), int(stage._seed2)
            if stages.reshuffles(stage) and not is_unread:
                self._own = _generator_of(stage)
                self._passes = 0 if self._own else _Probe(stage).read()[_COUNT] // 2 - 1
        elif stages.kind(stage) == "Shuffle" and not stages.reshuffles(stage):
            # Other seeds would move rows between this dataset and those that take the rest.
            if generator := _generator_of(stage):
                self.seeds = generator.seeds_of_next_pass
            else:
                state = _Probe(stage).read()
                self.seeds = state["seed"], state["seed2"]

    @staticmethod
    def of(stage: Any, is_unread: bool = False) -> "Orders":
        """Returns a stage's one `Orders`. With `is_unread`, nothing has iterated over it yet."""
        if _ORDERS not in vars(stage):
            vars(stage)[_ORDERS] = Orders(stage, is_unread)
        return vars(stage)[_ORDERS]

    def passes(self) -> int:
        """Counts the passes of the stage and of its copies, and moves the stage on to that."""
        counts = [generator.passes for generator, _, _ in self._lent]
        new = sum(counts) - sum(start for _, start, _ in self._lent)
        pairs = zip(self._lent, counts, strict=True)
        self._lent = [(generator, count, user) for (generator, _, user), count in pairs if user()]
        self._move(new)
        return self._passes

    def lend(self, generator: SeedGenerator, passes: int, user: object) -> None:
        """Goes to `passes`, and counts those that `generator` makes while `user` lives."""
        self._lent = [entry for entry in self._lent if entry[0] is not generator]
        self._move(passes - self.passes())
        self._lent.append((generator, passes, weakref.ref(user)))

    def _move(self, new: int) -> None:
        self._passes = (self._own.passes if self._own else self._passes) + new
        if self._own and new:
            self._own.passes = self._passes


def _generator_of(stage: Any) -> SeedGenerator | None:
    """Finds a stage's generator in its graph, unless that holds too much data to copy."""
    tensors = [t for each in stages.walk(stage) for t in vars(each).get("_tensors", ())]
    size = sum(
        t.shape.num_elements() * (64 if t.dtype.size == 0 else t.dtype.size) for t in tensors
    )
    slots = int(stage._buffer_size) if stages.kind(stage) == "Shuffle" else 0
    if size <= min(max(_QUICK_BYTES, slots * _BYTES_FOR_A_SLOT), _MAX_BYTES):
        with contextlib.suppress(tf.errors.OpError):  # Not every resource can be serialized.
            data = tf.raw_ops.DatasetToGraphV2(
                input_dataset=stage._variant_tensor, external_state_policy=1
            )
            nodes = {n.name: n for n in tf.compat.v1.GraphDef.FromString(data.numpy()).node}
            for result in (node for node in nodes.values() if node.op == "_Retval"):
                constant = nodes[nodes[result.input[0]].input[-1]].attr["value"].tensor
                handle = tf.io.parse_tensor(constant.SerializeToString(), tf.resource)
                return SeedGenerator(handle, stages.reshuffles(stage))
    return None


def with_seeds(stage: Any, inputs: list[Any], seeds: tuple[int, int], **changes: Any) -> Any:
    """Returns a copy of a shuffle that has other seeds."""
    seed, seed2 = tf.constant(seeds, tf.int64)
    return copies.copy(stage, inputs, seed=seed, seed2=seed2, **changes)
