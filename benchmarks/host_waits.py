"""Counts how often a card would wait for the host in a step of `fit`, with no GPU.

python benchmarks/host_waits.py

CPU:0 stands for the host, two more virtual CPUs for cards, and TensorFlow's ring for NCCL. In the
partitioned graphs of a real step, it finds the chain of dependent operations with the most
crossings between host and card. Each waits for the card's stream, even if it carries no bytes.
"""

import functools
import graphlib
import os
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

import strategies

CARDS = ["CPU:1", "CPU:2"]
WIDTH = 32


class Counts(NamedTuple):
    """Of one step: the first card's collectives, and the most that lie on any one chain."""

    collectives: int
    crossings: int
    callbacks_after_a_card: int


def dense(layers=2, norm=None, outputs=1):
    inputs = hidden = keras.Input((WIDTH,))
    for _ in range(layers):
        hidden = keras.layers.Dense(WIDTH, "tanh")(hidden)
        hidden = (
            hidden if norm is None else keras.layers.BatchNormalization(synchronized=norm)(hidden)
        )
    return keras.Model(inputs, [keras.layers.Dense(1)(hidden) for _ in range(outputs)])


def embedding():
    inputs = keras.Input((WIDTH,))
    rows = keras.layers.Embedding(4, 2, mask_zero=True)(keras.ops.cast(inputs, "int32"))
    return keras.Model(inputs, [keras.layers.Dense(1)(keras.layers.GlobalAveragePooling1D()(rows))])


# Each with the size of its buckets.
MODELS = {
    "Two Dense layers": (dense, 0),
    "With batch norm": (functools.partial(dense, norm=False), 0),
    "With synchronised batch norm": (functools.partial(dense, norm=True), 0),
    "Three losses": (functools.partial(dense, outputs=3), 0),
    "Four buckets": (functools.partial(dense, layers=4), 4 * WIDTH * WIDTH),
    "An embedding": (embedding, 0),
}


def graphs_of_a_step(strategy, build):
    """Returns the partitioned graphs of the largest function that a step of `fit` runs."""
    with strategy.scope():
        model = build()
        model.compile("adam", ["mse"] * len(model.outputs), jit_compile=False)
    x, y = np.ones((8, WIDTH), "float32"), [np.ones((8, 1), "float32")] * len(model.outputs)
    context.enable_run_metadata()
    try:
        context.export_run_metadata()  # Drops the graphs that an earlier trace has left.
        model.fit(x, y, batch_size=4, verbose=0)
        functions = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    # An operation on any other thread, such as the watchdog's, can split a function's record in
    # two. So its graphs are found by the tensors that they send each other.
    graphs = [graph for function in functions for graph in function.partition_graphs]
    found = [max(graphs, key=lambda graph: len(graph.node))]
    for known in found:
        for graph in graphs:
            if transfers(graph) & transfers(known) and device(graph) not in map(device, found):
                found.append(graph)
    return found


def transfers(graph):
    return {node.attr["tensor_name"].s for node in graph.node if node.op.endswith(("Send", "Recv"))}


def device(graph):
    return graph.node[0].device


def is_host(name):
    return name.endswith("CPU:0")


def is_collective(node):
    return node.op.startswith("Collective") or "tfdist_all_" in node.attr["f"].func.name


def count(graphs):
    nodes = {(i, node.name): node for i, graph in enumerate(graphs) for node in graph.node}
    sends = {n.attr["tensor_name"].s: key for key, n in nodes.items() if n.op.endswith("Send")}
    needs = {}
    for key, node in nodes.items():
        needs[key] = [(key[0], name.lstrip("^").partition(":")[0]) for name in node.input]
        if node.op.endswith("Recv"):
            needs[key].append(sends[node.attr["tensor_name"].s])
    crossings, after_a_card = {}, {}
    for key in graphlib.TopologicalSorter(needs).static_order():
        node = nodes[key]
        ends = [node.attr[end].s.decode() for end in ("send_device", "recv_device")]
        crosses = node.op.endswith("Send") and is_host(ends[0]) != is_host(ends[1])
        crossings[key] = crosses + max((crossings[need] for need in needs[key]), default=0)
        after_a_card[key] = not is_host(node.device) or any(map(after_a_card.get, needs[key]))
    return Counts(
        sum(is_collective(node) and node.device.endswith(CARDS[0]) for node in nodes.values()),
        max(crossings.values()),
        sum("PyFunc" in node.op and after_a_card[key] for key, node in nodes.items()),
    )


def main():
    os.environ["TFDIST_CPUS_AS_GPUS"] = "1"
    print("| A step of `fit` | Collectives, ours / stock | Crossings, ours / stock |")
    print("| --- | --- | --- |")
    strategies.MirroredStrategy(CARDS)  # It makes the virtual CPUs.
    # Two of stock's would use the same keys for their collectives.
    stock = tf.distribute.MultiWorkerMirroredStrategy._from_local_devices(CARDS)
    for name, (build, size) in MODELS.items():
        stock.extended._communication_options.bytes_per_pack = size
        pair = strategies.MirroredStrategy(CARDS, bytes_per_pack=size), stock
        ours, theirs = (count(graphs_of_a_step(strategy, build)) for strategy in pair)
        cells = (f"{a} / {b}" for a, b in zip(ours[:2], theirs[:2], strict=True))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
