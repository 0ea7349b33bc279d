"""The operations from which programs are generated.

Each takes a floating-point tensor of any rank, whose rows may lie along any axis, and a number
that chooses its settings. It returns a tensor of the same dtype.
"""

import functools

import keras
import tensorflow as tf

from strategies.partitioning import rules

OPERATIONS = {}
TABLE_ROWS = 5


def operation(function):
    OPERATIONS[function.__name__] = function
    return function


def axis(h, k):
    return k % h.shape.rank


def ids(h, below=TABLE_ROWS):
    finite = tf.where(tf.math.is_finite(h), tf.cast(h, tf.float32), 0)
    return tf.cast(tf.minimum(tf.abs(tf.stop_gradient(finite)) * 7.3, 1e6), tf.int32) % below


def other(h, k):
    """A second operand: sharded alike, broadcast, a sum over the batch, or a constant."""
    return (
        lambda: tf.cos(h),
        lambda: tf.reduce_mean(h, axis(h, k // 5), keepdims=True) + 0.37,
        lambda: tf.reduce_sum(tf.sin(h)),
        lambda: tf.constant(0.75, h.dtype),
        lambda: tf.cast(tf.range(tf.shape(h)[-1]), h.dtype) + 0.5,
    )[k % 5]()


def real(value, like):
    if value.dtype == tf.string:
        value = tf.strings.length(value)
    if value.dtype.is_complex:
        value = tf.math.real(value) + tf.math.imag(value)
    return tf.cast(value, like.dtype)


def as_dtype(h, dtype):
    if dtype == tf.string:
        return tf.strings.as_string(ids(h, 100))
    if dtype.is_complex:
        return tf.complex(tf.cast(h, tf.float64), tf.cast(tf.sin(h), tf.float64))
    return h > 0.1 if dtype.is_bool else ids(h) + 1 if dtype.is_integer else h


_ATTRIBUTES = {
    "Bucketize": {"boundaries": [-0.3, 0.4]},
    "Cast": {"DstT": tf.float32},
    "StaticRegexReplace": {"pattern": "1", "rewrite": "one"},
    "StringToHashBucketFast": {"num_buckets": 5},
    "StringToHashBucketStrong": {"num_buckets": 5, "key": [1, 2]},
    **{name: {"Tout": tf.float64} for name in ("Angle", "ComplexAbs", "Imag", "Real")},
}


def elementwise(name, h, k):
    """Calls a raw operation with operands of a dtype that its definition allows."""
    definition = tf.Graph().op_def_for_type(name)
    allowed = {a.name: a.allowed_values.list.type for a in definition.attr}
    arguments = {}
    for position, argument in enumerate(definition.input_arg):
        options = [argument.type] if argument.type else allowed[argument.type_attr] or [h.dtype]
        dtype = next(d for d in (h.dtype, tf.int32, tf.complex128, *options) if d in options)
        needs_one_shape = name in ("ApproximateEqual", "Betainc", "ClipByValue")
        value = other(h, 0 if needs_one_shape else k) + position - 1 if position else h
        value = as_dtype(value, tf.as_dtype(dtype))
        arguments[argument.name] = [value, value * 2] if argument.number_attr else value
    if name == "Complex":
        arguments["Tout"] = tf.complex128 if h.dtype == tf.float64 else tf.complex64
    return real(getattr(tf.raw_ops, name)(**arguments, **_ATTRIBUTES.get(name, {})), h)


ELEMENTWISE = {
    name: functools.partial(elementwise, name) for name in rules.RULES if rules.is_elementwise(name)
}


def variants(name, *functions):
    """Registers functions of the tensor and of one of its axes."""
    for index, function in enumerate(functions):
        OPERATIONS[f"{name}_{index}"] = lambda h, k, f=function: real(f(h, axis(h, k)), h)


def some_axes(h, k):
    return [a for a in range(h.shape.rank) if (k + 1) >> a & 1] or None


for _reduce in ("sum", "mean", "max", "min", "prod", "euclidean_norm", "logsumexp", "variance"):
    OPERATIONS[_reduce] = lambda h, k, name=_reduce: getattr(tf.math, f"reduce_{name}")(
        h, some_axes(h, k), keepdims=k % 3 > 0
    )
for _dtype in ("uint8", "int8", "uint32", "int32", "int64", "float16", "bfloat16"):
    # Small whole numbers, so that no order of the sum rounds.
    OPERATIONS[f"count_in_{_dtype}"] = lambda h, k, d=_dtype: real(
        tf.reduce_sum(tf.cast(ids(h, 2), d), some_axes(h, k)) - tf.constant(k % 3, d), h
    )

variants(
    "reduce",
    lambda h, a: tf.reduce_any(h > 0.5, a),
    lambda h, a: tf.reduce_all(h > -0.5, a),
    lambda h, a: tf.argmax(h, a),
    lambda h, a: tf.argmin(h, a),
    lambda h, a: tf.nn.l2_loss(h),
    lambda h, a: tf.reduce_mean(ids(h), a),
    lambda h, a: h - tf.reduce_mean(h, a, keepdims=True),
    lambda h, a: h / (1 + tf.reduce_sum(h * h)),
    lambda h, a: 1 - tf.reduce_mean(real(h > -9, h), a),
    lambda h, a: tf.reduce_sum(h, a) / real(tf.math.count_nonzero(h > 1.5), h),
    lambda h, a: tf.stack([tf.reduce_sum(h), -tf.reduce_mean(h), tf.ones((), h.dtype)]),
)
variants(
    "along",
    lambda h, a: tf.cumsum(h, a),
    lambda h, a: tf.math.cumprod(h, a, reverse=True),
    lambda h, a: tf.math.cumulative_logsumexp(h, a),
    lambda h, a: tf.reverse(h, [a]),
    lambda h, a: tf.roll(h, 1, a),
    lambda h, a: tf.nn.softmax(h, a),
    lambda h, a: tf.nn.log_softmax(h, a),
    lambda h, a: tf.sort(h, a),
    lambda h, a: tf.raw_ops.NthElement(input=h, n=0),
    lambda h, a: tf.split(h, [1, -1], a)[0],
    lambda h, a: tf.split(tf.concat([h, tf.sin(h)], a), 2, a)[1],
    lambda h, a: tf.unstack(tf.stack([h, tf.sin(h)], a), axis=a)[1],
    lambda h, a: tf.squeeze(tf.expand_dims(h, a), a),
    lambda h, a: tf.expand_dims(h, a),
    lambda h, a: tf.one_hot(ids(h), 3, axis=a),
    lambda h, a: tf.experimental.numpy.swapaxes(h, 0, a),
    lambda h, a: tf.transpose(h),
    lambda h, a: tf.tile(h, [1 + (i == a) for i in range(h.shape.rank)]),
    lambda h, a: tf.pad(h, [[int(i == a), 0] for i in range(h.shape.rank)]),
    lambda h, a: tf.pad(h, [[0, int(i == a)] for i in range(h.shape.rank)], constant_values=2),
    lambda h, a: tf.pad(h, [[0, int(i == a)] for i in range(h.shape.rank)], "SYMMETRIC"),
    lambda h, a: tf.broadcast_to(tf.reduce_max(h, a, keepdims=True), tf.shape(h)),
    lambda h, a: tf.broadcast_to(h, tf.concat([[2], tf.shape(h)], 0)),
    lambda h, a: tf.nn.bias_add(h, tf.ones(h.shape[-1], h.dtype)),
    lambda h, a: tf.bitcast(ids(h), tf.uint8),
    lambda h, a: tf.ensure_shape(h, h.shape),
    lambda h, a: tf.compat.v1.where(h > 0, h, tf.sin(h)),
    lambda h, a: tf.debugging.check_numerics(h, "not finite"),
)
variants(
    "index",
    lambda h, a: h[(*[slice(None)] * a, 0)],
    lambda h, a: h[(*[slice(None)] * a, slice(None, None, 2), None)],
    lambda h, a: h[..., -1:],
    lambda h, a: h[:1],
    lambda h, a: tf.slice(
        h, [0] * h.shape.rank, [1 if i == a else -1 for i in range(h.shape.rank)]
    ),
    lambda h, a: tf.gather(h, [0, 0], axis=a),
    lambda h, a: tf.gather(h, ids(h, tf.shape(h)[-1]), batch_dims=h.shape.rank - 1),
    lambda h, a: tf.gather(tf.range(TABLE_ROWS, dtype=tf.float32), ids(h)),
    lambda h, a: tf.gather_nd(tf.range(TABLE_ROWS, dtype=tf.float32), ids(h)[..., None]),
    lambda h, a: tf.scatter_nd(ids(h)[..., None], h, [TABLE_ROWS]),
    lambda h, a: tf.math.unsorted_segment_sum(h, ids(h), TABLE_ROWS),
    lambda h, a: tf.concat([tf.boolean_mask(h, h > 0), [0]], 0),
    lambda h, a: tf.unique(tf.reshape(ids(h), [-1])).y,
    lambda h, a: tf.sparse.to_dense(tf.sparse.from_dense(tf.nn.relu(h))),
    lambda h, a: (tf.RaggedTensor.from_tensor(h) * 2).to_tensor(),
)
variants(
    "reshape",
    lambda h, a: tf.reshape(h, [-1]),
    lambda h, a: tf.reshape(h, [-1, tf.shape(h)[a]]),
    lambda h, a: tf.reshape(h, [tf.shape(h)[a], -1]),
    lambda h, a: tf.reshape(tf.transpose(h), tf.shape(h)),
    lambda h, a: tf.reshape(h, [-1, 2]),
    lambda h, a: tf.reshape(h, [1, tf.size(h)]),
    lambda h, a: tf.reshape(tf.reshape(h, [-1, tf.shape(h)[-1]]), tf.shape(h, tf.int64)),
    lambda h, a: h * real(tf.shape(h, tf.int64)[a] * 3_000_000_000 // 1_000_000_000, h),
    lambda h, a: h + tf.ones(tf.shape_n([h, h])[1][a:], h.dtype),
)


def images(h):
    flat = tf.reshape(tf.cast(h, tf.float32), [tf.shape(h)[0], -1, 1, 1])
    return tf.concat([flat, tf.sin(flat)], 1) * tf.reshape(tf.range(1.0, 7) / 6, [2, 3])


def filters(*shape):
    return tf.random.stateless_normal(shape, [1, 2])


def squares(h):
    return tf.linalg.band_part(
        tf.tanh(h[..., None, None]) * tf.ones((2, 2), h.dtype), -1, 0
    ) + 3 * tf.eye(2, dtype=h.dtype)


def scores(h):
    return tf.reshape(tf.stack([h, tf.sin(h)], -1), [-1, 2])


def spectrum(h):
    return tf.signal.fft2d(tf.signal.fft(as_dtype(squares(h), tf.complex128)))


def volumes(h):
    return images(h)[:, None]


variants(
    "product",
    lambda h, a: tf.matmul(h, h, transpose_a=True),
    lambda h, a: tf.matmul(h, tf.sin(h), transpose_b=True),
    lambda h, a: tf.raw_ops.BatchMatMulV3(x=h, y=h, adj_x=True, Tout=h.dtype),
    lambda h, a: tf.tensordot(h, tf.ones([tf.shape(h)[a], 2], h.dtype), [[a], [0]]),
    lambda h, a: tf.einsum("i...,i...->...", h, tf.cos(h)),
    lambda h, a: tf.einsum("...i,...j->j...", h, tf.cos(h)),
    lambda h, a: tf.linalg.det(squares(h)),
    lambda h, a: tf.linalg.diag_part(tf.linalg.inv(squares(h))),
    lambda h, a: tf.linalg.cholesky(tf.matmul(squares(h), squares(h), transpose_b=True))[..., 1, 0],
    lambda h, a: tf.signal.ifft(tf.signal.ifft2d(spectrum(h)))[..., 0, 0],
    lambda h, a: tf.signal.irfft(tf.signal.rfft(squares(h)))[..., 0, 0],
    lambda h, a: tf.signal.irfft2d(tf.signal.rfft2d(squares(h)))[..., 0, 0],
    lambda h, a: tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(-scores(h)), scores(h)),
    lambda h, a: tf.nn.sparse_softmax_cross_entropy_with_logits(ids(scores(h)[:, 0], 2), scores(h)),
    lambda h, a: tf.math.in_top_k(ids(scores(h)[:, 0], 2), tf.cast(scores(h), tf.float32), 1),
)
variants(
    "image",
    lambda h, a: tf.nn.conv2d(images(h), filters(2, 2, 3, 2), 1, "SAME"),
    lambda h, a: tf.nn.depthwise_conv2d(images(h), filters(2, 2, 3, 1), [1] * 4, "VALID"),
    lambda h, a: tf.nn.conv2d_transpose(images(h), filters(2, 2, 3, 3), tf.shape(images(h)), 1),
    lambda h, a: tf.nn.conv3d(volumes(h), filters(1, 2, 2, 3, 1), [1] * 5, "VALID")[:, 0],
    lambda h, a: tf.nn.conv3d_transpose(
        volumes(h), filters(1, 1, 1, 3, 3), tf.shape(volumes(h)), 1
    )[:, 0],
    lambda h, a: (
        tf.nn.avg_pool2d(images(h), 2, 1, "SAME") + tf.nn.max_pool2d(images(h), 2, 1, "SAME")
    ),
    lambda h, a: tf.nn.max_pool3d(tf.nn.avg_pool3d(volumes(h), 2, 1, "SAME"), 2, 1, "SAME")[:, 0],
    lambda h, a: tf.nn.depth_to_space(tf.nn.space_to_depth(images(h), 2), 2),
    lambda h, a: tf.image.extract_patches(images(h), [1, 2, 2, 1], [1] * 4, [1] * 4, "VALID"),
    lambda h, a: tf.nn.lrn(images(h)),
    lambda h, a: tf.image.resize(images(h), (3, 3), ("area", "bicubic", "bilinear")[a % 3]),
    lambda h, a: tf.image.resize(tf.image.resize(images(h), (3, 3), "nearest"), (2, 2), "lanczos3"),
    lambda h, a: tf.image.hsv_to_rgb(tf.image.rgb_to_hsv(tf.sigmoid(images(h)))),
    lambda h, a: tf.image.adjust_hue(tf.image.adjust_saturation(tf.sigmoid(images(h)), 0.5), 0.1),
    lambda h, a: tf.image.adjust_contrast(images(h), 0.5),
    lambda h, a: keras.ops.image.affine_transform(
        images(h), tf.constant([1, 0.1, 0, 0, 1, 0.3, 0, 0])
    ),
    lambda h, a: tf.compat.v1.nn.fused_batch_norm(images(h), filters(3), filters(3))[a % 3],
)
variants(
    "draw",
    lambda h, a: h + tf.random.normal(tf.shape(h), dtype=h.dtype),
    lambda h, a: h * tf.random.uniform(tf.shape(h)[a:], dtype=h.dtype, seed=3),
    lambda h, a: h + tf.random.truncated_normal(tf.shape(h), dtype=h.dtype),
    lambda h, a: h * real(tf.random.uniform(tf.shape(h), 1, 9, (tf.int32, tf.int64)[a % 2]), h),
    lambda h, a: h * real(tf.random.gamma(tf.shape(h), 2.0), h),
    lambda h, a: tf.gather(h, tf.random.shuffle(tf.range(tf.shape(h)[0]))),
    lambda h, a: tf.random.categorical(scores(h), 1)[:, 0],
    lambda h, a: tf.nn.dropout(h, 0.4),
    lambda h, a: keras.random.dropout(h, 0.4, seed=a),
    lambda h, a: h + tf.random.stateless_normal(tf.shape(h), [a, 1], dtype=h.dtype, alg="philox"),
    lambda h, a: tf.cond(tf.reduce_sum(h) < 1e9, lambda: tf.nn.dropout(h, 0.3), lambda: h),
)


@tf.custom_gradient
def halved_gradient(h):
    return tf.identity(h), lambda grad: (grad - tf.reduce_mean(grad)) / 2


variants(
    "control",
    lambda h, a: tf.cond(tf.reduce_sum(h) > 0.123, lambda: tf.sin(h), lambda: h * h),
    lambda h, a: tf.while_loop(lambda i, _: i < 2, lambda i, s: (i + 1, tf.sin(s) * h), (0, h))[1],
    lambda h, a: tf.switch_case(tf.constant(a), [lambda: tf.tanh(h), lambda: -h]),
    lambda h, a: tf.map_fn(tf.sin, h),
    lambda h, a: tf.function(lambda x: x - tf.reduce_mean(x, a, keepdims=True))(h),
    lambda h, a: halved_gradient(h),
    lambda h, a: tf.recompute_grad(lambda x: tf.sin(x) * tf.reduce_mean(x))(h),
)
