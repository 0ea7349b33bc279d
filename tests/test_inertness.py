"""Programs that use none of our strategies behave the same before and after one is made."""

import copy
import inspect
import pickle
import subprocess
import sys
import tempfile

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest

import jobs

MAX_PATCHES = 18
ROWS = np.random.default_rng(0).normal(size=(10, 3)).astype("float32")


def small_model(optimizer="adam"):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
    model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(3)])
    model.compile(optimizer, "mse", metrics=["mae"])
    return model


def train_and_reload(folder):
    model = small_model(keras.optimizers.SGD(gradient_accumulation_steps=2, clipnorm=1.0))
    callbacks = [
        keras.callbacks.BackupAndRestore(f"{folder}/backup"),
        keras.callbacks.ModelCheckpoint(f"{folder}/new/m.keras"),
    ]
    history = model.fit(ROWS, ROWS, batch_size=4, verbose=0, callbacks=callbacks).history
    loaded = keras.saving.load_model(f"{folder}/new/m.keras")
    attributes = [sorted(vars(each)) for each in (model, model.optimizer, *callbacks)]
    return history, loaded.predict(ROWS, verbose=0).tolist(), attributes


def embedding_without_a_table(folder):
    class Tied(keras.layers.Embedding):
        embeddings = tf.eye(3)

        def build(self, input_shape=None):
            pass

    return Tied(3, 3)(np.array([2, 0])).numpy().tolist()


def mean_with_mixed_weights(folder):
    metric = keras.metrics.Mean()
    metric.update_state([1.0, 3.0], sample_weight=[1, 0.5])
    return float(metric.result())


def tapes_and_seeds(folder):
    tf.random.set_seed(3)
    weight = keras.Variable([1.0, 2.0], aggregation="sum")
    weight.assign_add([1.0, 1.0])
    with tf.GradientTape() as tape:
        loss = tf.function(lambda: tf.reduce_sum(weight * tf.random.normal([2])))()
    return tape.gradient(loss, weight).numpy().tolist()


def checkpoint(folder):
    variable = tf.Variable(2.0)
    path = tf.train.Checkpoint(v=variable).save(f"{folder}/c")
    variable.assign(0.0)
    tf.train.Checkpoint(v=variable).restore(path)
    return float(variable)


def another_strategy(folder):
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        return small_model().evaluate(ROWS, ROWS, verbose=0)


PROGRAMS = (
    train_and_reload,
    embedding_without_a_table,
    mean_with_mixed_weights,
    tapes_and_seeds,
    checkpoint,
    another_strategy,
)


def results():
    with tempfile.TemporaryDirectory() as folder:
        return {program.__name__: program(folder) for program in PROGRAMS}


def functions():
    """Every function of TensorFlow's and Keras's modules and classes, by its owner and name."""
    modules = [
        m for name, m in list(sys.modules.items()) if name.startswith(("keras", "tensorflow"))
    ]
    classes = {c for m in modules for c in vars(m).values() if issubclass(type(c), type)}
    return {
        (owner, name): value
        for owner in (*modules, *classes)
        for name, value in list(vars(owner).items())
        if type(value) is type(functions)
    }


def main():
    before, originals = results(), functions()
    with jobs.mirrored(2).scope():
        small_model().fit(ROWS, ROWS, verbose=0)
    patched = [key for key, value in functions().items() if originals.get(key, value) is not value]
    assert 0 < len(patched) <= MAX_PATCHES, patched
    assert results() == before, (results(), before)


class InertnessTest(absltest.TestCase):
    def test_plain_programs_and_the_number_of_patches(self):
        done = subprocess.run(
            [sys.executable, __file__], capture_output=True, text=True, timeout=280
        )
        self.assertEqual(done.returncode, 0, done.stderr[-3000:])

    def test_our_objects_copy_and_pickle_as_plain_ones(self):
        callback = keras.callbacks.BackupAndRestore(self.create_tempdir().full_path)
        with jobs.mirrored(2).scope():
            model = small_model()
        model.fit(ROWS, ROWS, verbose=0, callbacks=[callback])
        for each in (model, model.optimizer, callback):
            self.assertTrue(inspect.getmodule(type(each)).__name__.startswith("keras."))
            self.assertNotIn(b"strategies", pickle.dumps(each))
        for duplicate in (copy.deepcopy(callback), pickle.loads(pickle.dumps(callback))):
            duplicate.model.fit(ROWS, ROWS, verbose=0, callbacks=[duplicate])
            self.assertEqual(int(duplicate.model.optimizer.iterations), 2)
        self.assertEqual(int(model.optimizer.iterations), 1)


if __name__ == "__main__":
    parts = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    main()
