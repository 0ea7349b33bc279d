"""More programs that depend on the whole batch: random numbers, state, wrappers, own pipelines."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import strategies
from cases.batch_cases import compiled, mlp, pictures, regression, segmenter
from cases.keras_cases import BATCH, WIDTH, batches, flat, prefixed, train


def both_modes(strategy, build, loss, *data, **options):
    result = {}
    for eager in (False, True):
        model = compiled(strategy, build, loss, run_eagerly=eager, **options)
        result |= prefixed(f"eager={eager}", train(model, *data, epochs=1))
    return result


def stepping(step, *stack):
    """A builder of a model whose `train_step` is `step(model, x, y)`."""

    class Custom(keras.Sequential):
        def train_step(self, data):
            return step(self, *data)

    stack = stack or (lambda: layers.Dense(8, "tanh"), lambda: layers.Dense(1))
    return lambda: Custom([keras.Input((WIDTH,)), *(make() for make in stack)])


def descend(model, tape, loss):
    model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


class Block(layers.Layer):
    """A transformer block as people write it, with learnt positions."""

    def __init__(self, width=8, heads=2, positions=16):
        super().__init__()
        self.heads, self.positions = heads, layers.Embedding(positions, width)
        self.inner, self.outer = layers.Dense(3 * width), layers.Dense(width)
        self.norm = layers.LayerNormalization()

    def call(self, x):
        rows, steps, width = tf.shape(x)[0], tf.shape(x)[1], x.shape[-1]
        x = x + self.positions(tf.range(steps))
        split = tf.reshape(self.inner(self.norm(x)), [rows, steps, self.heads, -1])
        query, key, value = tf.split(tf.transpose(split, [0, 2, 1, 3]), 3, -1)
        future = 1 - tf.linalg.band_part(tf.ones([steps, steps]), -1, 0)
        scores = tf.nn.softmax(tf.matmul(query, key, transpose_b=True) - 1e9 * future)
        joined = tf.reshape(tf.transpose(scores @ value, [0, 2, 1, 3]), [-1, steps, width])
        return x + self.outer(ops.silu(joined))


def token_loss(truth, logits):
    losses = keras.losses.sparse_categorical_crossentropy(truth, logits, from_logits=True)
    mask = tf.cast(truth > 0, tf.float32)
    return tf.reduce_sum(losses * mask) / tf.reduce_sum(mask)


def language_model(words=10):
    stack = [layers.Embedding(10, 8), Block(), layers.Dense(words)]
    return keras.Sequential([keras.Input((None,), dtype="int32"), *stack])


def tokens(rows, steps=5):
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, steps + 1, (rows, 1))
    return (rng.integers(1, 10, (rows, steps)) * (np.arange(steps) < lengths)).astype("int32")


def case_transformer_with_adam(strategy):
    """Adam squares a sparse gradient's entries, so each position must be listed just once."""
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = language_model()
        model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), token_loss)
    return train(model, tokens(25), tokens(25), epochs=1)


def case_mixing_rows_at_random(strategy):
    """Seeded Keras streams give a step's own draws the one-device numbers."""

    def step(model, x, y):
        order = ops.argsort(keras.random.uniform(ops.shape(x)[:1], seed=model.seeds))
        noisy = x + keras.random.normal(ops.shape(x), stddev=0.1, seed=outside)
        with tf.GradientTape() as tape:
            guess = model(0.7 * noisy + 0.3 * ops.take(noisy, order, 0))
            loss = ops.sqrt(ops.mean((guess - 0.7 * y - 0.3 * ops.take(y, order, 0)) ** 2))
        descend(model, tape, loss)
        return {"loss": loss, "largest": ops.max(noisy), "rows": ops.shape(x)[0]}

    def build():
        model = stepping(step)()
        model.seeds = keras.random.SeedGenerator(3)
        return model

    outside = keras.random.SeedGenerator(4)
    return both_modes(strategy, build, None, *regression(25))


def case_unseeded_draws_agree(strategy):
    """Invariant: whatever a step draws for the whole batch, every replica has the same."""

    class Drawing(keras.Model):
        def __init__(self):
            super().__init__()
            self.kept = self.add_weight((3,), "zeros", trainable=False)
            self.built = True

        def train_step(self, data):
            draws = [tf.random.normal(()), tf.random.shuffle(tf.range(99.0))[0], 0.0]
            if not tf.executing_eagerly():
                draws[2] = tf.numpy_function(np.random.default_rng().random, [], tf.float64)
            self.kept.assign(tf.stack([tf.cast(draw, tf.float32) for draw in draws]))
            return {}

    for eager in (False, True):
        model = compiled(strategy, Drawing, None, run_eagerly=eager)
        tf.random.set_seed(None)
        seen = []
        for _ in range(2):
            model.train_on_batch(np.zeros((5, 1)))
            copies = strategy.gather(strategy.run(lambda m=model: m.kept.value[None]), 0).numpy()
            assert np.ptp(copies, axis=0).max() == 0, copies
            seen.append(copies[0, 0])
        assert seen[0] != seen[1]


def case_counts_read_before_the_step(strategy):
    count = strategy.num_replicas_in_sync
    inverse, each = 1 / count, BATCH // count

    def step(model, x, y):
        context = tf.distribute.get_replica_context()
        with tf.GradientTape() as tape:
            errors = tf.square(model(x) - y)
            loss = tf.reduce_mean(errors) * inverse + ops.mean(errors) / (2 * count)
            loss += tf.reduce_sum(errors) / each / tf.cast(count, tf.float32)
            loss += tf.nn.compute_average_loss(errors[:, 0], global_batch_size=each * count)
            loss += tf.reduce_mean(context.all_gather(errors, 0)) / float(count)
            loss /= 4
        descend(model, tape, loss)
        merged = context.merge_call(lambda s, value: s.reduce("SUM", value, None), (loss,))
        return {"loss": context.all_reduce("SUM", loss), "merged": merged}

    return both_modes(strategy, stepping(step), None, *regression(24))


def case_optimizer_that_overrides_apply(strategy):
    class Normalised(keras.optimizers.SGD):
        def apply(self, grads, trainable_variables=None):
            return super().apply([g / tf.norm(g) for g in grads], trainable_variables)

    result = {}
    for eager in (False, True):
        model = compiled(strategy)
        model.compile(Normalised(0.05, gradient_accumulation_steps=2), "mse", run_eagerly=eager)
        result |= prefixed(f"eager={eager}", train(model, *regression(37), epochs=1))
    return result


def case_sparse_gradients_clipped_by_hand(strategy):
    def step(model, x, y):
        with tf.GradientTape() as tape:
            loss = ops.mean((model(ops.cast(ops.abs(x), "int32")) - y) ** 2)
        grads, norm = tf.clip_by_global_norm(tape.gradient(loss, model.trainable_weights), 0.3)
        model.optimizer.apply(grads, model.trainable_weights)
        return {"norm": norm}

    build = stepping(step, lambda: layers.Embedding(5, 2), layers.Flatten, lambda: layers.Dense(1))
    return both_modes(strategy, build, None, *regression(25))


def case_metrics_with_state_of_their_own(strategy):
    class Smallest(keras.metrics.Metric):
        def __init__(self):
            super().__init__(name="smallest")
            self.value = self.add_variable((), keras.initializers.Constant(np.inf))
            self.batches = self.add_variable((), "zeros", dtype="int32")

        @tf.function
        def update_state(self, truth, guess, sample_weight=None):
            if tf.reduce_min(guess) < self.value:
                self.value.assign(tf.reduce_min(guess))
            self.batches.assign_add(1)

        def reset_state(self):
            self.value.assign(np.inf)
            self.batches.assign(0)

        def result(self):
            return {"smallest": self.value, "batches": self.batches}

    def overlap(truth, guess):
        return ops.sum(ops.abs(truth * guess)) / ops.sum(ops.abs(truth))

    data = regression(25)
    return both_modes(strategy, mlp, "mse", *data, metrics=lambda: [Smallest(), overlap])


def case_tracker_made_outside_the_scope(strategy):
    tracker = keras.metrics.Sum()

    def step(model, x, y):
        tracker.update_state(model(x))
        return {"total": tracker.result()}

    return train(compiled(strategy, stepping(step), None), *regression(25))


def case_outputs_padded_to_the_longest_row(strategy):
    text = np.array([" ".join("abcde"[: i % 5 + 1]) for i in range(10)], dtype=object)

    def build():
        vectorize = layers.TextVectorization(vocabulary=list("abcde"))
        return keras.Sequential([keras.Input((), dtype="string"), vectorize])

    def centred():
        return keras.Sequential([mlp(), layers.Lambda(lambda x: x - tf.reduce_mean(x), (1,))])

    x, model = regression(25)[0], compiled(strategy, centred, steps_per_execution=2)
    return {
        "ids": compiled(strategy, build).predict(batches(text, size=5), verbose=0),
        "centred": model.predict(x, BATCH, verbose=0),
        "one batch": model.predict_on_batch(x),
    }


def case_side_input_of_another_size(strategy):
    """The sizes change from step to step, and are sometimes alike."""

    class Nearest(keras.Model):
        def __init__(self):
            super().__init__()
            self.embed = layers.Dense(3)

        def call(self, inputs):
            points, anchors = map(self.embed, inputs)
            return ops.logsumexp(points @ ops.transpose(anchors), 1, keepdims=True)

    x, y = regression(12)
    data = [
        ((x[:rows], x[-anchors:]), y[:rows]) for rows, anchors in ((7, 4), (5, 5), (8, 1), (2, 9))
    ]
    return train(compiled(strategy, Nearest), (batch for batch in data), epochs=1)


def case_step_that_must_be_traced_again(strategy):
    def step(model, x, y):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                guess = model(x)
            loss = ops.mean((guess - y) ** 2) + ops.mean(inner.batch_jacobian(guess, x) ** 2)
        descend(model, outer, loss)
        return {"loss": loss}

    result = {}
    for count in (1, 2):
        model = compiled(strategy, stepping(step), None, steps_per_execution=count)
        result |= prefixed(count, train(model, *regression(36), epochs=1))
    return result


def case_wrappers(strategy):
    """`whole_batch` synchronises what it holds. `per_replica` counts a copied row nowhere."""

    @strategies.per_replica
    class Counted(layers.Layer):
        def __init__(self):
            super().__init__(activity_regularizer="l2")
            self.inner = layers.Dense(4, activity_regularizer="l1")
            self.norm = layers.BatchNormalization(synchronized=True)
            self.size = keras.metrics.Sum(name="size")

        def call(self, x, training=False):
            self.size.update_state(ops.abs(x))
            return self.norm(self.inner(x), training=training)

    def build():
        norm = strategies.whole_batch(keras.Sequential([layers.BatchNormalization()]))
        head = keras.Sequential([layers.Dense(1, activity_regularizer="l2")])
        head = strategies.per_replica(head, reduction="sum")
        return keras.Sequential([keras.Input((WIDTH,)), Counted(), norm, head])

    loss = strategies.per_replica(lambda truth, guess: ops.mean(ops.abs(truth - guess)))
    return both_modes(strategy, build, loss, *regression(26))


def case_whole_batch_in_a_custom_loop(strategy):
    model = compiled(strategy)
    root = strategies.whole_batch(lambda y, guess: ops.sqrt(keras.losses.Huber()(y, guess)))
    centre = strategies.whole_batch(lambda x: x - ops.mean(x, 0))

    def step(x, y):
        with tf.GradientTape() as tape:
            share = root(y, centre(model(x)))
        descend(model, tape, share)
        return share

    run = tf.function(lambda batch: strategy.reduce("SUM", strategy.run(step, batch), None))
    losses = list(map(run, strategy.experimental_distribute_dataset(batches(*regression(19)))))
    return {"losses": losses, "weights": flat(model.get_weights())}


# Each replica has a pipeline of its own.


def own_batches(strategy, steps, join):
    """`steps` lists four batches for each step. Each replica gets some of them, joined."""

    def pipeline(context):
        count, index = context.num_input_pipelines, context.input_pipeline_id
        parts = [np.array_split(np.arange(4), count)[index] for _ in steps]
        mine = [
            [step[i] for i in part if i < len(step)]
            for step, part in zip(steps, parts, strict=True)
        ]
        mine = [join(batches) for batches in mine if batches]
        specs = tf.nest.map_structure(
            lambda v: tf.TensorSpec([None] * v.ndim, v.dtype), steps[0][0]
        )
        return tf.data.Dataset.from_generator(lambda: iter(mine), output_signature=specs)

    if not hasattr(strategy, "num_workers"):
        return pipeline(tf.distribute.InputContext())
    options = tf.distribute.InputOptions(
        experimental_replication_mode=tf.distribute.InputReplicationMode.PER_REPLICA
    )
    return strategy.distribute_datasets_from_function(pipeline, options)


def joined(parts):
    return tf.nest.map_structure(lambda *leaves: np.concatenate(leaves), *parts)


def case_own_batches_that_run_out(strategy):
    """In the last step, only the first replica has rows."""
    x, y = pictures(27)
    cuts = np.cumsum([3, 3, 3, 3, 4, 1, 2, 5])
    parts = list(zip(np.split(x, cuts), np.split(y, cuts), strict=True))
    data = own_batches(strategy, [parts[:4], parts[4:8], parts[8:]], joined)

    def build():
        stack = [layers.MaxPool2D(1), layers.Lambda(lambda v: v * tf.roll(v, 1, 0), (6, 6, 1))]
        return keras.Sequential([segmenter(), *stack])

    result = both_modes(strategy, build, keras.losses.Dice(), data)
    return {**result, "guesses": compiled(strategy, build).predict(data, verbose=0)}


def case_own_batches_of_different_widths(strategy):
    """A masked loss does not depend on the padding."""

    def padded(parts):
        width = max(x.shape[1] for x, _ in parts)
        ids = np.concatenate([np.pad(x, [(0, 0), (0, width - x.shape[1])]) for x, _ in parts])
        return ids, ids

    sizes = [[(2, 3), (3, 5), (1, 2), (2, 7)], [(2, 4), (2, 4), (2, 4), (2, 4)], [(3, 6)]]
    steps = [[(tokens(*size),) * 2 for size in step] for step in sizes]
    return both_modes(strategy, language_model, token_loss, own_batches(strategy, steps, padded))


def case_own_graphs(strategy):
    """Each replica's edges name its own nodes, so its layers must see only those."""

    class Messages(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = layers.Dense(1)
            self.head.build((None, WIDTH))
            self.built = True

        def call(self, inputs):
            nodes, links = inputs
            sent = tf.gather(nodes, links[:, 0])
            heard = tf.math.unsorted_segment_sum(sent, links[:, 1], tf.shape(nodes)[0])
            return self.head(nodes + heard)

    def graph(nodes):
        x, y = regression(nodes, seed=nodes)
        return (x, np.random.default_rng(nodes).integers(0, nodes, (2 * nodes + 1, 2))), y

    def one_graph(parts):
        starts = np.cumsum([0] + [len(y) for _, y in parts])
        return joined([((x, e + n), y) for ((x, e), y), n in zip(parts, starts, strict=False)])

    steps = [list(map(graph, sizes)) for sizes in ((3, 4, 5, 2), (6, 2, 2, 3), (4,))]
    return both_modes(strategy, Messages, "mse", own_batches(strategy, steps, one_graph))
