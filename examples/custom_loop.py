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

    def replica_step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            errors = keras.losses.mean_squared_error(y, model(x, training=True))
            # This replica's share of the batch's mean: the optimizer adds the shares' gradients.
            loss = tf.nn.compute_average_loss(errors, global_batch_size=GLOBAL_BATCH)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    @tf.function
    def step(batch: tuple) -> tf.Tensor:
        return strategy.reduce("SUM", strategy.run(replica_step, args=batch), axis=None)

    for epoch in range(1, EPOCHS + 1):
        loss = np.mean([step(batch) for batch in batches])
        if strategy.is_chief:
            print(f"epoch {epoch}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
