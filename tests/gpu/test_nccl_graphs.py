"""Inspects the graphs that are traced for two GPUs, for what a run on the stand-in cannot show."""

import collections

import ring_checks
import tensorflow as tf
from absl.testing import parameterized
from ring_checks import all_reduce, hidden, rank

import strategies

GPUS = [f"/job:localhost/replica:0/task:0/device:GPU:{index}" for index in range(2)]
LARGE = 1000
Options = tf.distribute.experimental.CommunicationOptions
Launch = collections.namedtuple("Launch", "call collective function")


def on_gpus(hint="nccl", **options):
    return ring_checks.rewired(strategies.MirroredStrategy(["CPU:0"]), GPUS, hint, **options)


def large(dtype=tf.float32):
    return tf.cast(tf.random.stateless_uniform([LARGE], [rank(), 0]), dtype)


def trace(function):
    return tf.function(function, autograph=False).get_concrete_function().graph


def trace_step(strategy, step):
    return trace(lambda: strategy.run(step))


def trace_reduce(strategy, step):
    def reduce():
        values = tf.nest.flatten(strategy.run(step))
        return strategy.extended.batch_reduce_to("SUM", [(value, value) for value in values])

    return trace(reduce)


def trace_sums(where, strategy, values):
    if where == "inside":
        return trace_step(strategy, lambda: all_reduce(values()))
    return trace_reduce(strategy, values)


def launches(graph, device):
    """The calls that hold a collective, in the order of tracing."""
    found = []
    for op in graph.get_operations():
        if op.type == "StatefulPartitionedCall" and op.device == device:
            function = graph._get_function(op.get_attr("f").name)
            body = function.graph.get_operations()
            found += [Launch(op, o, function) for o in body if o.type == "CollectiveReduceV2"]
    return found


def ancestors(op):
    seen, waiting = set(), [op]
    while waiting:
        op = waiting.pop()
        new = {*(tensor.op for tensor in op.inputs), *op.control_inputs} - seen
        seen |= new
        waiting += new
    return seen


def group(launch):
    return tuple(int(tf.get_static_value(tensor)) for tensor in launch.collective.inputs[1:3])


class NcclGraphTest(parameterized.TestCase):
    @parameterized.product(hint=["nccl", "ring"], where=["inside", "outside"])
    def test_the_collective(self, hint, where):
        graph = trace_sums(where, on_gpus(hint), lambda: [large(), large()])
        (first,), (second,) = (launches(graph, device) for device in GPUS)
        self.assertEqual(group(first), group(second))
        self.assertEqual(group(first)[0], 2)
        for launch, device in zip((first, second), GPUS, strict=True):
            op = launch.collective
            self.assertEqual(op.device, device)
            self.assertEqual(op.get_attr("communication_hint"), hint.encode())
            self.assertEqual((op.get_attr("merge_op"), op.get_attr("final_op")), (b"Add", b"Id"))
            self.assertEqual(op.get_attr("timeout_seconds"), 0)
            self.assertEqual(op.get_attr("Nordering_token"), 1)
            self.assertTrue(launch.function.cached_definition.attr["_noinline"].b)
        self.assertIsNot(first.call.inputs[-1], second.call.inputs[-1])

    def test_dtypes_and_strategies_share_a_group_and_a_devices_order(self):
        pair = on_gpus(), on_gpus()

        def both():
            values = [s.run(lambda: (large(), large(tf.float64))) for s in pair]
            return [s.reduce("SUM", value) for s, value in zip(pair, values, strict=True)]

        found = launches(trace(both), GPUS[0])
        self.assertLen({group(launch) for launch in found}, 1)
        self.assertLen({launch.call.inputs[-1].ref() for launch in found}, 1)
        self.assertIn(found[1].call, ancestors(found[2].call))

    def test_each_device_launches_in_program_order_and_waits_for_no_other(self):
        graph = trace_step(on_gpus(num_packs=0), lambda: [all_reduce([large()] * 2) for _ in "ab"])
        first, second = ([launch.call for launch in launches(graph, device)] for device in GPUS)
        for own, others in ((first, second), (second, first)):
            self.assertLen(own, 4)
            for position, call in enumerate(own):
                self.assertContainsSubset(own[:position], ancestors(call))
                self.assertNoCommonElements(others, ancestors(call))

    def test_launch_follows_the_comparison_which_waits_for_no_value(self):
        values = []
        graph = trace_step(on_gpus(), lambda: values.append(large()) or all_reduce(values[-1]))
        for device, value in zip(GPUS, values, strict=True):
            before = ancestors(launches(graph, device)[0].call)
            self.assertIn("Assert", {op.type for op in before})
            for check in (op for op in before if op.type == "Assert"):
                self.assertNotIn(value.op, ancestors(check))

    @parameterized.product(where=["inside", "outside"], shape_is_known=[True, False])
    def test_nothing_large_leaves_its_device(self, where, shape_is_known):
        def values():
            dense = [large(dtype) for dtype in (tf.float16, tf.bfloat16, tf.float32, tf.float64)]
            return [*(dense if shape_is_known else map(hidden, dense)), tf.constant(1)]

        graph = trace_sums(where, on_gpus(), values)
        self.assertLen(launches(graph, GPUS[1]), 2)
        for op in graph.get_operations():
            for tensor in op.inputs:
                if tensor.dtype.is_floating and tensor.op.device in GPUS and op.device:
                    self.assertEqual(op.device, tensor.op.device, op.name)

    def test_only_float32_and_float64_reach_nccl(self):
        dtypes = (tf.int32, tf.int64, tf.uint8, tf.complex64, tf.float16, tf.bfloat16, tf.float64)

        def step():
            slices = tf.IndexedSlices(large(), tf.range(LARGE))
            return all_reduce([*map(large, dtypes), slices]), all_reduce(large(), "MAX")

        found = launches(trace_step(on_gpus(), step), GPUS[0])
        self.assertEqual(
            [(launch.call.inputs[0].dtype, launch.call.inputs[0].shape[0]) for launch in found],
            [(tf.float32, 2 * LARGE), (tf.float64, LARGE)],
        )

    def test_nccl_never_gets_an_empty_tensor(self):
        graph = trace_step(on_gpus(), lambda: all_reduce(tf.zeros([0, 3])))
        self.assertEqual(launches(graph, GPUS[0])[0].call.inputs[0].shape, [1])

    @parameterized.parameters(
        ({}, 0, [6]),
        ({"num_packs": 2}, 0, [3, 3]),
        ({"num_packs": 0}, 0, [1] * 6),
        ({"bytes_per_pack": 8 * LARGE}, 0, [2, 2, 2]),
        ({"bytes_per_pack": 8 * LARGE}, 16 * LARGE, [4, 2]),
    )
    def test_packs(self, settings, bytes_for_the_call, expected):
        options = Options(bytes_per_pack=bytes_for_the_call)
        graph = trace_step(on_gpus(**settings), lambda: all_reduce([large()] * 6, options=options))
        sizes = [launch.call.inputs[0].shape[0] // LARGE for launch in launches(graph, GPUS[1])]
        self.assertEqual(sizes, expected)
