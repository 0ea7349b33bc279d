import pickle

import numpy as np
import tensorflow as tf
import values_fixtures as fx
from absl.testing import parameterized

from tfdist_values import Mirrored, PerReplica, _group, _tf


def rows(values, indices):
    return tf.IndexedSlices(tf.constant(values), tf.constant(indices))


class SecondWorker(_group.LocalGroup):
    """Replicas 2 and 3 of four, where each of the first two holds 100."""

    first_replica = 2

    def __init__(self):
        super().__init__(4)

    def combine(self, aggregation, values):
        return super().combine(aggregation, [tf.zeros_like(values[0]) + 100] * 2 + list(values))


class MirroredVariableTest(parameterized.TestCase):
    @parameterized.product(
        [
            {"aggregation": fx.NONE, "expected": (11, 13)},
            {"aggregation": fx.SUM, "expected": (14, 14)},
            {"aggregation": fx.MEAN, "expected": (12, 12)},
            {"aggregation": fx.FIRST, "expected": (11, 11)},
        ],
        traced=[False, True],
    )
    def test_replicas_combine_what_they_write(self, aggregation, expected, traced):
        v = fx.mirrored(10.0, aggregation)
        fx.assert_close(fx.run(lambda r: v.assign_add(1.0 + 2 * r), traced), expected)
        fx.assert_holds(v, *expected)

    @parameterized.product(
        [
            {"aggregation": fx.SUM, "expected": [4, 4, 0]},
            {"aggregation": fx.MEAN, "expected": [2, 2, 0]},
            {"aggregation": fx.FIRST, "expected": [2, 0, 0]},
        ],
        method=["rows", "scalar", "points"],
        traced=[False, True],
    )
    def test_sparse_additions_of_unequal_lengths(self, aggregation, expected, method, traced):
        v = fx.mirrored([0.0, 0.0, 0.0], aggregation)

        def step(replica):
            indices = [[0], [1, 0, 1]][replica]
            if method == "points":
                v.scatter_nd_add([[i] for i in indices], [2.0] * len(indices))
            else:
                v.scatter_add(rows([2.0] * len(indices) if method == "rows" else 2.0, indices))

        fx.run(step, traced)
        fx.assert_holds(v, expected, expected)

    @fx.both_modes
    def test_the_first_replica_decides_where_to_write(self, traced):
        v = fx.mirrored(np.zeros([4, 2], np.float32), fx.FIRST)

        def step(r):
            v.batch_scatter_update(rows([[1.0 + r]] * 4, [[r]] * 4))
            v[1 + r].assign([2.0 + r] * 2)
            v.scatter_nd_update([[2, 1 - r]], [3.0 + r])
            v.scatter_max(rows([[4.0 + r] * 2], [3 - r]))

        fx.run(step, traced)
        fx.assert_holds(v, *[[[1, 0], [2, 2], [1, 3], [4, 4]]] * 2)

    @fx.both_modes
    def test_a_slice_is_summed_only_if_it_is_the_same_everywhere(self, traced):
        v = fx.mirrored([0.0, 0.0], fx.SUM)
        fx.run(lambda r: v[1].assign(1.0 + r), traced)
        fx.assert_holds(v, [0, 3], [0, 3])
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "different slices"):
            fx.run(lambda r: v[r].assign(1.0), traced)

    @parameterized.parameters("update", "min", "max", "mul", "div")
    def test_a_sum_of_other_scatters_has_no_meaning(self, name):
        v = fx.mirrored([1.0], fx.SUM)
        with self.assertRaisesRegex(NotImplementedError, f"scatter_{name} in a replica"):
            fx.run(lambda _: getattr(v, f"scatter_{name}")(rows([1.0], [0])), traced=False)

    @fx.both_modes
    def test_a_chained_write_keeps_the_policy(self, traced):
        v = fx.mirrored(0.0, fx.SUM)

        def outside():
            with tf.control_dependencies([v.assign_add(1.0).assign_add(v)]):
                tf.group(v.assign_add(1.0), v.assign_add(1.0, read_value=False))

        fx.call(outside, traced)
        fx.run(lambda _: v.assign_add(1.0).assign_add(1.0), traced)
        fx.assert_holds(v, 8, 8)

    def test_a_graph_watches_the_variable_and_not_the_result_of_a_write(self):
        v = fx.mirrored([0.0], fx.SUM)
        kept = []

        def step():
            kept.append(v.assign_add([1.0]))
            nested = tf.function(lambda x: x.assign_add([1.0]), autograph=False)
            return kept[0] + tf.gather(kept[0], [0]) + nested(kept[0])

        traced = tf.function(step, autograph=False).get_concrete_function()
        kept.clear()
        self.assertContainsSubset(map(id, traced.variables), map(id, [v, *v.values]))
        fx.assert_close(traced(), [4])
        fx.assert_holds(v, [2], [2])

    def test_an_update_writes_one_copy_with_no_exchange(self):
        v = fx.mirrored(0.0, fx.SUM)
        with _tf.distribute_lib.UpdateContext(1):
            v.assign(Mirrored([1.0, 2.0]))
        fx.assert_holds(v, 0, 2)
        self.assertIs(v.values[1]._distributed_container(), v)

    def test_outside_takes_mirrored_and_refuses_per_replica(self):
        v = fx.mirrored(0.0)
        v.assign(Mirrored([1.0, 2.0]))
        fx.assert_holds(v, 1, 2)
        with self.assertRaisesRegex(ValueError, "not a PerReplica"):
            v.assign(PerReplica([1.0, 2.0]))

    def test_set_up_while_tracing_reaches_every_copy(self):
        v = fx.mirrored(0.0, fx.SUM)

        def step(replica):
            if replica == 0:
                with tf.init_scope():
                    v.assign(5.0)

        fx.run(step, traced=True)
        fx.assert_holds(v, 5, 5)

    def test_another_strategy_reads_by_device_and_cannot_write(self):
        v = fx.mirrored(0.0, strategy=fx.strategy())
        v.assign(Mirrored([1.0, 2.0]))
        other = fx.strategy(first_device=1)
        fx.assert_close(fx.run(lambda _: v + 0, False, on=other), [2, 1])
        with self.assertRaisesRegex(ValueError, "strategy that did not create it"):
            fx.run(lambda _: v.assign(1.0), False, on=other)

    def test_integers_have_no_mean(self):
        with self.assertRaisesRegex(ValueError, "int32, which cannot hold a mean"):
            fx.mirrored(1, fx.MEAN)

    @fx.both_modes
    def test_count_up_to(self, traced):
        v = fx.mirrored(0)
        self.assertEqual(fx.call(lambda: v.count_up_to(1), traced), 0)
        with self.assertRaises(tf.errors.OutOfRangeError):
            fx.call(lambda: v.count_up_to(1), traced)
        fx.assert_holds(v, 1, 1)


class SyncOnReadVariableTest(parameterized.TestCase):
    @parameterized.product(
        [
            {"aggregation": fx.SUM, "total": 6},
            {"aggregation": fx.MEAN, "total": 3},
            {"aggregation": fx.FIRST, "total": 2},
        ],
        traced=[False, True],
    )
    def test_replicas_keep_parts_and_outside_reads_the_whole(self, aggregation, total, traced):
        v = fx.sync_on_read([1.0], [3.0], aggregation=aggregation)
        self.assertEqual(v.synchronization, tf.VariableSynchronization.ON_READ)
        fx.assert_close(fx.run(lambda _: v.assign_add([1.0]), traced), [[2], [4]])

        def reads():
            ops = [v + 0, tf.abs(v), tf.identity(v), tf.stack([v])[0], v.read_value(), v[:], v]
            return ops + [tf.gather(v, [0]), v.gather_nd([[0]]), tf.cast(v, tf.float64)]

        fx.assert_close(fx.call(reads, traced), [[total]] * 10)
        fx.assert_close([v.numpy(), tf.constant(v), tf.function(lambda x: x)(v)], [[total]] * 3)

    def test_without_aggregation_only_replicas_can_read(self):
        v = fx.sync_on_read(1.0, 2.0, aggregation=fx.NONE)
        v.assign_add(1.0)
        fx.assert_close(fx.run(lambda _: v + 0, traced=False), [2, 3])
        with self.assertRaisesRegex(ValueError, "aggregation NONE"):
            v.numpy()

    def test_a_sum_of_integers_stays_exact(self):
        v = fx.sync_on_read(*np.int64([1, 2, 3]))
        self.assertEqual(v.assign(2**62 + 1).assign_sub(2).numpy(), 2**62 - 1)

    @fx.both_modes
    def test_a_later_worker_takes_no_share_of_a_sum(self, traced):
        v = fx.sync_on_read(1, 2, group=SecondWorker())
        self.assertEqual(fx.call(lambda: v.assign_add(5) + 0, traced), 203)
        self.assertEqual(pickle.loads(pickle.dumps(v)).numpy(), 203)
        fx.call(lambda: v.assign(5), traced)
        fx.assert_holds(v, 0, 0)


class BeforeEagerUseTest(parameterized.TestCase):
    def pending(self, v):
        def deliver():
            v._before_eager_use = None
            for part in v._values:
                part.assign([7.0])

        v._before_eager_use = deliver
        return v

    @parameterized.product(
        make=[
            lambda: fx.mirrored([0.0]),
            lambda: fx.sync_on_read([0.0], [0.0], aggregation=fx.MEAN),
        ],
        use=[
            lambda v: v.numpy(),
            tf.abs,
            lambda v: v.values[1],
            lambda v: v.sparse_read([0]),
            lambda v: v.assign_add([1.0]) - 1,
            lambda v: tf.raw_ops.ReadVariableOp(resource=v.handle, dtype=v.dtype),
            lambda v: pickle.loads(pickle.dumps(v)),
            lambda v: v._serialize_to_tensors()["VARIABLE_VALUE"].tensor,
        ],
    )
    def test_comes_before_any_use_of_the_value(self, make, use):
        fx.assert_close(use(self.pending(make())), [7])

    def test_does_not_come_for_metadata_or_tracing(self):
        v = self.pending(fx.mirrored([0.0]))
        self.assertNotEmpty([v.shape, v.dtype, v.name, v.device, v.devices, repr(v)])
        tf.function(lambda: v.assign(v + 1)).get_concrete_function()
        self.assertIsNotNone(v._before_eager_use)
