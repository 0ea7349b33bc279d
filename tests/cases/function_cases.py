"""Steps for `strategy.function`, which `tf.function` runs on one device."""

import os
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import strategies
from cases.keras_cases import WIDTH, compiled, flat, regression
from strategies.transport.election import Election


def function(strategy, step=None, **options):
    return getattr(strategy, "function", tf.function)(step, **options)


def noisy_mlp():
    hidden = [layers.Dense(7), layers.BatchNormalization(), layers.Dropout(0.2)]
    return keras.Sequential([keras.Input((WIDTH,)), *hidden, layers.Dense(1)])


def descend(model, x, y):
    with tf.GradientTape() as tape:
        guesses = model(x + 0.1 * tf.random.normal(tf.shape(x)), training=True)
        loss = tf.sqrt(tf.reduce_mean(tf.square(guesses - y)))
    model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss


def batches(strategy, rows=25):
    dataset = tf.data.Dataset.from_tensor_slices(regression(rows)).batch(12)
    return strategy.experimental_distribute_dataset(dataset)


def shares(strategy, *arrays):
    def share(context):
        """The first replica gets no rows, if there are others."""
        count, index = context.num_replicas_in_sync, context.replica_id_in_sync_group
        parts = [[a[:0], *np.array_split(a, count - 1)] if count > 1 else [a] for a in arrays]
        return tuple(each[index] for each in parts)

    return strategy.experimental_distribute_values_from_function(share)


def case_loop_in_python(strategy):
    model = compiled(strategy, noisy_mlp)
    step = function(strategy, descend)
    losses = [step(model, *batch) for _ in range(2) for batch in batches(strategy)]
    return {"losses": losses, "weights": flat(model.get_weights())}


def case_traced_loop_with_an_empty_replica(strategy):
    model = compiled(strategy, noisy_mlp)
    model.optimizer.build(model.trainable_weights)

    class Trainer:
        @function(strategy)
        def step(self, batch, weight):
            return weight * descend(model, *batch)

    trainer = Trainer()

    @tf.function
    def epoch(dataset):
        total, weight = 0.0, 1.0
        for batch in dataset:
            total, weight = total + trainer.step(batch, weight), weight / 2
        return total

    return {"total": epoch(batches(strategy)), "weights": flat(model.get_weights())}


def case_own_rows_of_several_lengths(strategy):
    x, y = regression(11)

    @function(strategy)
    def step(x, keys, offsets, power):
        if tf.reduce_sum(x) > 1e9:
            x = -x
        return {"scores": tf.matmul(x + offsets, keys, transpose_b=True) ** power}

    model, given = compiled(strategy, noisy_mlp), shares(strategy, x, x[:3])
    logs = [
        model.train_on_batch(*shares(strategy, x, y)),
        model.test_on_batch(*shares(strategy, x, y)),
    ]
    return {**step(*given, x[::-1], power=2), "logs": logs}


def case_compiled_dropout(strategy):
    """XLA draws other numbers than TensorFlow's kernels do."""
    model, (x, _) = compiled(strategy, noisy_mlp), regression(11)
    noise = layers.GaussianNoise(0.5, seed=1)
    step = tf.function(lambda x: noise(model(x, training=True), training=True), jit_compile=True)
    step = function(strategy, step)
    return {"outputs": [step(x), step(x)]}


def case_generators(strategy):
    with strategy.scope():
        generator = tf.random.Generator.from_seed(1)
    seeds = keras.random.SeedGenerator(2)

    @function(strategy)
    def step(x):
        return x + generator.normal(tf.shape(x)) + keras.random.uniform(tf.shape(x), seed=seeds)

    return {"outputs": [step(regression(7)[0]) for _ in range(2)]}


def case_arguments_that_differ_are_refused(strategy):
    if getattr(strategy, "num_workers", 1) > 1:
        step, own = function(strategy, tf.reduce_sum), tf.fill([2], strategy.worker_index)
        with np.testing.assert_raises_regex(ValueError, "differs between the replicas"):
            step(own)
        with np.testing.assert_raises_regex(tf.errors.OpError, "differs between the replicas"):
            tf.function(lambda x: step(x))(own)
    return {}


def case_update_outside_run(strategy):
    model, (x, y) = compiled(strategy), regression(8)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    for run in (step, tf.function(step)):
        if run is not step and hasattr(model.weights[0].value, "shards"):
            with np.testing.assert_raises_regex(NotImplementedError, "strategy.function"):
                run(x)
            run = step
        run(x)
        if getattr(strategy, "num_workers", 1) > 1:
            with np.testing.assert_raises_regex(
                (ValueError, tf.errors.OpError), "strategy.function"
            ):
                run(x + strategy.worker_index)
    return {"weights": flat(model.get_weights())}


def case_loss_object_in_traced_loops(strategy):
    mse, data = keras.losses.MeanSquaredError(), batches(strategy, 17)

    def twice(x, y):
        return tf.while_loop(lambda i, _: i < 2, lambda i, s: (i + 1, s + mse(y, x)), (0, 0.0))[1]

    @tf.function
    def epoch():
        total = 0.0
        for batch in data:
            total += strategy.reduce("SUM", strategy.run(twice, batch), None)
        return total

    return {"loss": epoch()}


def case_saved_model_writes_every_copy(strategy):
    class Counter(tf.Module):
        def __init__(self):
            self.table = tf.Variable(tf.ones([4, 2]))
            self.total = tf.Variable(0.0, False, aggregation=tf.VariableAggregation.SUM)

        @tf.function(input_signature=[tf.TensorSpec([None])])
        def add(self, x):
            self.total.assign_add(tf.reduce_sum(x))

        @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)])
        def look_up(self, ids):
            return tf.gather(self.table, ids)

    path = os.path.join(os.environ["CASE_DIR"], f"saved-{getattr(strategy, 'worker_index', 0)}")
    tf.saved_model.save(Counter(), path)
    with strategy.scope():
        loaded, optimizer = tf.saved_model.load(path), keras.optimizers.Adam(0.1)
    loaded.add(tf.ones(3))
    for x, _ in batches(strategy, 5):
        strategy.run(lambda x: loaded.add(x[:, 0]), (x,))

    @function(strategy)
    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(loaded.look_up(ids) ** 2)
        optimizer.apply([tape.gradient(loss, loaded.table)], [loaded.table])

    step(tf.constant([0, 1, 1, 3]))
    last = strategy.experimental_local_results(loaded.total)[-1]
    return {"total": last.numpy(), "table": loaded.table.numpy()}


def case_a_part_is_not_saved_alone(strategy):
    with strategy.scope():
        mean = keras.metrics.Sum()
    checkpoint = tf.train.Checkpoint(total=mean.variables[0].value)
    path, workers = (
        os.path.join(os.environ["CASE_DIR"], "alone"),
        getattr(strategy, "num_workers", 1),
    )
    function(strategy, lambda x: mean(x))(tf.ones(5))
    with mock.patch.object(Election.all_request, "__defaults__", (0.2,)):
        if getattr(strategy, "is_chief", True):
            checkpoint.write(path)
            key = "total/.ATTRIBUTES/VARIABLE_VALUE"
            assert tf.train.load_variable(path, key) == 5
        if workers > 1:
            strategy.barrier()
            strategy.run(lambda: mean.update_state(1.0))
            if strategy.is_chief:
                with np.testing.assert_raises_regex(RuntimeError, "holds only its own part"):
                    checkpoint.write(path)
            strategy.barrier()
    return {}


def case_whole_batch_with_class_weights(strategy):
    def weighted(x, weights):
        return tf.reduce_sum(tf.reduce_max(x, 0) * weights), tf.reduce_mean(x, 0)

    wrapped, weights = strategies.whole_batch(weighted), tf.range(float(WIDTH))
    ((x, _),) = batches(strategy, 5)
    total, means = strategy.run(lambda x: wrapped(x, weights), (x,))
    first = strategy.experimental_local_results(means)[0]
    return {"total": strategy.reduce("SUM", total, None), "means": first}


def case_per_replica_with_weights_as_long_as_the_batch(strategy):
    wrapped = strategies.per_replica(lambda x, w: tf.map_fn(lambda row: row * w, x))
    return {"out": function(strategy, lambda x: wrapped(x, tf.range(6.0)))(regression(WIDTH)[0])}


def case_samples_that_have_no_stateless_operation(strategy):
    tf.random.set_seed(5)

    def step(logits):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            actions = tf.random.categorical(logits, 3)
            counts = tf.random.poisson([2], tf.stop_gradient(tf.exp(logits)))
            score = tf.reduce_sum(tf.gather(logits * counts[0], actions, batch_dims=1))
        _, looped = tf.while_loop(
            lambda index, _: index < 3,
            lambda index, total: (index + 1, total + tf.random.categorical(logits, 1, seed=7)),
            (0, actions[:, :1]),
            parallel_iterations=1,
        )
        return actions, counts, tape.gradient(score, logits), looped

    step = function(strategy, step)
    logits = np.random.default_rng(0).normal(size=(7, 4)).astype("float32")
    results = [step(logits[:rows]) for rows in (7, 2, 7, 2)]
    return {str(index): value for index, value in enumerate(tf.nest.flatten(results))}


def case_updates_in_a_loop_inside_the_step(strategy):
    model = compiled(strategy, noisy_mlp)
    model.optimizer.build(model.trainable_weights)

    @function(strategy)
    def step(x, y):
        for _ in tf.range(2):
            descend(model, x, y)
        return tf.reduce_mean(model(x))

    means = [step(*regression(7)) for _ in range(2)]
    return {"means": means, "weights": flat(model.weights)}
