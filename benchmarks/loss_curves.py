"""Draws docs/loss-curves.png: one program's losses on 1, 2 and 3 workers, and under tf.distribute.

python benchmarks/loss_curves.py
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import strategies

PICTURE = Path(__file__).resolve().parents[1] / "docs" / "loss-curves.png"
STEPS, BATCH = 60, 12


def losses(stock_devices: int = 0) -> list[float]:
    """Trains on digits with dropout and batch norm, and returns the held-out loss after each step.

    tf.distribute gets devices of one process, because its `fit` fails on several workers.
    """
    import keras
    import tensorflow as tf
    from sklearn.datasets import load_digits

    if stock_devices:
        parts = [tf.config.LogicalDeviceConfiguration()] * stock_devices
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
        strategy = tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(stock_devices)])
    else:
        strategy = strategies.MultiWorkerMirroredStrategy()
    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype("float32")
    keras.utils.set_random_seed(0)
    with strategy.scope():
        middle = [keras.layers.BatchNormalization(momentum=0.8), keras.layers.Dropout(0.2)]
        ends = keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")
        model = keras.Sequential([keras.Input((64,)), ends[0], *middle, ends[1]])
        model.compile(keras.optimizers.SGD(0.2), "sparse_categorical_crossentropy")
    found = []

    def evaluate(batch: int, logs: object) -> None:
        guesses = model(x[-300:], training=False)
        found.append(
            float(np.mean(keras.losses.sparse_categorical_crossentropy(y[-300:], guesses)))
        )

    rows, callback = STEPS * BATCH, keras.callbacks.LambdaCallback(on_train_batch_end=evaluate)
    model.fit(x[:rows], y[:rows], BATCH, shuffle=False, verbose=0, callbacks=[callback])
    return found


def main() -> None:
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    ours, stock = figure.subplots(1, 2, sharey=True)
    for count, width, style in ((1, 5, "-"), (2, 2.5, "--"), (3, 1.2, "-")):
        curves = strategies.launch(losses, count)[0], strategies.launch(losses, 1, [count])[0]
        for axes, curve, unit in zip((ours, stock), curves, ("worker", "device"), strict=True):
            axes.plot(curve, style, linewidth=width, label=f"{count} {unit}{'s' * (count > 1)}")
            axes.legend()
    ours.set(title="tfdist-values", xlabel="step", ylabel="held-out loss")
    stock.set(title="tf.distribute.MirroredStrategy", xlabel="step")
    figure.savefig(PICTURE, dpi=100)


if __name__ == "__main__":
    main()
