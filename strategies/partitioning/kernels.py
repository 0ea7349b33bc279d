"""Cheaper ways to compute some operations on a replica's rows, with the same results."""

import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from strategies.cluster.devices import is_gpu
from strategies.partitioning.view import GlobalView
from strategies.placement.partition import length
from strategies.replicas.gradients import record_operation
from strategies.runtime.graphs import Rewired
from tfdist_values import _tf

_MANY_CLASSES = 256  # With fewer, the further operations cost more than they save.


def outputs(
    view: GlobalView,
    op: tf.Operation,
    inputs: Sequence[tf.Tensor],
    create: Callable[[Sequence[tf.Tensor]], tf.Operation],
) -> Sequence[tf.Tensor]:
    """Computes an operation of the step on local `inputs`, and shows that to the tapes."""
    if op.type == "BatchMatMulV2" and inputs[1].shape.rank == 2 and not op.get_attr("adj_x"):
        return [_as_one_product(view, inputs[0], inputs[1], op.get_attr("adj_y"))]
    if op.type == "BiasAdd" and inputs[0].shape.rank == 4 and view.lineage(inputs[1]).again:
        inputs = [_kept_apart(view, inputs[0]), inputs[1]]
    local = create(inputs)
    if op.type == "SparseSoftmaxCrossEntropyWithLogits" and _is_slow_on_cpu(view, inputs[0]):
        with _tf.record.stop_recording():  # The tapes use the kernel's own gradient.
            local = Rewired(local, outputs=_cross_entropy(inputs[0], inputs[1]))
    return _recorded(view, local)


def _recorded(view: GlobalView, op: tf.Operation) -> Sequence[tf.Tensor]:
    if view.weights.can_gather_again(op):
        return view.weights.record_use(op)
    return record_operation(op).outputs


def _kept_apart(view: GlobalView, images: tf.Tensor) -> tf.Tensor:
    """Keeps oneDNN from joining a convolution with its sharded bias, in either pass.

    The exchange of the bias lies between the two, so the graph would have a cycle.
    """

    def opaque(tensor: tf.Tensor) -> list[tf.Tensor]:  # Grappler would remove an identity.
        return [tf.ensure_shape(tensor, images.shape)]

    with _tf.record.stop_recording():
        apart = opaque(images)
    return view.replica.backward_order.record([images], apart, opaque)[0]


def _as_one_product(
    view: GlobalView, rows: tf.Tensor, matrix: tf.Tensor, adjoint: bool
) -> tf.Tensor:
    """Joins the batch axes, or the matrix would get a gradient for each, to be summed."""
    *batch, width = (length(rows, axis) for axis in range(rows.shape.rank))
    flat = tf.reshape(rows, [math.prod(batch), width])
    matrix = tf.math.conj(matrix) if adjoint and matrix.dtype.is_complex else matrix
    with _tf.record.stop_recording():
        product = tf.raw_ops.MatMul(a=flat, b=matrix, transpose_b=adjoint)
    return tf.reshape(_recorded(view, product.op)[0], [*batch, length(product, 1)])


def _is_slow_on_cpu(view: GlobalView, logits: tf.Tensor) -> bool:
    is_wide = logits.shape.rank == 2 and (logits.shape[1] or 0) >= _MANY_CLASSES
    on_cpu = not (view.compiled or is_gpu(view.replica.device))
    return is_wide and on_cpu and logits.dtype in (tf.float32, tf.float64)


def _cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
    """Returns the losses and their gradients, in under half the time of TensorFlow's CPU kernel.

    That kernel takes each exponential twice, once without vector instructions.
    """
    # Given only the extremes, it still raises its own error for a label that is out of range.
    some = tf.pad(labels, [[0, 1]])
    check = tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(
        features=tf.zeros([2, logits.shape[1]], logits.dtype),
        labels=tf.stack([tf.reduce_min(some), tf.reduce_max(some)]),
    )
    # This adds zero. TensorFlow would prune an operation that is only waited for.
    checked = labels + tf.cast(check.loss[0] < 0, labels.dtype)
    places = tf.stack([tf.range(tf.size(labels, labels.dtype)), checked], 1)
    chances = tf.nn.softmax(logits)
    # The label's own chance may underflow, but the largest cannot.
    behind = tf.reduce_max(logits, 1) - tf.gather_nd(logits, places)
    losses = behind - tf.math.log(tf.reduce_max(chances, 1))
    return [losses, tf.tensor_scatter_nd_sub(chances, places, tf.ones_like(losses))]
