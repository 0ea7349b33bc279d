"""Times the kernels that a worker's step cannot do without: floors.py photos|clicks FOLDER.

Nothing else is counted: no normalisation, activation, random number, exchange or Python.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

from timing import median_ms  # isort: skip  It must pin the process first.

import keras
import tensorflow as tf
from whole_job_data import BATCH, IDS, SIDE, arrays
from whole_job_keras import MODELS

from strategies.runtime.graphs import add_ancestors


def graph_ms(function: Callable[[], object]) -> float:
    return median_ms(tf.function(function, autograph=False), 15)


def products_ms(model: keras.Model, rows: int) -> float:
    """Returns the time of a step's matrix products and convolutions, forward and backward."""

    def gradients(x: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(model(x)))
        return tape.gradient(loss, model.trainable_weights)

    (x,) = model.inputs
    traced = tf.function(gradients).get_concrete_function(tf.zeros([rows, *x.shape[1:]], x.dtype))
    needed = add_ancestors(set(), [tensor.op for tensor in traced.outputs])
    return graph_ms(repeating([op for op in needed if op.type.startswith(("Conv2D", "MatMul"))]))


def repeating(ops: list[tf.Operation]) -> Callable[[], list[tf.Tensor]]:
    """Returns a function that runs each operation on random numbers of its inputs' shapes."""

    def stand_in(tensor: tf.Tensor) -> tf.Tensor:
        if tensor.dtype.is_floating:
            return tf.random.normal(tensor.shape)
        return tf.constant(tensor.op.inputs[tensor.value_index].shape)  # It comes from a ShapeN.

    def again(op: tf.Operation, inputs: list[tf.Tensor]) -> tf.Tensor:
        graph, attrs = tf.compat.v1.get_default_graph(), dict(op.node_def.attr)
        inputs = list(map(tf.identity, inputs))
        return graph._create_op_internal(op.type, inputs, attrs=attrs).outputs[0]

    given = [list(map(stand_in, op.inputs)) for op in ops]
    return lambda: list(map(again, ops, given))


def decoding_ms(folder: str, rows: int) -> float:
    files = [path.read_bytes() for path in sorted(Path(folder, "all").glob("*/*.jpg"))[:rows]]
    images = tf.data.Dataset.from_tensor_slices(files).map(tf.io.decode_jpeg).repeat()
    batches = iter(images.map(lambda image: tf.image.resize(image, (SIDE, SIDE))).batch(rows))
    return median_ms(lambda: next(batches), 15)


def table_rows_ms() -> float:
    """Returns the time to read and write a batch's distinct rows of a table and of one slot."""
    tables = [tf.Variable(tf.ones([IDS, 32])) for _ in range(2)]
    rows = tf.data.Dataset.from_tensor_slices(arrays("clicks")[0])
    batches = iter(rows.batch(BATCH["clicks"]).repeat())

    def touch() -> None:
        ids = tf.unique(tf.reshape(next(batches), [-1]))[0]
        for table in tables:
            table.scatter_update(tf.IndexedSlices(table.sparse_read(ids), ids))

    return graph_ms(touch)


def main(job: str, folder: str) -> None:
    rows = BATCH[job] // 2
    rest = decoding_ms(folder, rows) if job == "photos" else table_rows_ms()
    print("RESULT", json.dumps([products_ms(MODELS[job](), rows), rest]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
