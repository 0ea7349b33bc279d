"""Real models, with default settings, against one device. `make test-models` runs these.

Rounding grows through a deep network with batch normalisation, so those are compared in float64.
"""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import jobs
from cases.keras_cases import compiled, flat
from partitioning.view_harness import warnings


class ModelTest(parameterized.TestCase):
    def compare(self, build, x, y, loss, batch_size, tolerance):
        """Compares the losses, and how far two steps have moved the weights."""

        def result(strategy):
            model = compiled(strategy, build, lambda: keras.optimizers.SGD(1e-3), loss)
            before = flat(model.get_weights())
            data = tf.data.Dataset.from_tensor_slices((x, y)).batch(batch_size, drop_remainder=True)
            history = model.fit(data, shuffle=False, verbose=0).history
            return history["loss"], flat(model.get_weights()) - before

        want_loss, want = result(tf.distribute.get_strategy())
        with warnings() as messages:
            got_loss, got = result(jobs.mirrored(2))
        error = np.linalg.norm(got - want) / np.linalg.norm(want)
        print(f"{self.id()}: the weights' change differs by {error:.1e} of its norm.")
        self.assertEmpty(messages)
        self.assertLess(error, tolerance)
        np.testing.assert_allclose(got_loss, want_loss, tolerance)

    @parameterized.parameters("ResNet50", "EfficientNetB0", "MobileNetV3Small")
    def test_application(self, name):
        self.addCleanup(keras.config.set_floatx, "float32")
        self.addCleanup(keras.config.set_dtype_policy, "float32")
        keras.config.set_floatx("float64")
        keras.config.set_dtype_policy("float64")
        rng = np.random.default_rng(0)
        x, y = rng.uniform(0, 255, (10, 32, 32, 3)), rng.integers(0, 3, 10)

        def build():
            return getattr(keras.applications, name)(
                weights=None, input_shape=x.shape[1:], classes=3
            )

        self.compare(build, x, y, "sparse_categorical_crossentropy", 5, 1e-6)

    def test_distilbert(self):
        import keras_hub

        def build():
            preset = "hf://distilbert/distilbert-base-uncased"
            backbone = keras_hub.models.DistilBertBackbone.from_preset(preset)
            self.assertGreater(backbone.dropout, 0)
            return keras_hub.models.DistilBertTextClassifier(backbone, num_classes=2)

        rng = np.random.default_rng(0)
        mask = np.arange(12) < rng.integers(4, 13, (10, 1))
        x = {"token_ids": rng.integers(1000, 9000, (10, 12)) * mask, "padding_mask": mask}
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self.compare(build, x, rng.integers(0, 2, 10), loss, 5, 2e-3)
