"""TensorFlow 1's checkpoints, which know a variable by its name, reach every copy."""

import keras
import tensorflow as tf
import values_fixtures as fx
from absl.testing import parameterized

import jobs

v1 = tf.compat.v1
WAYS = (
    ("checkpoint", lambda path, v: tf.train.Checkpoint(v=v).restore(path).assert_consumed()),
    ("init_from_checkpoint", lambda path, v: v1.train.init_from_checkpoint(path, {"v": v})),
    ("saver_of_list", lambda path, v: v1.train.Saver([v]).restore(None, path)),
    ("saver_of_dict", lambda path, v: v1.train.Saver({"v": v}).restore(None, path)),
)


class NameBasedTest(parameterized.TestCase):
    def saved(self, variable=None):
        variable = tf.Variable([4.0, 5.0]) if variable is None else variable
        return v1.train.Saver({"v": variable}).save(None, f"{self.create_tempdir().full_path}/old")

    @parameterized.named_parameters(*WAYS)
    def test_each_kind_of_variable(self, restore):
        path, zeros = self.saved(), [0.0, 0.0]
        for variable, second in (
            (fx.mirrored(zeros), [4, 5]),
            (fx.distributed(zeros, zeros), [4, 5]),
            (fx.sync_on_read([1.0, 1.0], [1.0, 1.0]), zeros),
            (fx.sync_on_read(zeros, zeros, aggregation=fx.MEAN), [4, 5]),
        ):
            restore(path, variable)
            fx.assert_holds(variable, [4, 5], second)

    @parameterized.named_parameters(*WAYS)
    def test_in_a_scope(self, restore):
        path = self.saved()
        with jobs.mirrored(2).scope():
            variable = tf.Variable([0.0, 0.0], name="v")
            restore(path, variable)
        fx.assert_holds(variable, [4, 5], [4, 5])

    def test_keras_variable(self):
        with jobs.mirrored(2).scope():
            variable = keras.Variable([0.0, 0.0], name="v")
        v1.train.Saver({"v": variable}).restore(None, self.saved(keras.Variable([4.0, 5.0])))
        fx.assert_holds(variable.value, [4, 5], [4, 5])

    def test_variable_that_is_made_after_the_restore(self):
        checkpoint = tf.train.Checkpoint()
        checkpoint.restore(self.saved())
        with jobs.mirrored(2).scope():
            checkpoint.v = tf.Variable([0.0, 0.0], name="v")
        fx.assert_holds(checkpoint.v, [4, 5], [4, 5])

    def test_a_saver_writes_the_whole_of_a_sum(self):
        path = self.saved(fx.sync_on_read([1.0, 2.0], [3.0, 3.0]))
        fx.assert_close(tf.train.load_variable(path, "v"), [4, 5])

    def test_wrong_shape_names_the_variable(self):
        with self.assertRaisesRegex(ValueError, r"shape \(1,\) and name v"):
            v1.train.Saver({"v": fx.mirrored([0.0])}).restore(None, self.saved())
