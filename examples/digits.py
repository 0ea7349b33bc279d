"""Trains a convolutional network on scikit-learn's handwritten digits.

    tfdist run -n 2 examples/digits.py

Only the line that makes the strategy knows that there is more than one process. The result is that
of one device, batch normalisation and dropout included: `tfdist check -n 2 examples/digits.py`.
"""

import argparse

import keras
import numpy as np
from sklearn.datasets import load_digits

import strategies

TEST_ROWS = 360


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains on handwritten digits.")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--compression", choices=["fp16", "bf16"])
    parser.add_argument("--backup", help="a folder from which a restarted job resumes")
    args = parser.parse_args()

    strategy = strategies.MultiWorkerMirroredStrategy(compression=args.compression)
    if strategy.is_chief:
        print(strategy)  # Names the transport.

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.images[order, ..., None] / 16).astype("float32"), digits.target[order]
    x_train, y_train = images[TEST_ROWS:], labels[TEST_ROWS:]
    x_test, y_test = images[:TEST_ROWS], labels[:TEST_ROWS]

    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = keras.Sequential(
            [
                keras.Input((8, 8, 1)),
                keras.layers.Conv2D(16, 3, padding="same", activation="relu"),
                keras.layers.BatchNormalization(momentum=0.9),
                keras.layers.Conv2D(32, 3, activation="relu"),
                keras.layers.MaxPooling2D(),
                keras.layers.Flatten(),
                keras.layers.Dropout(0.2),
                keras.layers.Dense(10, activation="softmax"),
            ]
        )
        model.compile(
            keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy", metrics=["accuracy"]
        )

    verbose = "auto" if strategy.is_chief else 0
    backups = [keras.callbacks.BackupAndRestore(args.backup)] if args.backup else []
    model.fit(
        x_train, y_train, batch_size=64, epochs=args.epochs, verbose=verbose, callbacks=backups
    )
    loss, accuracy = model.evaluate(x_test, y_test, verbose=0)
    guesses = model.predict(x_test[:10], verbose=0).argmax(axis=1)
    if strategy.is_chief:
        print(f"first test digits: {y_test[:10]}, read as {guesses}")
        print(f"test loss: {loss:.3f}")
        print(f"test accuracy: {accuracy:.3f}")


if __name__ == "__main__":
    main()
