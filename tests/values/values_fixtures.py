"""Variables on virtual CPUs, and replicas to use them in.

TensorFlow's MirroredStrategy supplies the replicas, so these tests do not depend on `strategies`.
"""

import functools

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import tfdist_values

Aggregation = tf.VariableAggregation
NONE, SUM, MEAN = Aggregation.NONE, Aggregation.SUM, Aggregation.MEAN
FIRST = Aggregation.ONLY_FIRST_REPLICA
KINDS = (
    tfdist_values.DistributedVariable,
    tfdist_values.MirroredVariable,
    tfdist_values.SyncOnReadVariable,
)

both_modes = parameterized.named_parameters(("eager", False), ("traced", True))


@functools.cache
def strategy(count=2, first_device=0):
    return tf.distribute.MirroredStrategy([f"CPU:{first_device + i}" for i in range(count)])


def components(*values, dtype=None):
    made = []
    for index, value in enumerate(values):
        with tf.device(f"CPU:{index}"):
            made.append(tf.Variable(value, dtype=dtype, name="v"))
    return made


def distributed(*values, **options):
    return tfdist_values.DistributedVariable(components(*values), **options)


def mirrored(value, aggregation=NONE, count=2, **options):
    parts = components(*[value] * count)
    return tfdist_values.MirroredVariable(parts, aggregation=aggregation, **options)


def sync_on_read(*values, aggregation=SUM, **options):
    return tfdist_values.SyncOnReadVariable(components(*values), aggregation=aggregation, **options)


def call(function, traced):
    return (tf.function(function, autograph=False) if traced else function)()


def run(function, traced, on=None):
    """Calls `function(replica_id)` in each replica, and returns the results as a tuple."""
    on = on or strategy()

    def step():
        return function(tf.distribute.get_replica_context()._replica_id)

    return call(lambda: on.experimental_local_results(on.run(step)), traced)


def assert_close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=1e-5, atol=1e-6)


def assert_holds(variable, *expected):
    assert_close([component.numpy() for component in variable.values], expected)
