"""Programs that Hypothesis generates, each against one device.

`make fuzz` runs more of them. TFDIST_TEST_PROGRAMS sets how many, and TFDIST_TEST_SEED which.
"""

import os

import hypothesis
import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from hypothesis import strategies as some
from keras import layers

import jobs
from cases.keras_cases import compiled, flat
from cases.random_cases import run_program
from partitioning import layer_catalog
from partitioning.operation_catalog import ELEMENTWISE, OPERATIONS, TABLE_ROWS, ids
from partitioning.view_harness import differs, warnings
from strategies.partitioning import rules
from tfdist_values import PerReplica

PROGRAMS = int(os.environ.get("TFDIST_TEST_PROGRAMS", "24"))
ALL = ELEMENTWISE | OPERATIONS
TOLERANCES = {"float64": 2e-5, "float32": 1e-3}  # Operations on images compute in float32.


def generated(share, **arguments):
    """Runs a test on that share of the programs."""

    def decorate(test):
        settings = hypothesis.settings(
            max_examples=max(1, int(PROGRAMS * share)),
            deadline=None,
            database=None,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        seed = hypothesis.seed(int(os.environ.get("TFDIST_TEST_SEED", "0")))
        return seed(settings(hypothesis.given(**arguments)(test)))

    return decorate


def operation_step(program, order, table):
    """Returns the program's result, and its derivatives up to that order."""

    def forward(x):
        h = x * tf.gather(table, ids(x))
        for name, setting in program:
            h = ALL[name](h, setting)
            h = h if h.shape.rank else tf.reshape(h, [-1])
        return h

    def slopes(function, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            results = function(x)
            score = tf.add_n([tf.reduce_sum(tf.sin(result)) for result in results])
        grads = tape.gradient(score, [x, table], unconnected_gradients="zero")
        return [*results, *map(tf.convert_to_tensor, grads)]

    def derivatives(order):
        if order == 0:
            return lambda x: [forward(x)]
        return lambda x: slopes(derivatives(order - 1), x)

    return derivatives(order)


def _traced_for(function, spec):
    return tf.function(lambda x: function(x), autograph=False).get_concrete_function(spec)


def check_operations(program, order, shares, passing, dtype, special):
    x = np.random.default_rng(0).normal(size=(sum(shares), 2, 3)).astype(dtype)
    if special is not None:
        x[-1, 0, 1] = special
    strategy, start = jobs.mirrored(len(shares)), np.linspace(0.5, 1.5, TABLE_ROWS, dtype=dtype)
    spec = tf.TensorSpec([None, None, 3] if "open" in passing else x.shape, dtype)
    with strategy.scope():
        shared = tf.Variable(start)

    def twice(function, *arguments):
        """The second call has other random numbers."""
        tf.random.set_seed(1)
        return [*function(*arguments), *function(*arguments)]

    tf.random.set_seed(1)
    alone = operation_step(program, order, tf.Variable(start))
    try:
        alone = _traced_for(alone, spec)
        want = twice(alone, x)
    except Exception:  # It is not a valid program.
        hypothesis.reject()
    hypothesis.assume(max(value.numpy().size for value in want) < 10**5)

    step = strategy.function(tf.function(operation_step(program, order, shared), autograph=False))
    given = x
    if "own" in passing:
        given = PerReplica(list(map(tf.constant, np.split(x, np.cumsum(shares)[:-1]))))
    if "open" in passing:
        specs = type(given._type_spec)(*[spec] * len(shares)) if "own" in passing else spec
        step = _traced_for(step, specs)
    tolerance = TOLERANCES[dtype]
    for position, (found, expected) in enumerate(zip(twice(step, given), want, strict=True)):
        is_derivative = position % (len(want) // 2) > 0
        if is_derivative and not all(np.isfinite(value).all() for value in want):
            # Which derivatives an infinity reaches depends on the order of the sums.
            found, expected = (np.where(np.isfinite(expected), v, 0) for v in (found, expected))
        if differs(found, expected, tolerance):
            # If rounding the input changes the result, as at a tie, no order of a sum is wrong.
            for ulps in (3, 5, 7, 11, 13, 17):
                nudged = twice(alone, x * (1 + ulps * np.finfo(dtype).eps))[position]
                hypothesis.assume(not differs(nudged, want[position], tolerance / 4))
            raise AssertionError(f"Result {position} is\n{found}\nand not\n{expected}")


OPTIMIZERS = "SGD Adam AdamW Adagrad RMSprop Lamb Nadam Adafactor".split()  # noqa: SIM905
# These take sequences, and keep them.
CHAINED = {
    "attention": lambda h: h + layers.MultiHeadAttention(2, 2, dropout=0.2)(h, h),
    "batch_norm": lambda h: layers.BatchNormalization()(h),
    "bidirectional": lambda h: layers.Bidirectional(layers.SimpleRNN(2, return_sequences=True))(h),
    "convolution": lambda h: layers.Conv1D(3, 2, padding="causal", dilation_rate=2)(h),
    "dense": lambda h: layers.Dense(3, "tanh", activity_regularizer="l2")(h),
    "dropout": lambda h: layers.Dropout(0.3)(h),
    "gru": lambda h: layers.GRU(3, return_sequences=True, dropout=0.2, recurrent_dropout=0.2)(h),
    "layer_norm": lambda h: layers.LayerNormalization()(h),
    "masking": lambda h: layers.Masking()(h),
    "noise": lambda h: layers.GaussianNoise(0.1)(h),
    "residual": lambda h: layers.Add()([h, layers.Attention(dropout=0.2)([h, h])]),
    "spatial_dropout": lambda h: layers.SpatialDropout1D(0.3)(h),
    "time_distributed": lambda h: layers.TimeDistributed(layers.Dense(3))(h),
}


def train_chain(strategy, chain, source, optimizer, rows, eagerly):
    rng = np.random.default_rng(0)
    tokens = rng.integers(1, 9, (rows, 4)) * (np.arange(4) <= rng.integers(0, 4, (rows, 1)))

    def build():
        x = keras.Input(
            (4,), dtype="int64" if source != "sparse" else None, sparse=source == "sparse"
        )
        if source == "sparse":
            h = layers.Reshape((4, 3))(layers.Dense(12)(x))
        else:
            h = layers.Embedding(9, 3, "glorot_normal", mask_zero=source == "masked")(x)
        for name in chain:
            h = CHAINED[name](h)
        return keras.Model(x, layers.Dense(1)(layers.GlobalAveragePooling1D()(h)))

    x = tf.sparse.from_dense(tokens.astype("float32") / 9) if source == "sparse" else tokens
    data = tf.data.Dataset.from_tensor_slices((x, tokens[:, :1] / 9)).batch(5)
    if source == "ragged":
        data = data.map(lambda x, y: (tf.RaggedTensor.from_tensor(x, padding=0), y))

    def build_for_ragged():
        class Pooled(keras.Model):
            def __init__(self):
                super().__init__()
                self.table, self.rest = layers.Embedding(9, 1, "ones"), build()

            def call(self, x):
                found = tf.ragged.map_flat_values(self.table, x)
                return self.rest(x.to_tensor(shape=[None, 4])) * tf.reduce_mean(found, 1)

        return Pooled()

    def make_optimizer():  # With a tiny epsilon, a gradient that is only rounding moves a weight.
        kind = getattr(keras.optimizers, optimizer)
        options = {"SGD": {"momentum": 0.5}, "Adafactor": {"epsilon_1": 1e-4}}
        return kind(0.01, **options.get(optimizer, {"epsilon": 1e-2}))

    kind = build_for_ragged if source == "ragged" else build
    model = compiled(strategy, kind, make_optimizer, run_eagerly=eagerly)
    history = model.fit(data, epochs=2, shuffle=False, verbose=0).history
    return {"loss": np.array(history["loss"]), "weights": flat(model.get_weights())}


# They relate rows to each other, or have operations with no rule.
MAY_GATHER = {"AugMix", "CutMix", "Equalization", "MelSpectrogram", "MixUp", "Mosaic"}
MAY_GATHER |= {"RandAugment", "RandomElasticTransform"}
SHARES = some.lists(some.integers(0, 3), min_size=2, max_size=3).filter(any)
NAMES = some.one_of(*(some.sampled_from(sorted(t)) for t in (OPERATIONS, OPERATIONS, ALL)))


class GeneratedProgramTest(parameterized.TestCase):
    @generated(
        0.8,
        program=some.lists(some.tuples(NAMES, some.integers(0, 29)), min_size=1, max_size=4),
        order=some.sampled_from([0, 1, 1, 2]),
        shares=SHARES,
        passing=some.sampled_from(["whole", "own", "whole and open", "own and open"]),
        dtype=some.sampled_from(list(TOLERANCES)),
        special=some.sampled_from([None, None, None, 0.0, np.inf, np.nan]),
    )
    def test_operations(self, **program):
        check_operations(**program)

    @generated(
        0.05,
        chain=some.lists(some.sampled_from(sorted(CHAINED)), max_size=3),
        source=some.sampled_from(["masked", "dense", "sparse", "ragged"]),
        optimizer=some.sampled_from(OPTIMIZERS),
        rows=some.sampled_from([5, 6, 7]),
        replicas=some.integers(2, 3),
        eagerly=some.sampled_from([False] * 5 + [True]),
    )
    def test_chains_of_layers(self, replicas, **program):
        want = train_chain(tf.distribute.get_strategy(), **program)
        jobs.assert_same(train_chain(jobs.mirrored(replicas), **program), want)

    @generated(
        0.1,
        name=some.sampled_from(sorted(layer_catalog.KINDS)),
        rows=some.integers(1, 5),
        replicas=some.integers(2, 3),
    )
    def test_single_layers(self, name, rows, replicas):
        with warnings() as messages:
            layer_catalog.check_layers([name], rows, replicas)
        self.assertTrue(not messages or name in MAY_GATHER, messages)

    @generated(0.05, seed=some.integers(0, 10**6), replicas=some.integers(2, 3))
    def test_own_layers_losses_and_steps(self, seed, replicas):
        got, want = (
            {key: np.asarray(value) for key, value in run_program(strategy, seed).items()}
            for strategy in (jobs.mirrored(replicas), tf.distribute.get_strategy())
        )
        jobs.assert_same(got, want)

    def test_every_operation_with_a_rule_can_be_generated(self):
        def everything(x):
            for function in OPERATIONS.values():
                function(x, 0)
            for name in ("image_10", "product_0"):
                OPERATIONS[name](x[0], 1), OPERATIONS[name](x, 2)

        traced = tf.function(everything, autograph=False)
        graph = traced.get_concrete_function(tf.TensorSpec([None, 2, 3])).graph
        self.assertContainsSubset(
            rules.RULES, {*ELEMENTWISE, *(op.type for op in graph.operations)}
        )
