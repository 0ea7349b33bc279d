"""Rules for matrix products."""

from collections.abc import Hashable

import tensorflow as tf

from strategies.partitioning.rules.query import Query, Split, by_labels, from_the_end, rule


@rule("BatchMatMulV2 BatchMatMulV3 MatMul")
def _matmul(query: Query) -> Split | None:
    op = query.op
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    inputs = [
        [*from_the_end(tensor.shape.rank - 2), *(pair[::-1] if op.get_attr(flag) else pair)]
        for tensor, flag, pair in zip(op.inputs, flags, ("ij", "jk"), strict=True)
    ]
    return by_labels(query, inputs, [*from_the_end(op.outputs[0].shape.rank - 2), "i", "k"])


@rule("Einsum")
def _einsum(query: Query) -> Split | None:
    def labels(text: str, tensor: tf.Tensor) -> list[Hashable]:
        first, _, last = text.partition("...")
        return [*first, *from_the_end(tensor.shape.rank - len(first + last)), *last]

    inputs, output = query.op.get_attr("equation").decode().split("->")
    by_input = list(map(labels, inputs.split(","), query.op.inputs))
    return by_labels(query, by_input, labels(output, query.op.outputs[0]))
