"""The fused and the sharded update against Keras's own, on one device."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import jobs
from strategies.collectives.bucketing import LARGE

REPLICAS, STEPS = 3, 4
# One is large, two can be joined, and the last gets a sparse gradient.
SHAPES = [(LARGE // 128 + 1, 128), (5, 4), (2, 4), (), (LARGE // 2, 2)]
BUILT_IN = sorted(
    name
    for name, kind in vars(keras.optimizers).items()
    if isinstance(kind, type) and issubclass(kind, keras.Optimizer)
    if name not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
)
VARIANTS = {
    "Adam": {"amsgrad": True},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "SGD": {"momentum": 0.9, "nesterov": True},
    "Ftrl": {"l1_regularization_strength": 0.01},
}
SETTINGS = [
    {"clipnorm": 1.0, "weight_decay": 0.3},
    {"global_clipnorm": 2.0, "use_ema": True, "ema_overwrite_frequency": 3},
    {"clipvalue": 0.5, "scheduled": True},
    {"gradient_accumulation_steps": 2, "weight_decay": 0.3},
    {"scaled": True, "scheduled": True},
    {"loss_scale_factor": 4.0, "constrained": True},
    {"scaled": True, "gradient_accumulation_steps": 2, "clipnorm": 1.0},
]


def sharding(count=REPLICAS):
    return jobs.mirrored(count, shard_optimizer=True)


def train(
    strategy,
    name,
    eager=False,
    scheduled=False,
    scaled=False,
    constrained=False,
    repeated=False,
    **options,
):
    """Returns the weights and the optimizer's state after some steps with seeded gradients."""
    rng = np.random.default_rng(0)
    with strategy.scope():
        weights = [keras.Variable(rng.normal(size=s), dtype="float32", name="w") for s in SHAPES]
        rate = keras.optimizers.schedules.ExponentialDecay(0.05, 2, 0.5) if scheduled else 0.05
        optimizer = getattr(keras.optimizers, name)(rate, **options)
        optimizer.exclude_from_weight_decay(var_list=weights[2:3])
        if scaled:
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=2.0)
        if constrained:
            weights[1].constraint = keras.constraints.MaxNorm(0.5)
        optimizer.build(weights)

    def apply(dense, rows, values):
        context = tf.distribute.get_replica_context()
        own = slice(None)
        if context.num_replicas_in_sync > 1:
            own = slice(context.replica_id_in_sync_group, context.replica_id_in_sync_group + 1)
        sparse = tf.IndexedSlices(values[own], rows[own], tf.constant(SHAPES[-1]))
        if "loss_scale_factor" in options:  # Keras cannot divide a sparse gradient by it.
            sparse = tf.convert_to_tensor(sparse)
        grads = [*(tf.reduce_sum(parts[own], 0) for parts in dense), sparse]
        positions = [*range(len(weights)), *([4, 1, 0, 3, 1] if repeated else [])]
        optimizer.apply([grads[i] for i in positions], [weights[i] for i in positions])

    def step(*gradients):
        strategy.run(apply, gradients)

    function = step if eager else tf.function(step)
    for index in range(STEPS):
        # Eighths add up without rounding, so no sign depends on the order of a sum.
        dense = [(rng.integers(-8, 9, (REPLICAS, *s)) / 8).astype("float32") for s in SHAPES[:-1]]
        if scaled and index == 1:
            dense[1][1, 0, 0] = np.inf
        values = tf.constant(rng.normal(size=(REPLICAS, 2)), tf.float32)
        function(list(map(tf.constant, dense)), tf.constant([index, 6, index]), values)
    variables = [*weights, *optimizer.variables]
    return {str(index): v.numpy() for index, v in enumerate(variables)}, optimizer


class UpdateTest(parameterized.TestCase):
    def check(self, name, **options):
        expected, _ = train(tf.distribute.get_strategy(), name, **options)
        for strategy in (jobs.mirrored(REPLICAS), sharding()):
            jobs.assert_same(train(strategy, name, **options)[0], expected)

    @parameterized.named_parameters((name, name) for name in BUILT_IN)
    def test_every_optimizer(self, name):
        settings = SETTINGS[BUILT_IN.index(name) % len(SETTINGS)]
        self.check(name, **VARIANTS.get(name, {}), **settings)

    @parameterized.parameters(*({"settings": each} for each in [{}, *SETTINGS]))
    def test_every_setting(self, settings):
        self.check("Adam", **settings)

    @parameterized.parameters("Adadelta", "Adagrad", "Adamax", "Ftrl", "Lion", "Nadam", "RMSprop")
    def test_rows_of_a_large_table(self, name):
        expected, _ = train(tf.distribute.get_strategy(), name)
        jobs.assert_same(train(jobs.mirrored(REPLICAS), name)[0], expected)

    def test_adagrad_computes_on_no_whole_table(self):
        strategy = jobs.mirrored(2)
        with strategy.scope():
            table, optimizer = keras.Variable(np.ones((LARGE, 2), "f")), keras.optimizers.Adagrad()
            optimizer.build([table])

        def apply():
            rows = tf.IndexedSlices(tf.ones([1, 2]), tf.constant([3]), tf.constant([LARGE, 2]))
            optimizer.apply([rows], [table])

        graph = tf.function(lambda: strategy.run(apply)).get_concrete_function().graph
        shapes = [t.shape for op in graph.get_operations() for t in op.outputs]
        self.assertIn("ResourceScatterUpdate", {op.type for op in graph.get_operations()})
        self.assertNotIn(tf.TensorShape([LARGE, 2]), shapes)

    @parameterized.parameters(
        ("Adagrad", {}, (0, 1, 255, 256, 257, 3000)),
        ("SGD", {}, (0, 3000)),
        *((name, {}) for name in "Adadelta Adam AdamW Adamax Ftrl Lion Nadam RMSprop".split()),  # noqa: SIM905
        # Centred, Keras's RMSprop takes the root of a negative number for a repeated row.
        *(VARIANTS | {"RMSprop": {"momentum": 0.5}}).items(),
    )
    def test_many_repeated_rows_of_a_large_table(self, name, options, counts=(90, 80, 100)):
        def table_after_steps(strategy):
            rng = np.random.default_rng(0)
            with strategy.scope():
                table = keras.Variable(rng.normal(size=(LARGE, 4)), dtype="float32")
                optimizer = getattr(keras.optimizers, name)(0.1, **options)
                optimizer.build([table])

            def apply(ids):
                context = tf.distribute.get_replica_context()
                own = ids[context.replica_id_in_sync_group :: context.num_replicas_in_sync]
                values = tf.sin(tf.cast(own, tf.float32)[:, None] + tf.range(4.0))
                optimizer.apply([tf.IndexedSlices(values, own, tf.constant([LARGE, 4]))], [table])

            step = tf.function(lambda ids: strategy.run(apply, (ids,)))
            step = step.get_concrete_function(tf.TensorSpec([None], tf.int32))
            for count in counts:
                step(tf.constant(-rng.zipf(1.3, count) % LARGE, tf.int32))
            return {str(i): v.numpy() for i, v in enumerate([table, *optimizer.variables])}

        expected = table_after_steps(tf.distribute.get_strategy())
        jobs.assert_same(table_after_steps(jobs.mirrored(2)), expected)

    def test_eagerly(self):
        self.check("AdamW", eager=True)

    @parameterized.parameters({"weight_decay": 0.3}, {"eager": True, "global_clipnorm": 2.0})
    def test_a_variable_that_is_listed_twice(self, **options):
        # As a tied embedding is in `encoder.trainable_weights + decoder.trainable_weights`.
        self.check("AdamW", repeated=True, **options)

    def test_a_replica_keeps_its_part_of_the_state(self):
        _, optimizer = train(sharding(), "Adam")
        for slot in optimizer.variables[2:]:
            sizes = {int(tf.size(part)) for part in slot.value.values}
            self.assertEqual(sizes, {-(-slot.shape.num_elements() // REPLICAS)})
