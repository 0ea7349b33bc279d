"""Traces real TPU computations from an offline topology. Only the last test needs a TPU."""

import os
import types
import unittest
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from tensorflow.core.protobuf import saved_model_pb2

import tfdist_values
from strategies.tpu import TPUStrategy

CORES = 2
ON_READ = {
    "synchronization": tf.VariableSynchronization.ON_READ,
    "aggregation": tf.VariableAggregation.SUM,
}


class OfflineResolver(tf.distribute.cluster_resolver.SimpleClusterResolver):
    """Describes one host with two cores, and contacts nothing."""

    def __init__(self):
        super().__init__(tf.train.ClusterSpec({}))

    def get_tpu_system_metadata(self):
        names = [f"/job:localhost/replica:0/task:0/device:TPU:{core}" for core in range(CORES)]
        return tf.tpu.experimental.TPUSystemMetadata(
            num_cores=CORES,
            num_hosts=1,
            num_of_cores_per_host=CORES,
            topology=None,
            devices=[types.SimpleNamespace(name=name) for name in names],
        )


def offline_strategy(packed=True):
    strategy = TPUStrategy(OfflineResolver())
    strategy._enable_packed_variable_in_eager_mode = packed
    # Without the hardware, components live on virtual CPUs. Tracing never looks at their device.
    cpus = tf.config.list_logical_devices("CPU")[:CORES]
    strategy.extended._tpu_devices = np.array([[cpu.name] for cpu in cpus], dtype=object)
    return strategy


def trace(strategy, step, *args):
    # Named, because the computation's name scope is made from the function's name.
    @tf.function
    def run_step():
        return strategy.run(step, args)

    return run_step.get_concrete_function().graph


def ops_of(graph, kind):
    return [op for op in graph.get_operations() if op.type == kind]


def replicated_handles(graph):
    return [op for op in ops_of(graph, "TPUReplicatedInput") if op.outputs[0].dtype == tf.resource]


def source_of(tensor):
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor.op


class TracedTest(parameterized.TestCase):
    def test_the_scope_creates_equal_copies(self):
        strategy = offline_strategy()
        with strategy.scope():
            weight = tf.Variable(lambda: tf.random.normal([3]), name="w")
            total = tf.Variable(0, **ON_READ)
            with self.assertRaisesRegex(ValueError, "synchronization NONE"):
                tf.Variable(0, synchronization=tf.VariableSynchronization.NONE)
        self.assertIsInstance(strategy, tf.distribute.TPUStrategy)
        self.assertIsInstance(weight, tfdist_values.MirroredVariable)
        self.assertIsInstance(total, tfdist_values.SyncOnReadVariable)
        self.assertEqual([device[-5:] for device in weight.devices], ["CPU:0", "CPU:1"])
        self.assertTrue(strategy.extended.variable_created_in_scope(weight))
        np.testing.assert_array_equal(*weight.values)

    @parameterized.product(packed=[False, True], on_read=[False, True])
    def test_the_handle_is_the_replicated_one(self, packed, on_read):
        strategy = offline_strategy(packed)
        with strategy.scope():
            v = tf.Variable(1.0, **(ON_READ if on_read else {}))

        def step():
            v.assign_add(1.0)
            return tf.cond(v > 0, lambda: v * 2, lambda: v * 3)

        graph = trace(strategy, step)
        (handle,) = replicated_handles(graph)
        self.assertEqual(handle.get_attr("is_mirrored_variable"), not on_read)
        self.assertEqual(handle.get_attr("is_packed"), packed)
        self.assertLen(handle.inputs, 1 if packed else CORES)
        (write,) = ops_of(graph, "AssignAddVariableOp")
        self.assertIs(source_of(write.inputs[0]), handle)
        self.assertEmpty(ops_of(graph, "CrossReplicaSum"))

    @parameterized.parameters("SUM", "MEAN", "ONLY_FIRST_REPLICA")
    def test_an_aggregated_write_crosses_replicas(self, aggregation):
        strategy = offline_strategy()
        with strategy.scope():
            v = tf.Variable(1.0, aggregation=tf.VariableAggregation[aggregation])

        def step():
            return v.assign_add(1.0)

        graph = trace(strategy, step)
        self.assertLen(ops_of(graph, "CrossReplicaSum"), 1)
        self.assertLen(ops_of(graph, "AssignAddVariableOp"), 1)

    def test_variables_and_per_replica_values_can_be_arguments(self):
        strategy = offline_strategy()
        with strategy.scope():
            v = tf.Variable(1.0)

        def step(variable, delta):
            if delta > 0:
                variable.assign_add(delta)

        graph = trace(strategy, step, v, tfdist_values.PerReplica([1.0, 2.0]))
        self.assertLen(replicated_handles(graph), 1)
        (fed,) = [
            op for op in ops_of(graph, "TPUReplicatedInput") if op.outputs[0].dtype == tf.float32
        ]
        self.assertEqual([tf.get_static_value(each) for each in fed.inputs], [1, 2])

    @parameterized.parameters(False, True)
    def test_a_keras_optimizer_step(self, packed):
        strategy = offline_strategy(packed)
        with strategy.scope():
            model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
            optimizer = keras.optimizers.Adam(weight_decay=0.1)
            optimizer.build(model.trainable_variables)

        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(x))
            optimizer.apply(tape.gradient(loss, model.trainable_variables))
            return loss

        graph = trace(strategy, step, tf.ones([4, 3]))
        handles = replicated_handles(graph)
        self.assertLen(handles, len(model.variables) + len(optimizer.variables))
        self.assertLen(ops_of(graph, "CrossReplicaSum"), len(model.trainable_variables))
        writes = [op for op in graph.get_operations() if op.type.startswith("Assign")]
        written = {source_of(op.inputs[0]) for op in writes}
        self.assertContainsSubset(written, handles)
        self.assertLen(written, len(handles) - 1)  # All but the learning rate.

    def test_the_host_updates_reduces_and_gathers_every_component(self):
        strategy = offline_strategy()
        with strategy.scope():
            v = tf.Variable([1.0])
        strategy.extended.update(v, lambda part, x: part.assign_add(x), args=([2.0],))
        np.testing.assert_array_equal(strategy.gather(v, axis=0), [3, 3])
        self.assertEqual(strategy.reduce("SUM", tfdist_values.PerReplica([1.0, 2.0]), None), 3)

    def test_an_ungrouped_update_gives_each_components_result(self):
        strategy = offline_strategy()
        with strategy.scope():
            v = tf.Variable(1.0)
        deltas = tfdist_values.PerReplica([1.0, 2.0])
        results = strategy.extended.update(v, lambda p, x: p.assign_add(x), (deltas,), group=False)
        self.assertIsInstance(results, tuple)
        np.testing.assert_array_equal(results, [2, 3])

    def test_reduce_to_a_variable_gives_a_copy_for_each_component(self):
        strategy = offline_strategy()
        with strategy.scope():
            v = tf.Variable(1.0)
        parts = tfdist_values.PerReplica([tf.constant(1.0), tf.constant(2.0)])
        total = strategy.extended.reduce_to("SUM", parts, v)
        self.assertIsInstance(total, tfdist_values.Mirrored)
        self.assertEqual(total.devices, v.devices)
        np.testing.assert_array_equal(total.values, [3, 3])

    def test_a_saved_model_can_expand_its_variables(self):
        module, path = tf.Module(), self.create_tempdir().full_path
        with offline_strategy().scope():
            module.v = tf.Variable(2.0, name="v")
        policy = tf.saved_model.experimental.VariablePolicy.EXPAND_DISTRIBUTED_VARIABLES
        options = tf.saved_model.SaveOptions(experimental_variable_policy=policy)
        tf.saved_model.save(module, path, options=options)
        saved = saved_model_pb2.SavedModel.FromString(Path(path, "saved_model.pb").read_bytes())
        nodes = saved.meta_graphs[0].object_graph_def.nodes
        (variable,) = [node.variable for node in nodes if node.HasField("variable")]
        names = [part.name for part in variable.experimental_distributed_variable_components]
        self.assertEqual(names, ["v", "v/replica_1"])

    def test_eager_runs_share_a_trace(self):
        strategy = offline_strategy()
        with strategy.scope():
            v = tf.Variable(1.0)

        @tf.function
        def step(variable, delta):
            return variable + delta

        for value in (1.0, 2.0, 3.0):
            with self.assertRaises(tf.errors.OpError):  # Executing, after tracing, needs a TPU.
                strategy.run(step, (v, tfdist_values.PerReplica([tf.constant(value)] * CORES)))
        self.assertEqual(strategy._traced_run(step, None).experimental_get_tracing_count(), 1)

    def test_a_saved_model_is_plain_and_loads_as_replicated(self):
        module = tf.Module()
        saver = offline_strategy()
        with saver.scope():
            module.v = tf.Variable(2.0)
        module.add = tf.function(lambda: module.v.assign_add(1.0), input_signature=[])
        path = self.create_tempdir().full_path
        tf.saved_model.save(module, path)
        plain = tf.saved_model.load(path)
        self.assertEqual(plain.add(), 3)

        strategy = offline_strategy()
        with strategy.scope():
            loaded = tf.saved_model.load(path)
        np.testing.assert_array_equal(loaded.v.values, [2, 2])
        self.assertLen(replicated_handles(trace(strategy, loaded.add)), 1)


@unittest.skipUnless(
    os.environ.get("TFDIST_TEST_TPU"),
    "needs a TPU: on a TPU VM, set TFDIST_TEST_TPU=1",
)
class HardwareTest(parameterized.TestCase):
    def test_a_step_keeps_the_copies_equal(self):
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver("local")
        tf.tpu.experimental.initialize_tpu_system(resolver)
        strategy = TPUStrategy(resolver)
        with strategy.scope():
            weight = keras.Variable(1.0)
            steps = tf.Variable(0, **ON_READ)
            optimizer = keras.optimizers.SGD(0.01)
            optimizer.build([weight])

        @tf.function
        def step():
            with tf.GradientTape() as tape:
                loss = weight * weight
            optimizer.apply(tape.gradient(loss, [weight]))
            steps.assign_add(1)

        strategy.run(step)
        cores = strategy.num_replicas_in_sync
        self.assertEqual(steps.numpy(), cores)
        np.testing.assert_allclose(weight.value.values, [1 - 0.02 * cores] * cores, rtol=1e-5)
