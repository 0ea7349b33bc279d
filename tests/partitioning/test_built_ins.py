"""Every loss, metric and layer of the installed Keras against one device."""

import functools
import inspect

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import jobs
from cases.keras_cases import compiled, flat, train
from partitioning import layer_catalog
from partitioning.view_harness import compare, compare_together, in_groups, warnings
from strategies.keras_support.layers import row_wise
from strategies.runtime import versions

ROWS, CLASSES = 15, 4  # In batches of 7, the last holds one row.


def classes_of(module, base):
    found = {kind for kind in vars(module).values() if inspect.isclass(kind)}
    return {kind.__name__: kind for kind in found if issubclass(kind, base) and kind is not base}


LOSSES = classes_of(keras.losses, keras.losses.Loss)
METRICS = classes_of(keras.metrics, keras.metrics.Metric)
LAYERS = classes_of(layers, layers.Layer)


def loss_inputs(name, h, y):
    if name == "CTC":
        return y[:, :2], h
    if name == "Circle":
        return y[:, 0] % 2, tf.math.l2_normalize(h[:, 0], -1)
    if "Percentage" in name:  # A target of 0 would make it too large to compare.
        return 50 + tf.one_hot(y, h.shape[-1]), 50 + h
    takes_ids = "Sparse" in name or "Generalized" in name
    return y if takes_ids else tf.one_hot(y, h.shape[-1]), tf.nn.softmax(h)


def weighted_loss(name, h, y, w):
    weights = None if name in ("Dice", "Tversky") else tf.cast(y[:, 0], tf.float32)
    weights = weights if name in ("CTC", "Circle") or weights is None else weights[:, None]
    return LOSSES[name]()(*loss_inputs(name, h, y), sample_weight=weights)


# Circle compares rows. A hinge looks at all labels to see if they are 0 and 1.
NEED_ALL_ROWS = ("Circle", "Hinge", "SquaredHinge")
STAY_LOCAL = {n: functools.partial(weighted_loss, n) for n in sorted({*LOSSES} - {*NEED_ALL_ROWS})}


class LossTest(parameterized.TestCase):
    @parameterized.named_parameters(in_groups(STAY_LOCAL, 3))
    def test_stays_local(self, functions):
        compare_together(self, functions, ["open"])

    @parameterized.named_parameters((name, name) for name in NEED_ALL_ROWS)
    def test_needs_all_rows(self, name):
        self.assertNotEmpty(compare(functools.partial(weighted_loss, name), shapes=["open"]))

    @parameterized.named_parameters((name, name) for name in sorted(LOSSES) if "Focal" in name)
    def test_shares_in_a_custom_loop(self, name):
        rng, strategy = np.random.default_rng(0), jobs.mirrored(3)
        h, y = rng.normal(size=(7, 2, CLASSES)).astype("float32"), rng.integers(0, CLASSES, (7, 2))
        inputs = loss_inputs(name, tf.constant(h), tf.constant(y))
        (batch,) = strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensors(inputs))
        total = strategy.reduce("SUM", strategy.run(LOSSES[name](), batch), None)
        np.testing.assert_allclose(total, LOSSES[name]()(*inputs), 1e-5)


def metric(name):
    options = {
        "IoU": (CLASSES, [0, 2]),
        "MeanIoU": (CLASSES,),
        "OneHotIoU": (CLASSES, [0, 2]),
        "OneHotMeanIoU": (CLASSES,),
        "MeanMetricWrapper": (lambda truth, guess: guess - tf.reduce_mean(guess),),
        "SparseTopKCategoricalAccuracy": (2,),
        "TopKCategoricalAccuracy": (2,),
    }.get(name, (0.5,) if "At" in name else ())
    return METRICS[name](*options, name=name)


class Scorer(keras.Model):
    def __init__(self):
        super().__init__()
        self.scores = [metric(name) for name in sorted(METRICS)]
        self.built = True

    def test_step(self, data):
        guess, ids, weights = data
        for score in self.scores:
            takes_ids = "Sparse" in score.name or score.name in ("IoU", "MeanIoU")
            truth = ids if takes_ids else tf.one_hot(ids, CLASSES)
            if score.name in ("Mean", "Sum"):
                score.update_state(guess, weights)
            elif score.name in ("IoU", "MeanIoU"):
                score.update_state(truth, tf.argmax(guess, -1), weights)
            else:
                score.update_state(truth, guess, None if "IoU" in score.name else weights)
        return {score.name: score.result() for score in self.scores}


class MetricTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    def test_every_metric(self, eagerly):
        rng = np.random.default_rng(0)
        guess = rng.dirichlet(np.ones(CLASSES), ROWS).astype("float32")
        data = guess, rng.integers(0, CLASSES, ROWS), rng.uniform(size=ROWS).astype("float32")

        def scores(strategy):
            model = compiled(strategy, Scorer, loss=None, run_eagerly=eagerly)
            logs = model.evaluate(*data[:2], 7, 0, data[2], return_dict=True)
            return {name: np.asarray(value) for name, value in logs.items()}

        with warnings() as messages:
            got = scores(jobs.mirrored(3))
        self.assertContainsSubset(METRICS, got)
        jobs.assert_same(got, scores(tf.distribute.get_strategy()))
        if not eagerly:
            gathers = ["a branch or a loop"]
            if versions.release(keras.__version__) < (3, 16):
                gathers.append("Reshape")  # One of the older metrics is exact only by a gather.
            self.assertEmpty([m for m in messages if not any(op in m for op in gathers)])


class LayerTest(parameterized.TestCase):
    @parameterized.named_parameters((kind.__name__, kind.__name__) for kind in row_wise.LEAST_RANKS)
    def test_a_listed_layer_keeps_rows_apart(self, name):
        """While it trains, with its seeds held still, other rows must not change the first."""
        keras.utils.set_random_seed(0)
        layer, x = layer_catalog.make(name), layer_catalog.example(name, rows=3)
        layer_catalog.call(name, layer, tf.constant(x))

        def first_row(rows):
            with keras.StatelessScope():
                training = name != "BatchNormalization"
                return layer_catalog.call(name, layer, tf.constant(rows), training=training)[0]

        changed = np.concatenate([x[:1], x[:0:-1] / 3])
        np.testing.assert_allclose(first_row(x), first_row(changed), 1e-5, 1e-6)

    @parameterized.named_parameters(
        ("dilated", lambda: layers.Conv1D(2, 2, dilation_rate=2)),
        ("grouped", lambda: layers.Conv1D(3, 2, groups=3)),
        ("channels_first", lambda: layers.Conv1D(2, 2, data_format="channels_first")),
    )
    def test_settings_that_need_a_region(self, make):
        """The number of steps is open, but for the layer that takes them for channels."""
        x = np.random.default_rng(0).normal(size=(7, 4, 3)).astype("float32")

        def result(strategy):
            model = compiled(strategy, lambda: keras.Sequential([make()]), lambda: "sgd", own_loss)
            steps = 4 if getattr(model.layers[0], "data_format", "") == "channels_first" else None
            spec = tf.TensorSpec([None, steps, 3])
            data = tf.data.Dataset.from_generator(
                lambda: [(x, x), (x[:, : steps or 3],) * 2], output_signature=(spec, spec)
            )
            return {key: np.asarray(value) for key, value in train(model, data, epochs=1).items()}

        def own_loss(_, guess):
            return tf.reduce_mean(guess**2)

        with warnings() as messages:
            got = result(jobs.mirrored(2))
        self.assertEmpty(messages)
        jobs.assert_same(got, result(tf.distribute.get_strategy()))

    def test_time_distributed_with_an_open_number_of_steps(self):
        """Keras then takes as many steps as the batch has rows, so the layer needs them all."""
        x = np.random.default_rng(0).normal(size=(4, 4, 3)).astype("float32")
        data = tf.data.Dataset.from_generator(
            lambda: [x], output_signature=tf.TensorSpec([None, None, 3])
        )

        def result(strategy):
            model = compiled(
                strategy, lambda: keras.Sequential([layers.TimeDistributed(layers.Dense(2))])
            )
            return {"y": model.predict(data, verbose=0)}

        jobs.assert_same(result(jobs.mirrored(2)), result(tf.distribute.get_strategy()))

    MIXING = {
        "softmax_over_rows": lambda: layers.Softmax(axis=0),
        "norm_over_rows": lambda: layers.UnitNormalization(axis=[1, -3]),
        "own_activation": lambda: layers.Dense(3, lambda x: x - tf.reduce_max(x, 0)),
        "own_layer_inside": lambda: layers.TimeDistributed(layers.Lambda(tf.cumsum)),
        "mask_for_all_rows": lambda: layers.Dropout(0.5, (1, 4, 3), seed=1),
        "mel": lambda: keras.Sequential(
            [layers.Flatten(), layers.MelSpectrogram(4, 2, num_mel_bins=2, top_db=1)]
        ),
        "spectral_norm": lambda: layers.SpectralNormalization(layers.Dense(3)),
        "regularised_attention": lambda: SelfAttention(),
    }

    @parameterized.named_parameters(MIXING.items())
    def test_settings_that_join_rows(self, make):
        def build():
            stack = [layers.Dense(3), make(), layers.Flatten(), layers.Dense(1)]
            return keras.Sequential([keras.Input((4, 3)), *stack])

        x = np.random.default_rng(0).normal(size=(ROWS, 4, 3)).astype("float32")

        def result(strategy):
            model = compiled(strategy, build, lambda: keras.optimizers.SGD(0.001))
            logs = train(model, x, x[:, 0, :1], epochs=1, batch_size=7)
            return {key: np.asarray(value) for key, value in logs.items()}

        jobs.assert_same(result(jobs.mirrored(3)), result(tf.distribute.get_strategy()))

    @parameterized.parameters(
        name for name in ("CutMix", "Equalization", "MixUp", "Mosaic") if name in LAYERS
    )
    def test_augmentation_that_mixes_images(self, name):
        options = {"bins": 8, "value_range": (0, 1)} if name == "Equalization" else {"seed": 1}

        class Mixer(keras.Model):
            def __init__(self):
                super().__init__()
                self.mix = LAYERS[name](**options)

            def call(self, images):
                return self.mix(images, training=True)

        x = np.random.default_rng(0).uniform(size=(7, 4, 4, 3)).astype("float32")
        got, want = (
            compiled(strategy, Mixer).predict(x, 7, verbose=0)
            for strategy in (jobs.mirrored(3), tf.distribute.get_strategy())
        )
        self.assertGreater(np.abs(want - x).max(), 0.01)
        np.testing.assert_allclose(flat([got]), flat([want]), atol=1e-5)


class SelfAttention(layers.Layer):
    def __init__(self):
        super().__init__()
        self.attend = layers.MultiHeadAttention(2, 2, activity_regularizer="l2")

    def call(self, x):
        return self.attend(x, x)
