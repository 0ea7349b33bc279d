import collections
import pickle
import subprocess
import sys

import numpy as np
import tensorflow as tf
import values_fixtures as fx
from absl.testing import parameterized

from tfdist_values import (
    Mirrored,
    MirroredSpec,
    PerReplica,
    PerReplicaSpec,
    regroup,
    select_replica,
)

Point = collections.namedtuple("Point", "x y")

COMPONENTS = {
    "unequal_shapes": lambda: (tf.constant([1.0]), tf.constant([2.0, 3.0])),
    "nests": lambda: [{"a": tf.constant(i), "b": (tf.constant("x"), None)} for i in (1, 2)],
    "slices": lambda: [tf.IndexedSlices(tf.ones([n, 2]), tf.range(n)) for n in (1, 2)],
    "ragged": lambda: (tf.ragged.constant([[1], []]), tf.ragged.constant([[2, 3]])),
    "sparse": lambda: (tf.sparse.from_dense([0, 1]), tf.sparse.from_dense([2, 0, 3])),
}
each_component_kind = parameterized.product(kind=[PerReplica, Mirrored], name=list(COMPONENTS))


def on_devices(*values):
    placed = []
    for index, value in enumerate(values):
        with tf.device(f"CPU:{index}"):
            placed.append(tf.identity(value))
    return placed


class CompositeTest(parameterized.TestCase):
    def assert_same(self, actual, expected):
        self.assertIs(type(actual), type(expected))
        flat = [tf.nest.flatten(each, expand_composites=True) for each in (actual, expected)]
        for a, b in zip(*flat, strict=True):
            np.testing.assert_array_equal(a, b)

    @each_component_kind
    def test_passes_through_a_function_with_one_trace(self, kind, name):
        value = kind(COMPONENTS[name]())
        identity = tf.function(lambda x: x, autograph=False)
        self.assert_same(identity(value), value)
        identity(kind(COMPONENTS[name]()))
        self.assertEqual(identity.experimental_get_tracing_count(), 1)

    @each_component_kind
    def test_passes_through_signature_cond_and_optional(self, kind, name):
        value = kind(COMPONENTS[name]())

        @tf.function(input_signature=[tf.type_spec_from_value(value)], autograph=False)
        def through(x):
            x = tf.cond(tf.random.uniform([]) < 2, lambda: x, lambda: x)
            return tf.experimental.Optional.from_value(x).get_value()

        self.assert_same(through(value), value)

    @parameterized.parameters(
        (PerReplicaSpec(*[tf.TensorSpec([None])] * 2),), (tf.TensorShape([None]),)
    )
    def test_while_loop_takes_a_spec_or_a_shape_as_invariant(self, invariant):
        def grow(i, x):
            return i + 1, PerReplica(tf.concat([v, v], 0) for v in x.values)

        def loop():
            start = (0, PerReplica([tf.ones([1]), tf.ones([2])]))
            return tf.while_loop(lambda i, _: i < 2, grow, start, (tf.TensorShape([]), invariant))

        self.assertEqual([len(v) for v in fx.call(loop, traced=True)[1].values], [4, 8])

    def test_reduce_retracing_relaxes_shapes(self):
        identity = tf.function(lambda x: x, reduce_retracing=True, autograph=False)
        for n in range(1, 6):
            self.assertLen(identity(PerReplica([tf.ones([n]), tf.ones([n + 1])])).values[1], n + 1)
        self.assertEqual(identity.experimental_get_tracing_count(), 2)

    @parameterized.parameters(PerReplicaSpec, MirroredSpec)
    def test_specs_serialise(self, kind):
        spec = kind(tf.TensorSpec([None]), {"a": tf.RaggedTensorSpec([2, None], tf.int32)})
        with self.assertWarnsRegex(UserWarning, "registered"):
            proto = spec.experimental_as_proto()
        self.assertEqual(kind.experimental_from_proto(proto), spec)
        self.assertEqual(pickle.loads(pickle.dumps(spec)), spec)

    def test_a_component_without_a_spec_fails_only_when_one_is_needed(self):
        value = PerReplica([object(), object()])
        self.assertIs(select_replica(1, [value])[0], value.values[1])
        self.assertEqual(value.devices, (None, None))
        with self.assertRaisesRegex(TypeError, "object, which has no tf.TypeSpec"):
            tf.type_spec_from_value(value)

    def test_variables_in_a_result_are_read(self):
        parts = fx.components(1.0, 2.0)
        result = fx.call(lambda: PerReplica([parts[0], parts[1].assign_add(1.0)]), traced=True)
        fx.assert_close(result.values, [1, 3])


class AccessTest(parameterized.TestCase):
    def test_get_takes_partial_names(self):
        value = PerReplica(on_devices(1.0, 2.0))
        for name in ("CPU:1", "/cpu:1", value.devices[1], tf.config.list_logical_devices()[1]):
            self.assertIs(value.get(name), value.values[1])
        with self.assertRaisesRegex(ValueError, "no component on 'CPU:3'"):
            value.get("CPU:3")
        self.assertRegex(repr(value), r"PerReplica\(\{\n  0: .*1\.0.*\n  1: .*2\.0")

    def test_per_replica_is_not_a_tensor(self):
        with self.assertRaisesRegex(ValueError, "strategy.reduce or strategy.gather"):
            tf.square(PerReplica([1.0, 2.0]))

    @fx.both_modes
    def test_mirrored_converts_to_the_nearest_copy(self, traced):
        value = Mirrored(on_devices(1.0, 2.0))

        def on(device):
            with tf.device(device):
                return tf.convert_to_tensor(value)

        fx.assert_close(fx.call(lambda: [on("CPU:1"), on("CPU:3"), value + 0], traced), [2, 1, 1])
        fx.assert_close(fx.run(lambda _: on("CPU:0"), traced), [1, 2])

    def test_mirrored_does_arithmetic(self):
        x = Mirrored(on_devices(4.0, 4.0))
        results = [x + x, 1 - x, np.float32(2) * x, tf.ones([]) / x, -x, x**2, x > 3, x.numpy()]
        fx.assert_close([float(each) for each in results], [8, -3, 8, 0.25, -4, 16, 1, 4])

    def test_importing_starts_no_runtime_and_loads_no_strategy(self):
        code = (
            "import sys, tfdist_values; from tfdist_values import _tf;"
            "context = _tf.context.context_safe();"
            "assert context is None or not context._initialized;"
            "assert 'strategies' not in sys.modules"
        )
        self.assertEqual(subprocess.run([sys.executable, "-c", code], check=False).returncode, 0)


class StructureTest(parameterized.TestCase):
    def test_select_undoes_regroup(self):
        shared = object()
        nests = [
            {"z": [i, (shared, Point(i + 2, None))], "a": collections.OrderedDict(k=str(i))}
            for i in range(2)
        ]
        joined = regroup(nests)
        self.assertEqual(list(joined), ["z", "a"])
        self.assertIs(joined["z"][1][0], shared)
        self.assertEqual(joined["z"][1][1].x.values, (2, 3))
        self.assertIsInstance(joined["a"], collections.OrderedDict)
        self.assertEqual([select_replica(i, joined) for i in range(2)], nests)

    def test_a_lone_replica_is_wrapped_only_on_request(self):
        nest = (1, [2])
        self.assertIs(regroup([nest]), nest)
        wrapped = regroup([nest], Mirrored, always_wrap=True)
        self.assertIsInstance(wrapped[1][0], Mirrored)
        self.assertEqual(wrapped[1][0].values, (2,))

    @parameterized.parameters(*fx.KINDS)
    def test_variables_stay_whole(self, kind):
        variable = kind(fx.components(1.0, 1.0))
        self.assertIs(select_replica(1, {"v": variable})["v"], variable)
        self.assertIs(regroup([[part] for part in variable.values])[0], variable)
        self.assertIs(regroup([variable, variable], always_wrap=True), variable)
        self.assertIsInstance(regroup(variable.values[::-1]), PerReplica)

    @parameterized.parameters(([[1], [1, 2]],), ([{"a": 1}, {"b": 1}],), ([(1,), None],))
    def test_different_structures_are_refused(self, values):
        with self.assertRaisesRegex(ValueError, "same structure, but replica 0 gave"):
            regroup(values)

    def test_a_missing_component_is_refused_unless_all_are_equal(self):
        self.assertEqual(select_replica(2, Mirrored([7])), 7)
        with self.assertRaisesRegex(ValueError, "Replica 2 has no component"):
            select_replica(2, PerReplica([1, 2]))
