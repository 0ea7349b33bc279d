"""What a Keras step exchanges and says, and the settings that go with the global view."""

import copy
import inspect
import json
import operator
import pickle
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers, ops

import jobs
import strategies
from cases import view_cases
from cases.batch_cases import compiled, mlp, regression
from cases.keras_cases import WIDTH, flat, normalized_mlp, train
from partitioning.view_harness import warnings
from strategies.collectives.communicator import Communicator

WORDS, ROWS, STEPS = 300, 48, 16
LOGITS = 4 * WORDS * ROWS * STEPS


class UsualStep(keras.Sequential):
    def train_step(self, data):
        x, y, _ = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            guess = self(x, training=True)
            loss = self.compute_loss(y=y, y_pred=guess)
        grads = tape.gradient(loss, self.trainable_variables)
        self.optimizer.apply_gradients(zip(grads, self.trainable_variables, strict=True))
        for metric in self.metrics:
            metric.update_state(*([loss] if metric.name == "loss" else [y, guess]))
        return {metric.name: metric.result() for metric in self.metrics}


class DecoratedStep(UsualStep):
    train_step = tf.function(UsualStep.train_step)


def built_in(kind=keras.Sequential):
    stack = [layers.Embedding(10, 8, mask_zero=True), layers.LSTM(4, return_sequences=True)]
    stack += [layers.Dropout(0.1), layers.BatchNormalization(), layers.Dense(WORDS, "softmax")]
    return kind([keras.Input((STEPS,), dtype="int32"), *stack])


def words_to_words(kind=keras.Sequential):
    stack = [layers.Embedding(10, 8), layers.Dense(WORDS, "softmax", use_bias=False)]
    return kind([keras.Input((STEPS,), dtype="int32"), *stack])


def own_row_loss(truth, guess):
    return -ops.log(ops.sum(guess * ops.one_hot(ops.cast(truth, "int32"), WORDS), -1))


def by_rank(truth, guess):
    return tf.reduce_mean(tf.sort(guess, 0)[-2:])


class ExchangeTest(parameterized.TestCase):
    def exchanged(self, model):
        """Trains on a full and a short batch. Returns the first's exchanges, and all bytes sent."""
        sent, names, combine = [], [], Communicator._combine

        def counting(self, request, rules, options, parts):
            tensors = [tensor for part in parts for tensor in part]
            size = tf.add_n([tf.size(tensor) * tensor.dtype.size for tensor in tensors])
            tf.numpy_function(lambda n: sent.append(n) or names.append(request.name), [size], [])
            return combine(self, request, rules, options, parts)

        def in_replica_only(self, *args):
            return (combine if tf.executing_eagerly() else counting)(self, *args)

        ids = view_cases.tokens(ROWS + 7, STEPS)
        with mock.patch.object(Communicator, "_combine", in_replica_only):
            model.train_on_batch(ids[:ROWS], ids[:ROWS])
            first = list(names)
            model.train_on_batch(ids[ROWS:], ids[ROWS:])
        return first, sum(sent)

    @parameterized.named_parameters(
        ("built_in", built_in, "sparse_categorical_crossentropy"),
        ("own_row_wise_loss", words_to_words, own_row_loss),
        (
            "own_transformer_and_token_loss",
            lambda: view_cases.language_model(WORDS),
            view_cases.token_loss,
        ),
        ("usual_step", lambda: built_in(UsualStep), "sparse_categorical_crossentropy"),
        (
            "decorated_step",
            lambda: words_to_words(DecoratedStep),
            "sparse_categorical_crossentropy",
        ),
    )
    def test_ordinary_programs_gather_no_activations(self, build, loss):
        model = compiled(jobs.mirrored(2), build, loss, lambda: ["sparse_categorical_accuracy"])
        with warnings() as messages:
            _, sent = self.exchanged(model)
        self.assertEmpty(messages)
        # Two replicas send two gradients. An embedding's has 8 numbers and an index for each token.
        self.assertLess(sent, 2 * 2 * 4 * model.count_params() + 4 * 9 * (ROWS + 7) * STEPS + 2000)
        self.assertLess(sent, LOGITS / 8)

    def test_a_piece_that_needs_all_rows_says_so_once(self):
        model = compiled(jobs.mirrored(2), words_to_words, by_rank)
        with warnings() as messages:
            _, sent = self.exchanged(model)
        self.assertGreater(sent, LOGITS)
        self.assertLen(messages, 1)
        line = by_rank.__code__.co_firstlineno + 1
        self.assertRegex(
            messages[0], rf"'by_rank' .*test_keras_steps.py:{line}\..* {LOGITS:,} bytes"
        )

    def test_a_plain_step_sends_its_metrics_with_its_gradients(self):
        def build():
            return keras.Sequential([keras.Input((STEPS,)), layers.Dense(STEPS)])

        names, _ = self.exchanged(compiled(jobs.mirrored(2), build, "mse", lambda: ["mae", "mse"]))
        self.assertEqual(names, ["gradient all_reduce SUM"])

    def test_batch_norm_takes_one_exchange_each_way_and_dropout_none(self):
        def build():
            stack = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.5)]
            return keras.Sequential([keras.Input((STEPS,)), *stack, layers.Dense(STEPS)])

        names, _ = self.exchanged(compiled(jobs.mirrored(2), build, "mse"))
        self.assertEqual(
            names,
            [
                "batch-norm moments",
                "the gradient of batch-norm moments 1 SUM",
                "gradient all_reduce SUM",
            ],
        )

    def test_a_loss_is_not_blamed_for_the_layer_before_it(self):
        class Experts(layers.Layer):
            def call(self, x):
                chosen = tf.math.top_k(x[:, 0], 2).indices[:, None]
                return tf.scatter_nd(chosen, tf.gather_nd(x, chosen), tf.shape(x))

        def build():
            return keras.Sequential([keras.Input((STEPS,)), layers.Dense(STEPS), Experts(name="e")])

        with warnings() as messages:
            self.exchanged(compiled(jobs.mirrored(2), build, "mse"))
        self.assertLen(messages, 1)
        self.assertRegex(
            messages[0], "Experts 'e' .*because of TopKV2.* gathers [1-9][0-9,]+ bytes"
        )

    def test_vouching_saves_the_gather(self):
        def looped(truth, guess):
            return tf.map_fn(lambda row: tf.reduce_max(row, -1), guess)

        for loss, gathers in ((looped, True), (strategies.per_replica(looped), False)):
            _, sent = self.exchanged(compiled(jobs.mirrored(2), words_to_words, loss))
            self.assertEqual(sent > LOGITS, gathers)


class SyncBatchNormTest(parameterized.TestCase):
    def strategy(self, kind):
        return kind(devices=["CPU:0", "CPU:1", "CPU:2"])

    @parameterized.parameters(strategies.MirroredStrategy, strategies.MultiWorkerMirroredStrategy)
    def test_fit(self, kind):
        got, want = (
            compiled(strategy, lambda: normalized_mlp(False))
            for strategy in (self.strategy(kind), tf.distribute.get_strategy())
        )
        weights = [train(model, *regression(25))["weights"] for model in (got, want)]
        np.testing.assert_allclose(*weights, 2e-4, 2e-5)
        self.assertFalse(got.layers[1].get_config()["synchronized"])

    def test_custom_loop(self):
        def weights(strategy):
            model = compiled(strategy, lambda: normalized_mlp(False))

            def step(x, y):
                with tf.GradientTape() as tape:
                    loss = keras.losses.MeanSquaredError()(y, model(x, training=True))
                view_cases.descend(model, tape, loss)

            data = tf.data.Dataset.from_tensor_slices(regression(14)).batch(12)
            for batch in strategy.experimental_distribute_dataset(data):
                tf.function(strategy.run)(step, batch)
            return flat(model.get_weights())

        got = weights(self.strategy(strategies.MirroredStrategy))
        np.testing.assert_allclose(got, weights(tf.distribute.get_strategy()), 2e-4, 2e-5)

    def test_it_can_be_kept_local(self):
        got, want = (
            train(compiled(strategy, lambda: normalized_mlp(False)), *regression(24))["weights"]
            for strategy in (jobs.mirrored(3, sync_batch_norm=False), tf.distribute.get_strategy())
        )
        self.assertGreater(np.abs(got - want).max(), 1e-3)

    @parameterized.product(dtype=["float32", "float64"], is_masked=[False, True], rows=[2, 13])
    def test_a_mean_far_from_zero(self, dtype, is_masked, rows):
        rng, strategy = np.random.default_rng(0), jobs.mirrored(3)
        x = (rng.normal(size=(rows, 4, 3)) + (1e4 if dtype == "float32" else 1e10)).astype(dtype)
        mask = rng.uniform(size=(rows, 4)) < (0.6 if is_masked else 1)
        with strategy.scope():
            norm = layers.BatchNormalization(momentum=0, dtype=dtype)
            norm.build(x.shape)
        with mock.patch.object(keras.config, "epsilon", return_value=0.0):
            strategy.function(lambda x, m: norm(x, training=True, mask=m if is_masked else None))(
                x, mask
            )
        kept = x[mask].astype(np.longdouble)
        np.testing.assert_allclose(norm.moving_mean.numpy(), kept.mean(0), 2e-7)
        np.testing.assert_allclose(norm.moving_variance.numpy(), kept.var(0), 1e-5)


class WrapperTest(parameterized.TestCase):
    def rows_seen(self, wrap):
        seen = set()

        def note(x):
            tf.numpy_function(lambda value: seen.add(len(value)), [x], [])
            return x

        def build():
            return keras.Sequential([mlp(), wrap(layers.Lambda(note, (1,)))])

        compiled(jobs.mirrored(3), build).fit(*regression(8), batch_size=7, verbose=0)
        return seen

    def test_rows_that_each_sees(self):
        self.assertEqual(self.rows_seen(strategies.whole_batch), {7, 1})
        self.assertEqual(self.rows_seen(strategies.per_replica), {3, 2, 1})

    def test_a_wrapped_layer_saves_as_a_plain_one(self):
        plain = layers.Dense(1, name="a")
        for wrap in (strategies.whole_batch, strategies.per_replica):
            wrapped = keras.layers.serialize(wrap(layers.Dense(1, name="a")))
            self.assertEqual(wrapped, keras.layers.serialize(plain))

    @parameterized.parameters(
        (lambda y, guess: tf.reduce_mean(tf.tile(guess, [1, 5]), 0), "with the rows first"),
        (lambda y, guess: tf.size(guess), 'reduction="sum"'),
        (lambda y, guess: strategies.whole_batch(tf.sin)(guess), "Take strategies.per_replica off"),
    )
    def test_a_broken_promise_is_named(self, loss, message):
        model = compiled(jobs.mirrored(2), loss=strategies.per_replica(loss))
        with self.assertRaisesRegex(ValueError, message):
            model.train_on_batch(*regression(4))

    def test_bad_arguments(self):
        with self.assertRaisesRegex(ValueError, '"mean" or "sum"'):
            strategies.per_replica(tf.sin, "max")
        with self.assertRaisesRegex(TypeError, "Expected a function"):
            strategies.whole_batch("mse")


class ReplicaCountTest(parameterized.TestCase):
    def test_it_is_an_ordinary_number_outside_a_keras_step(self):
        strategy = jobs.mirrored(3)
        count = strategy.num_replicas_in_sync
        self.assertEqual(f"{count} {[12 // count, 3 / count]} {count:02d}", "3 [4, 1.0] 03")
        self.assertIs(type(4 * count), int)
        self.assertEqual(json.dumps([4 * count, count * 4, operator.index(count)]), "[12, 12, 3]")
        self.assertIs(type(pickle.loads(pickle.dumps(count))), int)
        self.assertEqual([copy.deepcopy(count), len(range(count)), np.ones(count).size], [3] * 3)
        shares = strategy.run(
            lambda: tf.ones(()) / count + tf.cast(count, tf.float32) * (1 / count)
        )
        self.assertAlmostEqual(float(strategy.reduce("SUM", shares, None)), 4, 5)

    @parameterized.parameters(
        (ops.divide,),
        (ops.multiply,),
        (ops.maximum,),
        (tf.divide,),
        (np.divide,),
        (np.result_type,),
    )
    def test_it_promotes_types_as_an_ordinary_number(self, function):
        count, halves = jobs.mirrored(2).num_replicas_in_sync, np.array([1, 3], "float16")
        for number, plain in ((count, 2), (1 / count, 0.5), (8 // count, 4)):
            self.assertEqual(repr(function(halves, number)), repr(function(halves, plain)))

    @parameterized.parameters(False, True)
    def test_every_kind_of_operation_sees_one_replica_in_a_step(self, eagerly):
        strategy = jobs.mirrored(2)
        count = strategy.num_replicas_in_sync
        inverse = 1 / count

        def loss(truth, guess):
            one = 1 + 0 * tf.reduce_mean(guess)
            by_keras = ops.divide(ops.multiply(one, inverse), count)
            return tf.realdiv(tf.multiply(by_keras, inverse), count) * np.divide(1, count).item()

        model = compiled(strategy, loss=loss, run_eagerly=eagerly)
        self.assertEqual(model.test_on_batch(*regression(4), return_dict=True)["loss"], 1)

    @parameterized.named_parameters(
        ("inverse", lambda count: 1.0 / count, operator.mul),
        ("power", lambda count: count**-1.0, operator.mul),
        ("numpy", lambda count: np.float32(1) / count, operator.mul),
        ("float", lambda count: 1.0 * count, operator.truediv),
        ("per_replica_batch", lambda count: 6.0 / (6 // count), operator.truediv),
    )
    def test_a_stored_count_does_not_scale_a_loss(self, store, apply):
        strategy = jobs.mirrored(2)
        factor = store(strategy.num_replicas_in_sync)
        step = strategy.function(lambda x: apply(tf.reduce_mean(x), factor))
        self.assertEqual(step(tf.ones(4)), 1)

    @parameterized.parameters(False, True)
    def test_a_converted_count_is_refused_with_both_lines(self, is_inverse):
        strategy = jobs.mirrored(3)
        line = inspect.currentframe().f_lineno
        count = float(strategy.num_replicas_in_sync)
        inverse = 1 / count

        def loss(x):
            return inverse * tf.reduce_mean(x) if is_inverse else tf.reduce_mean(x) / count

        with self.assertRaisesRegex(ValueError, f"(?s)steps.py:{line + 5}, .*steps.py:{line + 1}"):
            strategy.function(loss)(tf.ones(4))
        self.assertEqual(strategy.function(lambda x: tf.reduce_sum(x) / 3)(tf.ones(6)), 2)

    def test_a_product_inside_a_step_is_questioned(self):
        strategy = jobs.mirrored(2)

        def loss(truth, guess):
            return tf.reduce_sum(guess) / (WIDTH * 41 * strategy.num_replicas_in_sync)

        with warnings() as messages:
            compiled(strategy, loss=loss).train_on_batch(*regression(4))
        self.assertRegex(messages[0], "multiplies 246 by the number of replicas")
