"""Each rule against one device: on three replicas, with known and open batch sizes."""

import keras
import tensorflow as tf
from absl.testing import parameterized
from keras import ops

import strategies
from partitioning.view_harness import WIDTH, compare, compare_together, in_groups
from strategies.partitioning import rules


def rows(value):
    return tf.shape(value)[0]


def real(value):
    return tf.cast(value, tf.float32)


def images(h):
    return tf.reshape(h, [rows(h), -1, WIDTH // 2, 2])


def time_major(h):
    return tf.transpose(h, [1, 0, 2])


@tf.custom_gradient
def clipped_gradient(value):
    return tf.identity(value), lambda grad: tf.clip_by_value(grad, -0.3, 0.3)


@tf.custom_gradient
def normalised_gradient(value):
    return tf.identity(value), lambda grad: grad / tf.norm(grad)


def slope(h, w):
    with tf.GradientTape() as tape:
        tape.watch(h)
        score = tf.sqrt(tf.reduce_sum(tf.square(h @ w) + tf.reduce_mean(h) ** 2))
    return tape.gradient(score, h)


def inner_update(h, w):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(h @ w))
    return tf.tanh(h @ (w - 0.5 * tape.gradient(loss, w)))


def jacobian(h, w):
    with tf.GradientTape() as tape:
        tape.watch(first := h[:, 0])
        result = tf.tanh(first @ w)
    return tape.batch_jacobian(result, first)


def tangent(h, w):
    with tf.autodiff.ForwardAccumulator(h, tf.ones_like(h)) as accumulator:
        result = tf.reduce_mean(tf.sin(h @ w), 0)
    return accumulator.jvp(result)


def slope_in_a_branch(h, w):
    return tf.cond(tf.reduce_sum(h) < 1e6, lambda: slope(h, w), lambda: h)


def masked_twice(h, y, mask):
    return tf.reduce_sum(tf.boolean_mask(h, mask) * tf.boolean_mask(y, mask)[:, None], 0)


def added_to_zeros(chosen, values, shape):
    return tf.tensor_scatter_nd_add(tf.zeros(shape), chosen, values)


def as_segments(chosen, values, shape):
    return tf.math.unsorted_segment_sum(values, chosen[:, 0], shape[0])


def experts(h, y, w, scatter, numbers=(1,)):
    tokens, choice = tf.reshape(h, [-1, WIDTH]), tf.reshape(y, [-1])
    result = tokens
    for expert in numbers:
        chosen = tf.where(choice == expert)
        values = tf.tanh(tf.gather_nd(tokens, chosen) @ w * expert)
        result += scatter(chosen, values, tf.shape(tokens, tf.int64))
    return result


def experts_with_capacity(h, y, w):
    """Each expert takes the first tokens that choose it, as in the Switch Transformer."""
    tokens, choice = tf.reshape(h, [-1, WIDTH]), tf.one_hot(tf.reshape(y, [-1]), WIDTH)
    place = tf.cast(tf.cumsum(choice, exclusive=True), tf.int32)
    dispatch = choice[..., None] * tf.one_hot(place, 512) * real(place < 3)[..., None]
    taken = tf.einsum("tec,td->ecd", dispatch, tokens)
    return tf.einsum("ecd,tec->td", tf.tanh(taken @ (w[:, None] * w)), dispatch)


# None of these may gather anything.
STAY_LOCAL = {
    "elementwise": lambda h, y, w: tf.where(h > 0, tf.exp(h), h**2) / (2 + real(y)[..., None]),
    "select": lambda h, y, w: tf.compat.v1.where(y[:, 0] > 2, h, -h),
    "broadcast_whole": lambda h, y, w: h * real(tf.range(rows(h)))[:, None, None] + w[0],
    "bias": lambda h, y, w: tf.nn.bias_add(h, w[0]),
    "ensure_shape": lambda h, y, w: tf.ensure_shape(h, [None, None, WIDTH]),
    "sum": lambda h, y, w: tf.reduce_sum(h),
    "column_means": lambda h, y, w: tf.reduce_mean(h, 0),
    "kept_mean": lambda h, y, w: tf.reduce_mean(time_major(h), [1, 2], keepdims=True),
    "row_reductions": lambda h, y, w: tf.reduce_max(h, 1) + tf.reduce_prod(time_major(h), 0),
    "centred": lambda h, y, w: (h - tf.reduce_mean(h, 0)) / (1 + tf.math.reduce_variance(h)),
    "ratio": lambda h, y, w: tf.reduce_sum(h[..., 0] * real(y > 0)) / tf.reduce_sum(real(y > 0)),
    "linear_in_sums": lambda h, y, w: tf.stack([3 - tf.reduce_sum(h), -tf.nn.l2_loss(h) * w[0, 0]]),
    "product_of_sums": lambda h, y, w: tf.reduce_mean(h) * tf.reduce_mean(h**2) + tf.norm(w),
    "by_count": lambda h, y, w: tf.reduce_sum(h) / real(rows(h)) + real(tf.size(h)) / 100,
    "extremes": lambda h, y, w: h * real(tf.reduce_max(y) - tf.reduce_min(y, 0))[:, None],
    "any": lambda h, y, w: h * real(tf.reduce_any(y > 4)) + real(tf.reduce_all(y > 0)),
    "argmax": lambda h, y, w: ops.argmax(h, -1) + ops.argmin(h, 1)[:, :1],
    "softmax": lambda h, y, w: tf.nn.softmax(h) + tf.nn.log_softmax(h, 1),
    "logsumexp": lambda h, y, w: tf.reduce_logsumexp(h, -1),
    "top_k": lambda h, y, w: tf.math.top_k(h, 2).values + ops.sort(h)[..., :2],
    "cross_entropy": lambda h, y, w: tf.nn.sparse_softmax_cross_entropy_with_logits(y, h),
    "dense_cross_entropy": lambda h, y, w: tf.nn.softmax_cross_entropy_with_logits(
        tf.one_hot(y, WIDTH), h
    ),
    "one_hot_first": lambda h, y, w: tf.one_hot(y, 3, axis=0) * h[..., 0],
    "scans": lambda h, y, w: tf.cumsum(h, 1) + tf.reverse(h, [2]) + tf.roll(h, 1, -1),
    "split_and_join": lambda h, y, w: tf.concat(tf.split(h, 2, 1)[::-1], -1),
    "uneven_split": lambda h, y, w: tf.split(h, [1, WIDTH - 1], 2)[1],
    "stack": lambda h, y, w: tf.stack(tf.unstack(h, WIDTH, 2)[:2]),
    "squeeze": lambda h, y, w: tf.squeeze(tf.expand_dims(h, 0)[..., :1], [0, -1]),
    "slices": lambda h, y, w: h[:, 1:, None, ::2] + h[..., 0][:, -1, None, None, None],
    "slice_time_major": lambda h, y, w: time_major(h)[1, ...] + time_major(h)[None, 0, :][0],
    "slice": lambda h, y, w: tf.slice(h, [0, 1, 0], [-1, 2, 3]),
    "pad_and_tile": lambda h, y, w: tf.tile(tf.pad(h, [[0, 0], [1, 0], [0, 2]]), [1, 2, 1]),
    "broadcast_to": lambda h, y, w: tf.broadcast_to(h[:, :1], tf.shape(h)),
    "merged_rows": lambda h, y, w: tf.reshape(tf.reshape(h, [-1, WIDTH]) @ w, tf.shape(h)),
    "heads": lambda h, y, w: tf.reshape(h, [rows(y), -1, 2, WIDTH // 2]),
    "open_heads": lambda h, y, w: tf.reshape(h * 2, [-1, tf.shape(h)[1], 2, WIDTH // 2]),
    "flat_mean": lambda h, y, w: tf.reduce_mean(tf.reshape(h, [1, -1]) ** 2, 1),
    "tensordot": lambda h, y, w: tf.tensordot(h, w, 1),
    "attention": lambda h, y, w: tf.nn.softmax(tf.matmul(h, h, transpose_b=True)) @ h,
    "covariance": lambda h, y, w: tf.matmul(h[:, 0], h[:, 1], transpose_a=True),
    "einsum": lambda h, y, w: tf.einsum("btd,bsd->tbs", h, tf.einsum("...d,de->...e", h, w)),
    "einsum_over_rows": lambda h, y, w: tf.einsum("btd,bt->d", h, real(y)),
    "band": lambda h, y, w: tf.linalg.band_part(h, -1, 0),
    "look_up": lambda h, y, w: tf.gather(w, y) * tf.gather(w * 2, y) + h,
    "look_up_positions": lambda h, y, w: h + tf.gather(w, tf.range(tf.shape(h)[1])),
    "pick": lambda h, y, w: tf.gather(h, y, batch_dims=2) + tf.gather(h, 1, axis=2),
    "take_along_axis": lambda h, y, w: ops.take_along_axis(h, y[..., None], -1),
    "gather_nd": lambda h, y, w: tf.gather_nd(w * 2, y[..., None]),
    "running_sums": lambda h, y, w: tf.cumsum(h) + tf.cumsum(h, 0, True, True),
    "pick_rows": lambda h, y, w: tf.gather(h, y[:, :2] % rows(h)),
    "mask": lambda h, y, w: tf.reduce_sum(tf.sqrt(tf.boolean_mask(h, h > 0.9)) * w[0, 0]),
    "picks_nothing": lambda h, y, w: tf.reduce_sum(tf.boolean_mask(h, y < 0)),
    "one_mask_twice": lambda h, y, w: masked_twice(h, real(y), y > 2),
    "experts_by_scatter": lambda h, y, w: experts(h, y, w, tf.scatter_nd, (1, 5)),
    "experts_by_update": lambda h, y, w: experts(h, y, w, added_to_zeros),
    "experts_by_segments": lambda h, y, w: experts(h, y, w, as_segments, (5,)),
    "experts_by_capacity": lambda h, y, w: experts_with_capacity(h, y, w),
    "overwrite": lambda h, y, w: tf.tensor_scatter_nd_update(h, y[:, 0, None] % rows(h), -h),
    "segments": lambda h, y, w: tf.math.unsorted_segment_sum(h, y, WIDTH),
    "scatter": lambda h, y, w: tf.scatter_nd(y[..., None], h, [WIDTH, WIDTH]),
    "convolution": lambda h, y, w: tf.nn.max_pool2d(
        tf.nn.conv2d(images(h), tf.reshape(w, [3, 3, 2, 2]), 1, "SAME"), 2, 1, "VALID"
    ),
    "resize": lambda h, y, w: tf.image.resize(images(h), (5, 5)),
    "spectrum": lambda h, y, w: tf.abs(tf.signal.rfft(h)),
    "noise": lambda h, y, w: h + keras.random.normal(ops.shape(h), seed=1),
    "activations": lambda h, y, w: ops.silu(h) + ops.gelu(h) + ops.leaky_relu(h),
    "normalise": lambda h, y, w: tf.math.l2_normalize(h, -1) + ops.std(h, -1, keepdims=True),
    "custom_gradient": lambda h, y, w: clipped_gradient(h) @ clipped_gradient(w),
    "custom_gradient_over_rows": lambda h, y, w: normalised_gradient(h),
    "function": lambda h, y, w: tf.function(lambda a: tf.sqrt(tf.reduce_mean(a**2)))(h),
    "second_derivative": lambda h, y, w: slope(h, w),
    "inner_update": lambda h, y, w: inner_update(h, w),
    "vouched_rows": lambda h, y, w: strategies.per_replica(lambda a: tf.map_fn(tf.sin, a @ w))(h),
    "vouched_mean": lambda h, y, w: strategies.per_replica(tf.reduce_mean)(h) ** 2,
    "vouched_sum": lambda h, y, w: strategies.per_replica(tf.reduce_sum, "sum")(h),
}

NEED_ALL_ROWS = {
    "maximum": lambda h, y, w: tf.reduce_max(h, 0),
    "product": lambda h, y, w: tf.reduce_prod(1 + h / 4, 0),
    "softmax": lambda h, y, w: tf.nn.softmax(h, 0),
    "sort": lambda h, y, w: tf.sort(h, 0),
    "roll": lambda h, y, w: h * tf.roll(h, 1, 0),
    "reverse": lambda h, y, w: h * h[::-1],
    "first_row": lambda h, y, w: h - h[0],
    "join": lambda h, y, w: tf.concat([h, h**2], 0),
    "tile": lambda h, y, w: tf.tile(h, [2, 1, 1]),
    "pad": lambda h, y, w: tf.pad(h, [[1, 0], [0, 0], [0, 0]]),
    "pairs": lambda h, y, w: h[:, None] * h[None],
    "negatives": lambda h, y, w: tf.matmul(h[:, 0], h[:, 1], transpose_b=True),
    "diagonal": lambda h, y, w: tf.einsum("ii->i", h[:, 0] @ tf.transpose(h[:, 1])),
    "rows_last": lambda h, y, w: tf.reshape(h, [-1, rows(h)]),
    "reshape_time_major": lambda h, y, w: tf.reshape(time_major(h), [-1, WIDTH]),
    "branch": lambda h, y, w: tf.cond(
        tf.reduce_mean(h) > 0, lambda: clipped_gradient(h @ w), lambda: clipped_gradient(-h)
    ),
    "loop": lambda h, y, w: tf.scan(lambda a, b: tf.tanh(a @ w + b), h),
    "python": lambda h, y, w: tf.ensure_shape(tf.py_function(tf.cumsum, [h], h.dtype), h.shape),
    "traced": lambda h, y, w: tf.function(tf.cumsum).get_concrete_function(tf.TensorSpec(h.shape))(
        h
    ),
    "forced": lambda h, y, w: strategies.whole_batch(tf.sin)(h),
    "vectorised": lambda h, y, w: tf.vectorized_map(lambda row: row @ w, h),
    "jacobian": lambda h, y, w: jacobian(h, w),
    "graph_gradients": lambda h, y, w: tf.gradients(tf.norm(h @ w), h)[0],
    "forward_mode": lambda h, y, w: tangent(h, w),
    "gradient_in_a_branch": lambda h, y, w: slope_in_a_branch(h, w),
}


class RulesTest(parameterized.TestCase):
    @parameterized.named_parameters(in_groups(STAY_LOCAL, 10))
    def test_stays_local(self, functions):
        compare_together(self, functions, ("static", "open steps"))

    @parameterized.named_parameters(NEED_ALL_ROWS.items())
    def test_needs_all_rows(self, function):
        messages = compare(function)
        self.assertRegex(messages[0], r"whole batch.* at \S+test_rules.py:\d+")

    def test_every_rule_is_for_a_real_operation(self):
        self.assertContainsSubset(rules.RULES, dir(tf.raw_ops))
