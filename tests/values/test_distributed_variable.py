import copy
import gc
import pickle
import traceback
import weakref

import keras
import numpy as np
import tensorflow as tf
import values_fixtures as fx
from absl.testing import parameterized

import tfdist_values
from tfdist_values import _context, _tf

each_kind = parameterized.parameters(*fx.KINDS)


class HandleTest(parameterized.TestCase):
    @parameterized.product(traced=[False, True], packed=[False, True])
    def test_follows_the_device_else_the_first(self, traced, packed):
        v = fx.distributed(1.0, 2.0, enable_packed_handle=packed)

        def use():
            with tf.device("CPU:1"):
                second = v.assign_add(10.0) + 0
            with tf.device("CPU:3"):
                return v + 0, second, tf.square(v), tf.identity(v)

        fx.assert_close(fx.call(use, traced), [1, 12, 1, 1])
        fx.assert_holds(v, 1, 12)

    @fx.both_modes
    def test_the_replica_outranks_the_device(self, traced):
        v = fx.distributed(1.0, 2.0)

        def step(_):
            with tf.device("CPU:0"):
                return tf.square(v)

        fx.assert_close(fx.run(step, traced), [1, 4])

    def test_the_update_outranks_the_replica(self):
        def step(replica):
            with _tf.distribute_lib.UpdateContext(1 - replica):
                updating = _context.current_replica()
            return _context.current_replica(), updating

        self.assertEqual(fx.run(step, traced=False), ((0, 1), (1, 0)))
        self.assertIsNone(_context.current_replica())
        self.assertIsNone(tf.distribute.get_strategy().run(_context.current_replica))

    def test_describes_itself(self):
        v = fx.distributed([1, 2], [3, 4])
        self.assertEqual((v.name, v.shape, v.dtype, v.trainable), ("v:0", [2], tf.int32, True))
        self.assertEndsWith(v.device, "CPU:0")
        self.assertRegex(repr(v), r"(?s)DistributedVariable 'v:0'.*\[1, 2\].*\[3, 4\]")
        with self.assertRaisesRegex(TypeError, "no VariableDef"):
            v.to_proto()

    def test_bad_components_are_refused(self):
        v = tf.Variable(1.0)
        for parts, error, text in [
            ([], ValueError, "got none"),
            ([v, 1.0], TypeError, "Component 1 must be a plain"),
            ([v, tf.Variable([1.0])], ValueError, "dtype and shape"),
            ([v, v], ValueError, "given twice"),
        ]:
            with self.assertRaisesRegex(error, text):
                tfdist_values.DistributedVariable(parts)


class TracingTest(parameterized.TestCase):
    def test_each_argument_updates_its_own_components(self):
        a, b = fx.mirrored(1.0), fx.mirrored(10.0)

        @tf.function(reduce_retracing=True)
        def add(x, y):
            x.assign_add(1.0)
            return y.assign_add(1.0)

        fx.assert_close([add(a, a), add(b, b), add(a, b), add(a, b)], [3, 12, 13, 14])
        fx.assert_holds(a, 5, 5)
        fx.assert_holds(b, 14, 14)
        self.assertEqual(add.experimental_get_tracing_count(), 3)

    def test_an_argument_is_traced_again_for_another_device(self):
        v = fx.distributed(1.0, 2.0)
        read = tf.function(lambda x, part: (x + 0, part + 0))
        with tf.device("CPU:1"):
            fx.assert_close(read(v, v.values[1]), [2, 2])
        fx.assert_close(read(v, v.values[1]), [1, 2])

    def test_a_trace_refuses_another_variable(self):
        a, b = fx.mirrored(1.0), fx.mirrored(10.0)

        def add(x):
            x.assign_add(1.0)

        signed = tf.function(add, input_signature=[tf.type_spec_from_value(a)])
        for function in (signed, tf.function(add).get_concrete_function(a)):
            function(a)
            with self.assertRaisesRegex(ValueError, "traced for another"):
                function(b)
        fx.assert_holds(a, 3, 3)
        fx.assert_holds(b, 10, 10)

    def test_a_trace_does_not_keep_its_argument_alive(self):
        v = fx.mirrored(1.0)
        read = tf.function(lambda x: x + 0)
        read(v)
        alive = weakref.ref(v)
        del v
        gc.collect()
        self.assertIsNone(alive())

    @each_kind
    def test_is_a_composite_of_its_handles(self, kind):
        v = kind(fx.components(1.0, 2.0))
        self.assertIsInstance(v, tf.__internal__.CompositeTensor)
        spec = tf.type_spec_from_value(v)
        handles = spec._to_components(v)
        self.assertEqual([id(h) for h in handles], [id(part.handle) for part in v.values])
        self.assertIs(spec._from_components(handles), v)
        rebuilt = spec._from_components(handles[::-1])
        self.assertIsInstance(rebuilt, kind)
        fx.assert_holds(rebuilt, 2, 1)
        self.assertIs(spec.value_type, kind)
        self.assertEqual(pickle.loads(pickle.dumps(spec)), spec)

    def test_is_one_leaf_to_modules_and_keras(self):
        module = tf.Module()
        module.a = v = fx.mirrored(1.0)
        module.b = [v]
        self.assertEqual([id(each) for each in module.variables], [id(v)])
        self.assertEqual([id(each) for each in keras.tree.flatten({"v": v})], [id(v)])

    def test_autograph_leaves_the_package_alone(self):
        v = fx.mirrored([1.0, 2.0])
        seen = []

        class Spy:
            def __tf_tensor__(self, dtype=None, name=None):
                seen.extend(frame.filename for frame in traceback.extract_stack())
                return tf.ones([2])

        tf.function(lambda: v.assign_add(Spy()))()
        self.assertLen([name for name in seen if "__autograph_generated" in name], 2)


def in_cond(v):
    return tf.cond(tf.random.uniform([]) < 2, lambda: v * v, lambda: v * 0)


def in_while(v):
    return tf.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, x * v), (0, tf.ones([2])))[1]


def in_custom_gradient(v):
    @tf.custom_gradient
    def square(x):
        return x * v * v, lambda dy, variables: (dy, [2 * dy * each for each in variables])

    return square(tf.ones([2]))


SQUARES = {
    "plain": lambda v: v * v,
    "fast_path": tf.square,
    "sparse": lambda v: tf.gather(v, [0, 1]) ** 2,
    "gather_nd": lambda v: tf.gather_nd(v, [[0], [1]]) ** 2,
    "cond": in_cond,
    "while": in_while,
    "closure": lambda v: tf.function(lambda: v * v, autograph=False)(),
    "argument": lambda v: tf.function(lambda x: x * x, autograph=False)(v),
    "custom_gradient": in_custom_gradient,
    "recompute_grad": lambda v: tf.recompute_grad(lambda x: x * v * v)(tf.ones([2])),
}


class GradientTest(parameterized.TestCase):
    @parameterized.product(name=list(SQUARES), traced=[False, True])
    def test_each_replica_gets_its_own_gradient(self, name, traced):
        v = (
            fx.sync_on_read([1.0, 2.0], [3.0, 4.0])
            if traced
            else fx.distributed([1.0, 2], [3.0, 4])
        )

        def step(_):
            with tf.GradientTape() as tape:
                loss = SQUARES[name](v)
            self.assertEqual([id(each) for each in tape.watched_variables()], [id(v)])
            gradient = tape.gradient(loss, v)
            self.assertEqual(
                isinstance(gradient, tf.IndexedSlices), name in ("sparse", "gather_nd")
            )
            return tf.convert_to_tensor(gradient)

        fx.assert_close(fx.run(step, traced), [[2, 4], [6, 8]])

    @parameterized.product(traced=[False, True], packed=[False, True])
    def test_outside_a_replica(self, traced, packed):
        v = fx.distributed(3.0, 5.0, enable_packed_handle=packed)

        def gradient():
            with tf.GradientTape() as tape:
                loss = v * v
            return tape.gradient(loss, v)

        fx.assert_close(fx.call(gradient, traced), 6)


class CopyTest(parameterized.TestCase):
    @parameterized.product(
        kind=fx.KINDS, clone=[copy.deepcopy, lambda v: pickle.loads(pickle.dumps(v))]
    )
    def test_a_copy_keeps_devices_and_values(self, kind, clone):
        v = kind(fx.components(np.int64(2**60 + 1), np.int64(2)))
        with fx.strategy().scope():
            first, second = clone([v, v])
        v.values[1].assign(7)
        self.assertIs(first, second)
        self.assertIs(type(first), kind)
        self.assertEqual((first.devices, first.name), (v.devices, v.name))
        self.assertEqual([part.numpy() for part in first.values], [2**60 + 1, 2])

    def test_only_deepcopy_keeps_the_strategy(self):
        v = fx.mirrored(1.0, fx.MEAN, strategy=fx.strategy())
        self.assertIs(copy.deepcopy(v).distribute_strategy, fx.strategy())
        unpickled = pickle.loads(pickle.dumps(v))
        self.assertIsNone(unpickled.distribute_strategy)
        self.assertEqual(unpickled.aggregation, fx.MEAN)
