import os

import tensorflow as tf
import values_fixtures as fx
from absl.testing import parameterized

import tfdist_values


class Model(tf.Module):
    def __init__(self, weight, total):
        self.weight, self.total = weight, total

    @tf.function(input_signature=[tf.TensorSpec([])])
    def square(self, x):
        return x * tf.gather(self.weight, 0) ** 2

    @tf.function(input_signature=[])
    def count(self):
        self.weight.assign_add([1.0])
        return self.total.assign_add(1)


def new_model():
    return Model(fx.mirrored([3.0], fx.SUM), fx.sync_on_read(2, 5))


def load_distributed(path):
    """Loads under a scope whose variables are this package's."""

    def create(next_creator, **options):
        parts = []
        for device in ("CPU:0", "CPU:1"):
            with tf.device(device):
                parts.append(next_creator(**options))
        return tfdist_values.MirroredVariable(parts)

    with tf.variable_creator_scope(create):
        return tf.saved_model.load(path)


class SavingTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.path = os.path.join(self.create_tempdir().full_path, "saved")

    @parameterized.parameters(False, True)
    def test_a_checkpoint_holds_plain_values(self, asynchronous):
        checkpoint = tf.train.Checkpoint(model=new_model(), own=fx.distributed(1.0, 2.0))
        checkpoint.write(self.path, tf.train.CheckpointOptions(enable_async=asynchronous))
        checkpoint.sync()
        plain, own = Model(tf.Variable([0.0]), tf.Variable(0)), tf.Variable(0.0)
        tf.train.Checkpoint(model=plain, own=own).read(self.path).expect_partial()
        fx.assert_close([plain.weight[0], plain.total.numpy(), own.numpy()], [3, 7, 1])

    @parameterized.parameters(False, True)
    def test_restoring_sets_every_component(self, deferred):
        saved = {name: tf.Variable(7.0) for name in "abcd"}
        tf.train.Checkpoint(**saved).write(self.path)
        variables = {
            "a": fx.distributed(1.0, 2.0),
            "b": fx.mirrored(1.0),
            "c": fx.sync_on_read(1.0, 2.0),
            "d": fx.sync_on_read(1.0, 2.0, aggregation=fx.MEAN),
        }
        checkpoint = tf.train.Checkpoint(**({} if deferred else variables))
        status = checkpoint.read(self.path)
        for name, variable in variables.items():
            setattr(checkpoint, name, variable)
            fx.assert_holds(variable, 7, 0 if name == "c" else 7)
        status.assert_consumed()

    def test_a_checkpoint_can_be_written_by_a_function(self):
        checkpoint = tf.train.Checkpoint(model=new_model())
        fx.call(lambda: checkpoint.write(self.path), traced=True)
        total = tf.train.load_variable(self.path, "model/total/.ATTRIBUTES/VARIABLE_VALUE")
        self.assertEqual(total, 7)

    def test_a_saved_model_is_a_plain_one(self):
        model = new_model()
        model.count()
        with fx.strategy().scope():
            tf.saved_model.save(model, self.path)
        loaded = tf.saved_model.load(self.path)
        self.assertEqual(loaded.count(), 9)
        self.assertEqual(loaded.square(2.0), 50)

    def test_a_function_that_was_given_the_variable_is_saved(self):
        module = tf.Module()
        module.v = fx.mirrored(3.0)
        module.double = tf.function(lambda v: v * 2)
        module.double(module.v)
        tf.saved_model.save(module, self.path)
        loaded = tf.saved_model.load(self.path)
        self.assertEqual(loaded.double(tf.Variable(3.0)), 6)

    def test_a_trace_that_writes_every_copy_is_not_saved(self):
        model = new_model()
        model.traced = model.count.get_concrete_function()
        with self.assertRaisesRegex(ValueError, "uses every replica's copy"):
            tf.saved_model.save(model, self.path)

    @fx.both_modes
    def test_a_loaded_function_follows_the_replica(self, traced):
        tf.saved_model.save(new_model(), self.path, signatures={})
        loaded = load_distributed(self.path)
        self.assertIsInstance(loaded.weight, tfdist_values.MirroredVariable)
        fx.assert_holds(loaded.weight, [3], [3])
        loaded.weight.values[1].assign([4.0])

        def step(_):
            with tf.GradientTape() as tape:
                y = loaded.square(1.0)
            return y, tf.convert_to_tensor(tape.gradient(y, loaded.weight))[0]

        fx.assert_close(fx.run(step, traced), [[9, 6], [16, 8]])
        fx.assert_close(fx.call(lambda: step(None), traced), [9, 6])
        with fx.strategy().scope():
            self.assertEqual(fx.call(lambda: loaded.square(1.0), traced), 9)

    def test_a_loaded_model_serves_and_saves_again(self):
        model = new_model()
        tf.saved_model.save(model, self.path, signatures=model.square)
        loaded = load_distributed(self.path)
        loaded.weight.assign([5.0])
        tf.saved_model.save(loaded, self.path + "2", signatures=loaded.signatures)
        for each in (loaded, tf.saved_model.load(self.path + "2")):
            self.assertEqual(each.signatures["serving_default"](tf.ones([]))["output_0"], 25)
            self.assertEqual(each.square(1.0), 25)
