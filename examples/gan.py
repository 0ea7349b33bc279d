"""Trains a GAN to draw points on a ring, with a step that was written for one device.

    tfdist run -n 2 examples/gan.py

The noise, the batch normalisation and both optimizers act as on one device, so the job prints the
same numbers, apart from rounding, on any number of workers.
"""

import argparse

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import strategies

BATCH, LATENT = 256, 4


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a GAN on a ring of points.")
    parser.add_argument("--steps", type=int, default=1500)
    steps = parser.parse_args().steps

    strategy = strategies.MultiWorkerMirroredStrategy()
    keras.utils.set_random_seed(0)

    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 8192)
    ring = np.stack([2 * np.cos(angles), 2 * np.sin(angles)], axis=1).astype("float32")
    dataset = tf.data.Dataset.from_tensor_slices(ring).repeat().batch(BATCH).take(steps)

    with strategy.scope():
        generator = keras.Sequential(
            [
                keras.Input((LATENT,)),
                layers.Dense(64),
                layers.BatchNormalization(momentum=0.9),
                layers.ReLU(),
                layers.Dense(64, "relu"),
                layers.Dense(2),
            ]
        )
        hidden = [layers.Dense(64, "leaky_relu") for _ in range(2)]
        critic = keras.Sequential([keras.Input((2,)), *hidden, layers.Dense(1)])
        optimizers = [keras.optimizers.Adam(0.002, beta_1=0.5) for _ in range(2)]

    @strategy.function
    def step(real: tf.Tensor) -> tf.Tensor:
        noise = tf.random.normal([tf.shape(real)[0], LATENT])
        with tf.GradientTape(persistent=True) as tape:
            fake = generator(noise, training=True)
            on_real, on_fake = critic(real), critic(fake)
            critic_loss = tf.reduce_mean(tf.nn.softplus(-on_real) + tf.nn.softplus(on_fake))
            generator_loss = tf.reduce_mean(tf.nn.softplus(-on_fake))
        players = zip((critic, generator), (critic_loss, generator_loss), optimizers, strict=True)
        for model, loss, optimizer in players:
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return tf.reduce_mean(tf.abs(tf.norm(fake, axis=1) - 2))

    for index, batch in enumerate(strategy.experimental_distribute_dataset(dataset), 1):
        distance = step(batch)
        if strategy.is_chief and (index == 1 or index % 100 == 0):
            print(f"step {index}: mean distance from the ring {distance:.4f}")


if __name__ == "__main__":
    main()
