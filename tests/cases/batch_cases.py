"""Keras programs whose result depends on the whole batch, or whose batch splits badly."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from cases import keras_cases
from cases.keras_cases import BATCH, WIDTH, train


def regression(rows=43, seed=0):
    return keras_cases.regression(rows, seed)


def pictures(rows=43, classes=1):
    """Small images and their masks, whose objects differ in size from image to image."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 6, 6, classes)) + rng.normal(size=(rows, 1, 1, classes))
    y = x > 0.8 if classes == 1 else np.eye(classes)[x.argmax(axis=-1)]
    return x.astype("float32"), y.astype("float32")


def mlp(outputs=1, activation=None):
    return keras.Sequential(
        [keras.Input((WIDTH,)), layers.Dense(8, "tanh"), layers.Dense(outputs, activation)]
    )


def segmenter(classes=1):
    head = layers.Conv2D(classes, 1, activation="sigmoid" if classes == 1 else "softmax")
    body = layers.Conv2D(4, 3, padding="same", activation="tanh")
    return keras.Sequential([keras.Input((6, 6, classes)), body, head])


def compiled(strategy, build=mlp, loss="mse", metrics=lambda: None, **options):
    return keras_cases.compiled(strategy, build, loss=loss, metrics=metrics, **options)


def case_dice_loss_object(strategy):
    """Keras's own Dice loss measures the overlap of the whole batch."""
    return train(compiled(strategy, segmenter, keras.losses.Dice()), *pictures())


def case_overlap_summed_over_classes(strategy):
    """A loss may add up one overlap score for each class."""

    def loss(truth, guess):
        shared = ops.sum(truth * guess, axis=(0, 1, 2))
        area = ops.sum(truth + guess, axis=(0, 1, 2))
        return 3.0 - ops.sum((2 * shared + 1) / (area + 1))

    return train(compiled(strategy, lambda: segmenter(3), loss), *pictures(classes=3))


def case_root_of_all_reduced_sums(strategy):
    """A root mean squared error whose sums are all-reduced is that of the whole batch."""

    def loss(truth, guess):
        parts = [tf.reduce_sum(tf.square(truth - guess)), tf.cast(tf.size(truth), tf.float32)]
        total, count = tf.distribute.get_replica_context().all_reduce("SUM", parts)
        return tf.sqrt(total / count)

    return train(compiled(strategy, loss=loss), *regression())


def case_ratio_of_all_reduced_sums(strategy):
    """A Dice loss whose sums are all-reduced is that of the whole batch."""

    def loss(truth, guess):
        parts = [tf.reduce_sum(truth * guess), tf.reduce_sum(truth + guess)]
        shared, area = tf.distribute.get_replica_context().all_reduce("SUM", parts)
        return 1 - 2 * shared / area

    return train(compiled(strategy, segmenter, loss), *pictures())


def case_mean_over_labelled_rows(strategy):
    """A mean over the labelled rows is finite as long as the batch holds one."""
    x, y = regression(48)
    labelled = np.isin(np.arange(48), [0, 2, 3, 9, 13, 14, 25, 31, 34, 44, 47])
    y[~labelled] = -99

    def loss(truth, guess):
        return tf.reduce_mean(tf.boolean_mask(tf.square(truth - guess), truth != -99))

    return train(compiled(strategy, loss=loss), x, y)


def case_added_loss_sums_column_means(strategy):
    """A penalty that is averaged over the batch and then summed over units keeps its size."""

    class Latent(layers.Layer):
        def call(self, inputs):
            centre, spread = ops.split(inputs, 2, axis=-1)
            divergence = 0.5 * (ops.square(centre) + ops.exp(spread) - spread - 1)
            self.add_loss(ops.sum(ops.mean(divergence, axis=0)))
            return centre

    def build():
        stack = [layers.Dense(8, "tanh"), Latent(), layers.Dense(WIDTH)]
        return keras.Sequential([keras.Input((WIDTH,)), *stack])

    x, _ = regression(48)
    return train(compiled(strategy, build), x, x)


def case_loss_that_is_a_tf_function(strategy):
    """Putting tf.function on a loss that takes a mean changes nothing."""

    @tf.function
    def loss(truth, guess):
        return tf.reduce_mean(tf.square(truth - guess))

    return train(compiled(strategy, loss=loss), *regression())


def case_in_batch_negatives(strategy):
    """In a retrieval loss, every other row of the batch serves as a negative."""

    def loss(items, queries):
        scores = queries @ tf.transpose(items)
        own = tf.range(tf.shape(scores)[0])
        return keras.losses.sparse_categorical_crossentropy(own, scores, from_logits=True)

    x, _ = regression()
    return train(compiled(strategy, lambda: mlp(WIDTH), loss), x, np.roll(x, 1, axis=1))


def case_half_mean_after_printing_the_count(strategy):
    """Reading the number of replicas changes nothing about a loss that does not use it."""
    print("Replicas:", strategy.num_replicas_in_sync)
    half = compiled(strategy, loss=lambda truth, guess: 0.5 * ops.mean(ops.square(truth - guess)))
    return train(half, *regression())


def case_step_written_for_tf_distribute(strategy):
    """A step that divides its own mean by the number of replicas stays right."""
    replicas = strategy.num_replicas_in_sync

    class Scaled(keras.Sequential):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(self(x) - y)) / replicas
            self.optimizer.apply(
                tape.gradient(loss, self.trainable_weights), self.trainable_weights
            )
            return {"loss": loss}

    model = compiled(strategy, lambda: Scaled([keras.Input((WIDTH,)), layers.Dense(1)]), None)
    return {"weights": train(model, *regression(48))["weights"]}


def case_sparse_focal_loss(strategy):
    """Every built-in loss is weighed by the whole batch. This one is new in Keras 3.16."""
    loss = getattr(
        keras.losses,
        "SparseCategoricalFocalCrossentropy",
        keras.losses.SparseCategoricalCrossentropy,
    )
    x, _ = regression()
    model = compiled(strategy, lambda: mlp(3, "softmax"), loss())
    return train(model, x, x[:, :3].argmax(axis=1))


def case_clipping_by_hand(strategy):
    """tf.clip_by_global_norm in train_step limits the gradient of the whole batch."""

    class Clipped(keras.Sequential):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                loss = self.compute_loss(y=y, y_pred=self(x, training=True))
            grads, norm = tf.clip_by_global_norm(tape.gradient(loss, self.trainable_weights), 0.5)
            self.optimizer.apply(grads, self.trainable_weights)
            return {"loss": loss, "norm": norm}

    def build():
        return Clipped([keras.Input((WIDTH,)), layers.Dense(8, "tanh"), layers.Dense(1)])

    return train(compiled(strategy, build), *regression())


def case_gradient_penalty(strategy):
    """A critic is penalised for the slope of its score, which needs a second derivative."""

    class Critic(keras.Sequential):
        def train_step(self, data):
            real, fake = data
            between = 0.3 * real + 0.7 * fake
            with tf.GradientTape() as outer:
                with tf.GradientTape() as inner:
                    inner.watch(between)
                    score = tf.reduce_sum(self(between))
                slope = tf.norm(inner.gradient(score, between), axis=1)
                penalty = tf.reduce_mean(tf.square(slope - 1))
                loss = tf.reduce_mean(self(fake)) - tf.reduce_mean(self(real)) + 2 * penalty
            weights = self.trainable_weights
            self.optimizer.apply(outer.gradient(loss, weights), weights)
            return {"loss": loss, "penalty": penalty}

    def build():
        return Critic([keras.Input((WIDTH,)), layers.Dense(8, "tanh"), layers.Dense(1)])

    return train(compiled(strategy, build, None), regression()[0], regression(seed=1)[0] + 1)


def case_metric_that_keeps_a_maximum(strategy):
    """A metric may keep the largest error that it has seen."""

    class Worst(keras.metrics.Metric):
        def __init__(self):
            super().__init__(name="worst")
            self.worst = self.add_variable((), "zeros", name="worst")

        def update_state(self, truth, guess, sample_weight=None):
            self.worst.assign(ops.maximum(self.worst, ops.max(ops.abs(truth - guess))))

        def result(self):
            return self.worst

    model = compiled(strategy, metrics=lambda: [Worst()])
    return model.evaluate(*regression(), batch_size=BATCH, verbose=0, return_dict=True)


def case_logged_loss_of_each_output(strategy):
    """The loss that is logged for each output is the same when the last batch is short."""
    x, y = regression()

    def build():
        rows = keras.Input((WIDTH,))
        return keras.Model(rows, {"up": layers.Dense(1)(rows), "down": layers.Dense(1)(rows)})

    model = compiled(strategy, build, {"up": "mse", "down": "mse"})
    return train(model, x, {"up": y, "down": -y})


def case_moving_average_in_a_layer(strategy):
    """A layer that keeps a moving average of its inputs ends with one value on every worker."""

    class Centred(layers.Layer):
        def build(self, shape):
            self.centre = self.add_weight((shape[-1],), "zeros", trainable=False)

        def call(self, x, training=False):
            if training:
                self.centre.assign(0.5 * self.centre + 0.5 * ops.mean(x, axis=0))
            return x - self.centre

    def build():
        return keras.Sequential([keras.Input((WIDTH,)), Centred(), layers.Dense(1)])

    return train(compiled(strategy, build), *regression(48))


def case_stateful_lstm(strategy):
    """A stateful LSTM carries each row's state from one batch to the next."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(24, 5, 2)).astype("float32")

    def build():
        first = keras.Input(batch_shape=(4, 5, 2))
        return keras.Sequential([first, layers.LSTM(3, stateful=True), layers.Dense(1)])

    return train(compiled(strategy, build), x, x[:, -1, :1], batch_size=4)


def case_graphs_joined_into_one_batch(strategy):
    """A batch may be one graph, with a row for each node and a row for each edge."""
    x, y = regression(12)
    edges = np.random.default_rng(0).integers(0, 12, (20, 2))

    class Messages(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = layers.Dense(1)

        def call(self, inputs):
            nodes, links = inputs
            sent = tf.gather(nodes, links[:, 0])
            heard = tf.math.unsorted_segment_sum(sent, links[:, 1], tf.shape(nodes)[0])
            return self.head(nodes + heard)

    return train(compiled(strategy, Messages), tf.data.Dataset.from_tensors(((x, edges), y)))


def case_ctc_with_one_row_left(strategy):
    """A CTC model trains and validates when the last batch holds a single row."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(25, 8, 3)).astype("float32"), rng.integers(1, 5, (25, 3))

    def build():
        return keras.Sequential([keras.Input((8, 3)), layers.Dense(8, "tanh"), layers.Dense(5)])

    model = compiled(strategy, build, keras.losses.CTC())
    return train(model, x, y, epochs=1, validation_data=(x[:13], y[:13]))


def case_pooling_with_one_row_left(strategy):
    """oneDNN's kernels abort the process on a share with no rows."""
    x, _ = pictures(25, 4)

    def build():
        stack = [layers.Conv2D(4, 3), layers.MaxPool2D(), layers.Flatten(), layers.Dense(1)]
        return keras.Sequential([keras.Input((6, 6, 4)), *stack])

    return train(compiled(strategy, build), x, x[:, 0, 0, :1])


def case_synchronized_norm_one_row_short(strategy):
    """Only some workers' shares change their shape in the last batch."""

    def build():
        stack = [layers.Dense(4), layers.BatchNormalization(synchronized=True), layers.Dense(1)]
        return keras.Sequential([keras.Input((WIDTH,)), *stack])

    return train(compiled(strategy, build), *regression(23))


def case_tied_embedding_outside_the_scope(strategy):
    """That a strategy exists changes nothing for a layer that does not use it."""

    class Tied(layers.Embedding):
        def build(self, shape):
            self.built = True

        @property
        def embeddings(self):
            return tf.reshape(tf.range(12.0), (6, 2))

    return {"rows": Tied(6, 2)(np.array([1, 4]))}
