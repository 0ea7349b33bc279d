"""A user's script for `tfdist check`, with the faults that its arguments name."""

import sys

import numpy as np
import tensorflow as tf

import strategies

options = set(sys.argv[1:])
if "keras2" in options:
    import tf_keras as keras
else:
    import keras

if "mirrored" in options:
    strategy = strategies.MirroredStrategy(["CPU:0", "CPU:1"])
else:
    strategy = strategies.MultiWorkerMirroredStrategy()
rows = (np.random.default_rng() if "unseeded" in options else np.random).normal(size=(99, 4))
rows = rows.astype("float32")
batch_size = 14 * (strategy.num_replicas_in_sync if "scaled_batch" in options else 1)

with strategy.scope():
    hidden = [keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
    if "noise" in options:
        hidden.append(keras.layers.GaussianNoise(0.1))
    model = keras.Sequential([keras.Input([4]), *hidden, keras.layers.Dense(4)])
    model.compile(keras.optimizers.Adam(), "mse", jit_compile="xla" in options)


def step(x):
    if "tf_random" in options:
        x += tf.random.normal(tf.shape(x))
    with tf.GradientTape() as tape:
        errors = tf.reduce_sum(tf.square(model(x, training=True) - x), axis=1)
        loss = tf.reduce_mean(errors) if "mean" in options else tf.nn.compute_average_loss(errors)
        if "penalty" in options:
            loss += tf.nn.l2_loss(model.trainable_variables[0])
    gradients = tape.gradient(loss, model.trainable_variables)
    model.optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))


if "fit" in options:
    model.fit(rows, rows, batch_size=batch_size, epochs=10**6)
else:
    dataset = tf.data.Dataset.from_tensor_slices(rows).shuffle(99).repeat().batch(batch_size)
    run = strategy.run if "eager" in options else tf.function(strategy.run)
    for batch in strategy.experimental_distribute_dataset(dataset):
        run(step, (batch,))
