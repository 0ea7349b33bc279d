"""Fits a small network to a curve with a training loop of its own.

tfdist run -n 2 examples/custom_loop.py
"""

import keras
import numpy as np
import tensorflow as tf

import strategies

GLOBAL_BATCH = 64
EPOCHS = 10


def main() -> None:
    strategy = strategies.MultiWorkerMirroredStrategy()

    x = np.random.default_rng(0).uniform(-3, 3, (2048, 1)).astype("float32")
    rows = tf.data.Dataset.from_tensor_slices((x, np.sin(x)))
    batches = strategy.experimental_distribute_dataset(rows.shuffle(len(x)).batch(GLOBAL_BATCH))

    keras.utils.set_random_seed(0)
    with strategy.scope():
        layers = [keras.Input((1,)), keras.layers.Dense(32, "tanh"), keras.layers.Dense(1)]
        model = keras.Sequential(layers)
        optimizer = keras.optimizers.Adam(0.02)

    @strategy.function  # In place of tf.function. The step is written as for one device.
    def step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    for epoch in range(1, EPOCHS + 1):
        loss = np.mean([step(*batch) for batch in batches])
        if strategy.is_chief:
            print(f"epoch {epoch}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
