"""Kinds of Keras program beyond the basic ones. Their last batches are uneven, or nearly empty."""

import os

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from cases.input_cases import Policy, with_policy
from cases.keras_cases import (
    BATCH,
    WIDTH,
    batches,
    compiled,
    flat,
    mlp,
    own_path,
    prefixed,
    regression,
    sgd,
    train,
)


class Regressor(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = layers.Dense(8, "tanh"), layers.Dense(1)

    def call(self, x):
        return self.head(self.hidden(x))


def traced_and_eager(strategy, build, *data, **options):
    result = {}
    for eager in (False, True):
        model = compiled(strategy, build, run_eagerly=eager, **options)
        result |= prefixed(f"eager={eager}", train(model, *data, epochs=1))
    return result


def case_loss_reductions(strategy):
    x, y = regression(25)
    weights = np.linspace(0.1, 2, 25, dtype="float32")
    result = {}
    for reduction in ("sum", "mean_with_sample_weight"):
        loss = keras.losses.MeanSquaredError(reduction=reduction)
        model = compiled(strategy, optimizer=lambda: keras.optimizers.SGD(0.005), loss=loss)
        result |= prefixed(reduction, train(model, x, y, sample_weight=weights))
    return result


def case_loss_function_that_takes_its_own_mean(strategy):
    model = compiled(strategy, loss=lambda y, guess: ops.mean(ops.square(y - guess)))
    return train(model, *regression(25))


def case_compute_loss_for_one_device(strategy):
    """A mean, a sum, the layers' losses and a learnt weight on a Keras loss, all unscaled."""

    class Model(Regressor):
        def __init__(self):
            super().__init__()
            self.hidden = layers.Dense(8, "tanh", kernel_regularizer=keras.regularizers.L2(0.02))
            self.doubt = self.add_weight(shape=(), initializer="ones")
            self.tracker = keras.metrics.Mean(name="own")

        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            loss = 0.3 * ops.mean((y_pred - y) ** 2) + 0.01 * ops.sum(ops.abs(y_pred))
            loss += ops.exp(-self.doubt) * keras.losses.Huber()(y, y_pred) + 0.1 * self.doubt
            loss += ops.sum(self.losses)
            self.tracker.update_state(loss)
            return loss

    return traced_and_eager(strategy, Model, *regression(25), loss=None)


def case_compute_loss_for_tf_distribute(strategy):
    """The scaling that tf.distribute's guides ask for is not applied a second time."""

    class Model(Regressor):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            errors = tf.square(y - y_pred)[:, 0]
            loss = tf.nn.compute_average_loss(errors, global_batch_size=BATCH)
            loss += tf.nn.scale_regularization_loss(0.01 * tf.nn.l2_loss(self.head.kernel))
            loss += tf.reduce_mean(tf.abs(y_pred)) / strategy.num_replicas_in_sync
            # These weights only happen to be one over the number of replicas.
            self.add_loss(tf.reduce_mean(y_pred) / 2 + tf.reduce_mean(errors) / 3)
            compiled_loss = super().compute_loss(x, y, y_pred, sample_weight)
            return loss + compiled_loss / 2 + compiled_loss / 3

    return traced_and_eager(strategy, Model, *regression(31))


def case_added_losses(strategy):
    class Penalty(layers.Layer):
        def call(self, x):
            self.add_loss(0.01 * ops.sum(ops.square(x)))
            self.add_loss(0.1 * ops.mean(ops.abs(x)))
            return x

    def build():
        hidden = layers.Dense(8, "tanh", activity_regularizer=keras.regularizers.L1(0.02))
        return keras.Sequential([keras.Input((WIDTH,)), hidden, Penalty(), layers.Dense(1)])

    return traced_and_eager(strategy, build, *regression(25))


def case_two_optimizers_in_one_step(strategy):
    """An adversarial pair, with trackers, a mean of its own, and logs that are no metric."""

    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.forger, self.critic = mlp(), keras.Sequential([keras.Input((1,)), layers.Dense(1)])
            self.second = keras.optimizers.Adam(0.01, clipnorm=0.1)
            self.tracker = keras.metrics.Mean(name="critic")
            self.built = True

        def train_step(self, data):
            x, y = data
            judge = keras.losses.BinaryCrossentropy(from_logits=True)
            with tf.GradientTape() as tape:
                scores = self.critic(tf.concat([self.forger(x), y], 0))
                critic_loss = judge(tf.concat([tf.zeros_like(y), tf.ones_like(y)], 0), scores)
            weights = self.critic.trainable_weights
            self.second.apply(tape.gradient(critic_loss, weights), weights)
            with tf.GradientTape() as tape:
                forger_loss = -tf.reduce_mean(self.critic(self.forger(x)))
            weights = self.forger.trainable_weights
            self.optimizer.apply(tape.gradient(forger_loss, weights), weights)
            self.tracker.update_state(critic_loss)
            return {
                "critic": tf.exp(self.tracker.result()),
                "forger": forger_loss,
                "raw": critic_loss,
            }

    if hasattr(strategy, "is_chief"):
        return traced_and_eager(strategy, Pair, *regression(25), loss=None)
    # With no strategy, about one traced step of these in a hundred gives other numbers.
    eager = train(compiled(strategy, Pair, run_eagerly=True, loss=None), *regression(25), epochs=1)
    return prefixed("eager=False", eager) | prefixed("eager=True", eager)


def case_step_that_is_a_function_with_a_branch(strategy):
    """A replica with no rows skips its loss, as users write to avoid NaN."""

    class Model(Regressor):
        @tf.function
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                guess = self(x)
                mse = keras.losses.MeanSquaredError()
                loss = tf.cond(tf.size(y) > 0, lambda: mse(y, guess), lambda: 0.0)
            self.optimizer.apply(
                tape.gradient(loss, self.trainable_weights), self.trainable_weights
            )
            return self.compute_metrics(x, y, guess)

    return train(compiled(strategy, Model, metrics=lambda: ["mae"]), *regression(25))


def case_masked_recurrent_layers(strategy):
    rng = np.random.default_rng(0)
    tokens = rng.integers(1, 10, (25, 5)) * (np.arange(5) < rng.integers(1, 6, (25, 1)))

    def build():
        return keras.Sequential(
            [
                keras.Input((5,), dtype="int64"),
                layers.Embedding(10, 4, mask_zero=True),
                layers.GRU(4, return_sequences=True),
                layers.BatchNormalization(synchronized=True),
                layers.Dense(3, "softmax"),
            ]
        )

    model = compiled(
        strategy, build, loss="sparse_categorical_crossentropy", metrics=lambda: ["accuracy"]
    )
    return train(model, tokens, tokens % 3, sample_weight=rng.uniform(size=(25, 5)))


def case_preprocessing_and_strings(strategy):
    text = np.array([" ".join("abcde"[: i % 5 + 1]) for i in range(25)], dtype=object)
    x, y = regression(25)

    def build():
        vectorize = layers.TextVectorization(output_mode="count")
        vectorize.adapt(text)
        normalize = layers.Normalization()
        normalize.adapt(x)
        words, numbers = keras.Input((), dtype="string"), keras.Input((WIDTH,))
        joined = layers.Concatenate()([ops.cast(vectorize(words), "float32"), normalize(numbers)])
        return keras.Model([words, numbers], layers.Dense(1)(joined))

    model = compiled(strategy, build)
    result = train(model, batches((text, x), y))
    return {**result, "guesses": model.predict(batches((text, x)), verbose=0)}


def case_ragged_and_sparse_input(strategy):
    ragged = tf.ragged.constant([[float(i % 3)] * (i % 4) for i in range(25)])
    x, y = regression(25)
    sparse = tf.sparse.from_dense(x * (x > 0))

    class Model(Regressor):
        def call(self, inputs):
            total = tf.reduce_sum(inputs[0], axis=1)[:, None]
            dense = tf.ensure_shape(tf.sparse.to_dense(inputs[1]), [None, WIDTH])
            return super().call(tf.concat([total, dense], 1))

    return train(compiled(strategy, Model), batches((ragged, sparse), y))


def case_generator_with_none(strategy):
    x, y = regression(31)
    generator = ((x[i : i + BATCH], y[i : i + BATCH], None) for i in range(0, 31, BATCH))
    return train(compiled(strategy), generator, epochs=1)


def case_recompile_outside_the_scope(strategy):
    """Fine-tuning: freeze a layer, compile with fresh objects, and change weights in a callback."""
    data = regression(24)
    model = compiled(strategy)
    train(model, *data, epochs=1)
    model.layers[0].trainable = False
    model.compile(keras.optimizers.Adam(0.01), "mae", metrics=[keras.metrics.R2Score()])
    shrink = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: model.set_weights([0.9 * w for w in model.get_weights()])
    )
    return train(model, *data, callbacks=[shrink])


def case_distributed_dataset_given_to_fit(strategy):
    dataset = strategy.experimental_distribute_dataset(batches(*regression(31)))
    return train(compiled(strategy), dataset)


def case_accumulation_with_loss_scaling_and_a_save(strategy):
    """The file is written between updates, when each replica holds part of the accumulator."""
    x, y = regression(61)
    y[BATCH - 1] = 1e36

    def optimizer():
        return keras.optimizers.LossScaleOptimizer(sgd(gradient_accumulation_steps=3, clipnorm=0.5))

    model = compiled(strategy, optimizer=optimizer)
    train(model, x, y, epochs=1)
    model.save(path := os.path.join(os.environ["CASE_DIR"], "shared.keras"))
    loaded = keras.saving.load_model(path)
    return {"weights": flat(loaded.get_weights()), "state": flat(loaded.optimizer.variables)}


def case_batch_norm_statistics(strategy):
    """The moving mean is that of the whole batch, and stays finite when replicas are empty."""

    def build():
        stack = [layers.BatchNormalization(momentum=0.5), layers.Dense(1)]
        return keras.Sequential([keras.Input((WIDTH,)), *stack])

    model = compiled(strategy, build)
    assert np.isfinite(train(model, *regression(25))["weights"]).all()
    return {"mean": model.layers[0].moving_mean.numpy()}


def case_weights_files_and_logs_in_one_folder(strategy):
    folder = os.environ["CASE_DIR"]
    model = compiled(strategy)
    train(model, *regression(24), callbacks=[keras.callbacks.TensorBoard(f"{folder}/board")])
    model.save_weights(f"{folder}/m.weights.h5")
    model.export(f"{folder}/served", verbose=False)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=model), f"{folder}/steps", 1)
    manager.save()
    manager.save()
    plain, restored = mlp(), mlp()
    plain.load_weights(f"{folder}/m.weights.h5")
    tf.train.Checkpoint(model=restored).restore(manager.latest_checkpoint).expect_partial()
    served = tf.saved_model.load(f"{folder}/served")
    return {
        "weights": flat(plain.get_weights()),
        "restored": flat(restored.get_weights()),
        "served": served.serve(regression(3)[0]),
        "event files": len(os.listdir(f"{folder}/board/train")),
    }


def case_chief_saves_alone(strategy):
    """It does so between updates, when the other workers hold part of the accumulator."""
    model = compiled(strategy, optimizer=lambda: sgd(gradient_accumulation_steps=2))
    train(model, *regression(36), epochs=1)
    path = os.path.join(os.environ["CASE_DIR"], "alone.keras")
    if getattr(strategy, "is_chief", True):
        model.save(path)
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(own_path("alone"))
        model.predict_on_batch(regression(3)[0])
    result = train(model, *regression(24), epochs=1)
    return {**result, "saved": flat(keras.saving.load_model(path).optimizer.variables)}


def case_every_row_once_with_unseeded_shuffles(strategy):
    """A model that counts the rows that it sees, fed in four ways."""
    ids = np.arange(26, dtype="int32")

    class Counter(keras.Model):
        def __init__(self):
            super().__init__()
            self.seen = self.add_weight((26,), "zeros", trainable=False, aggregation="sum")
            self.built = True

        def train_step(self, data):
            self.seen.assign_add(tf.reduce_sum(tf.one_hot(tf.nest.flatten(data)[0], 26), 0))
            return {"total": tf.reduce_sum(self.seen)}

    class Shuffled(keras.utils.PyDataset):
        order = ids

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return (self.order[index * BATCH : (index + 1) * BATCH],)

        def on_epoch_end(self):
            self.order = np.random.default_rng().permutation(ids)

    model = compiled(strategy, Counter, loss=None)
    keras.utils.set_random_seed(os.getpid())
    model.fit(ids, batch_size=BATCH, epochs=2, verbose=0)
    model.fit(Shuffled(), epochs=2, verbose=0)
    dataset = tf.data.Dataset.from_tensor_slices(ids).shuffle(26).batch(BATCH)
    model.fit(dataset, epochs=2, verbose=0, shuffle=False)
    workers, index = getattr(strategy, "num_workers", 1), getattr(strategy, "worker_index", 0)
    own = tf.data.Dataset.from_tensor_slices(ids[ids**2 % 5 % workers == index]).batch(4)
    model.fit(with_policy(own, Policy.OFF), epochs=2, verbose=0, shuffle=False)
    return {"seen": model.seen.numpy()}
