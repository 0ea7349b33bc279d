"""The work that turns tickets into elements: the user's maps and batches, put off until needed."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from strategies.inputs import batch_spec, stages
from strategies.inputs.rewriting import copies, tfrecords
from strategies.inputs.rewriting.draws import Draws
from strategies.inputs.rewriting.functions import restored
from tfdist_values import _tf

_NAME_BYTES = 64


class Work:
    """A tree that mirrors the pipeline. Each node's ticket holds the tickets of its parts.

    Attributes:
        parts: The work on this node's inputs.
        stage: The user's stage that this node runs, if any.
    """

    def __init__(self, parts: Sequence["Work"] = (), stage: Any = None) -> None:
        self.parts, self.stage = parts, stage

    def apply(self, tickets: tf.data.Dataset, is_single: bool) -> tf.data.Dataset:
        """Returns an element for each ticket. `is_single` says that there is at most one."""
        raise NotImplementedError

    def split(self, ticket: Any) -> Sequence[Any]:
        """Returns each part's ticket."""
        return [ticket]

    def key(self, ticket: Any) -> list[Any]:
        """Returns the tensors that tell which rows a ticket stands for, alike on every worker."""
        pairs = zip(self.parts, self.split(ticket), strict=True)
        return [tensor for part, own in pairs for tensor in part.key(own)]

    def owners(self, ticket: Any) -> tf.Tensor:
        """Returns the workers that alone have a ticket's rows, for work that `is_cached`."""
        pairs = zip(self.parts, self.split(ticket), strict=True)
        return next(part.owners(own) for part, own in pairs if part.is_cached)

    @property
    def is_cached(self) -> bool:
        return any(part.is_cached for part in self.parts)

    def nodes(self) -> list["Work"]:
        return [*(node for part in self.parts for node in part.nodes()), self]

    def mark(self, ticket: Any) -> tf.Tensor:
        return batch_spec.fingerprint(self.key(ticket))


class Ready(Work):
    """No work: the ticket is the element.

    Attributes:
        is_read: Whether it comes from files. Otherwise its strings may be paths, under any root.
    """

    def __init__(self, is_read: bool) -> None:
        super().__init__()
        self.is_read = is_read

    def apply(self, tickets: tf.data.Dataset, is_single: bool) -> tf.data.Dataset:
        return tickets

    def key(self, ticket: Any) -> list[Any]:
        leaves = [leaf for leaf in tf.nest.flatten(ticket) if leaf is not None]
        tensors = tf.nest.flatten(leaves, expand_composites=True)
        return [t if self.is_read or t.dtype != tf.string else _basename(t) for t in tensors]


def _basename(paths: tf.Tensor) -> tf.Tensor:
    lengths = tf.minimum(tf.strings.length(paths), _NAME_BYTES)
    flat = tf.reshape(lengths, [-1])
    ends = tf.strings.substr(tf.reshape(paths, [-1]), -flat, flat)
    return tf.strings.regex_replace(ends, r"^\C*/", "")


class Constant(Work):
    """The element of `from_tensors`, which may be too large to stand in every ticket."""

    def apply(self, tickets: tf.data.Dataset, is_single: bool) -> tf.data.Dataset:
        return tf.data.Dataset.zip(tickets, self.stage.repeat()).map(lambda _, value: value)

    def key(self, ticket: Any) -> list[Any]:
        return [ticket]


class Record(Work):
    """Reads a record from its place in a TFRecord file."""

    def apply(self, tickets: tf.data.Dataset, is_single: bool) -> tf.data.Dataset:
        return tickets.flat_map(tfrecords.read)

    def key(self, ticket: Any) -> list[Any]:
        return [tfrecords.checksums(ticket)]


class Mapped(Work):
    """A map whose ticket is its input's."""

    def apply(self, tickets: tf.data.Dataset, is_single: bool) -> tf.data.Dataset:
        return copies.copy(self.stage, [self.parts[0].apply(tickets, is_single)])


class Drawn(Work):
    """A map whose ticket is its input's, and the random numbers for it."""

    def __init__(self, part: Work, stage: Any, draws: Draws) -> None:
        super().__init__([part], stage)
        self.draws = draws

    def apply(self, tickets: tf.data.Dataset, is_single: bool) -> tf.data.Dataset:
        elements = self.parts[0].apply(each(tickets, lambda ticket: ticket[0]), is_single)
        calls = getattr(self.stage, "_num_parallel_calls", None)
        return tf.data.Dataset.zip((elements, tickets)).map(
            lambda element, ticket: self.draws.finish(element, ticket[1:]), calls
        )

    def split(self, ticket: Any) -> Sequence[Any]:
        return ticket[:1]


class Batched(Work):
    """A batch whose ticket is the batch of its rows' tickets.

    Attributes:
        are_full: Whether several batches may be taken apart together, as none of them is short.
    """

    def __init__(self, part: Work, stage: Any, are_full: bool) -> None:
        super().__init__([part], stage)
        self.are_full = are_full

    def apply(self, tickets: tf.data.Dataset, is_single: bool) -> tf.data.Dataset:
        if is_single or self.are_full:
            return copies.copy(self.stage, [self.parts[0].apply(tickets.unbatch(), False)])
        spec = tickets.element_spec
        return tickets.flat_map(
            lambda *ticket: self.apply(
                tf.data.Dataset.from_tensors(stages.element_of(spec, ticket)), True
            )
        )

    def apply_to_slice(self, tickets: tf.data.Dataset) -> tf.data.Dataset:
        """Is `apply` for some rows of one batch, which are no remainder to be dropped."""
        return self.parts[0].apply(tickets.unbatch(), False).batch(self.stage._batch_size)


class Zipped(Work):
    """A zip whose ticket is a tuple of its inputs'."""

    def apply(self, tickets: tf.data.Dataset, is_single: bool) -> tf.data.Dataset:
        inputs = [
            part.apply(each(tickets, operator.itemgetter(index)), is_single)
            for index, part in enumerate(self.parts)
        ]
        return copies.copy(self.stage, inputs)

    def split(self, ticket: Any) -> Sequence[Any]:
        return ticket


class Packed(Work):
    """Its ticket is (mark, owner, a string for each tensor of its part's ticket).

    That has a fixed shape, so it can be batched whatever the part's is, and can be left blank.

    Attributes:
        spec: The type of the part's ticket.
        is_owned: Whether the strings are blank on all workers but the owner.
    """

    def __init__(self, part: Work, spec: Any, is_owned: bool) -> None:
        super().__init__([part])
        self.spec, self.is_owned = spec, is_owned

    def apply(self, tickets: tf.data.Dataset, is_single: bool) -> tf.data.Dataset:
        unpacked = tickets.map(lambda mark, owner, strings: unpack(self.spec, strings))
        return self.parts[0].apply(unpacked, is_single)

    def key(self, ticket: Any) -> list[Any]:
        return [ticket[0]]

    def owners(self, ticket: Any) -> tf.Tensor:
        return ticket[1]

    @property
    def is_cached(self) -> bool:
        return self.is_owned


class Chosen(Work):
    """Elements from several branches. Its ticket is (mark, branch, that one's ticket packed).

    Attributes:
        specs: The type of each branch's ticket.
    """

    def __init__(self, parts: Sequence[Work], specs: Sequence[Any]) -> None:
        super().__init__(parts)
        self.specs = specs

    def ticket(self, branch: int, own: Any) -> tuple[tf.Tensor, ...]:
        packed = tf.io.serialize_tensor(pack(self.specs[branch], own))
        return self.parts[branch].mark(own), tf.constant(branch, tf.int64), packed

    def apply(self, tickets: tf.data.Dataset, is_single: bool) -> tf.data.Dataset:
        def elements(index: int) -> tf.data.Dataset:
            own = tickets.filter(lambda mark, branch, packed: branch == index).map(
                lambda mark, branch, packed: unpack(
                    self.specs[index], tf.io.parse_tensor(packed, tf.string)
                )
            )
            return self.parts[index].apply(own, is_single)

        branches = list(map(elements, range(len(self.parts))))
        choices = tickets.map(lambda mark, branch, packed: branch)
        return tf.data.Dataset.choose_from_datasets(branches, choices)

    def key(self, ticket: Any) -> list[Any]:
        return list(ticket[:2])


def each(dataset: tf.data.Dataset, function: Callable[[Any], Any]) -> tf.data.Dataset:
    """Maps a function that takes an element whole, even if it is a tuple."""
    spec = dataset.element_spec
    return dataset.map(lambda *arguments: function(stages.element_of(spec, arguments)))


def pack(spec: Any, value: Any) -> tf.Tensor:
    tensors = _tf.structure.to_tensor_list(spec, value)
    return tf.stack([tf.io.serialize_tensor(tensor) for tensor in tensors])


def unpack(spec: Any, strings: tf.Tensor) -> Any:
    flat = _tf.structure.get_flat_tensor_specs(spec)
    return restored(spec, [tf.io.parse_tensor(strings[i], s.dtype) for i, s in enumerate(flat)])
