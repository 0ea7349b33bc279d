"""One worker of a whole job with Keras's `fit`: whole_job_keras.py JOB FOLDER ours|alone."""

import sys
import time

from timing import RANK  # isort: skip  It must pin the process first.

import keras
import tensorflow as tf
from keras import layers
from whole_job_data import BATCH, EPOCHS, IDS, SIDE, WORDS, arrays, report

import strategies


def resnet() -> keras.Model:
    def unit(h: keras.KerasTensor, width: int, stride: int = 1) -> keras.KerasTensor:
        h = layers.Conv2D(width, 3, stride, "same", use_bias=False)(h)
        return layers.ReLU()(layers.BatchNormalization()(h))

    x = keras.Input((SIDE, SIDE, 3))
    h = layers.RandomFlip("horizontal")(layers.Rescaling(1 / 255)(x))
    for width in (32, 64, 128):
        h = unit(h, width, 2)
        h = h + unit(unit(h, width), width)
    return keras.Model(x, layers.Dense(2)(layers.Dropout(0.2)(layers.GlobalAveragePooling2D()(h))))


def transformer() -> keras.Model:
    x = keras.Input((32,), dtype="int32")
    h = layers.Embedding(WORDS, 128)(x)
    for _ in range(4):
        attended = layers.MultiHeadAttention(4, 32, dropout=0.1)(h, h, use_causal_mask=True)
        h = layers.LayerNormalization()(h + layers.Dropout(0.1)(attended))
        wide = layers.Dropout(0.1)(layers.Dense(512, "relu")(h))
        h = layers.LayerNormalization()(h + layers.Dropout(0.1)(layers.Dense(128)(wide)))
    return keras.Model(x, layers.Dense(WORDS)(h))


def click_model() -> keras.Model:
    x = keras.Input((16,), dtype="int32")
    h = layers.Flatten()(layers.Embedding(IDS, 32)(x))
    return keras.Model(x, layers.Dense(2)(layers.Dense(128, "relu")(layers.Dense(256, "relu")(h))))


MODELS = {"photos": resnet, "text": transformer, "clicks": click_model}


def main(job: str, folder: str, system: str) -> None:
    is_ours = system == "ours"
    strategy = strategies.MultiWorkerMirroredStrategy() if is_ours else tf.distribute.get_strategy()
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = MODELS[job]()
        optimizer = keras.optimizers.Adagrad(0.01) if job == "clicks" else keras.optimizers.Adam()
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    batch, ends = BATCH[job] // (1 if is_ours else 2), []
    if job == "photos":
        path, options = f"{folder}/{'all' if is_ours else RANK}", {"image_size": (SIDE, SIDE)}
        data = {"x": keras.utils.image_dataset_from_directory(path, batch_size=batch, **options)}
    else:
        x, y = (array if is_ours else array[RANK::2] for array in arrays(job))
        data = {"x": x, "y": y, "batch_size": batch}
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    losses = model.fit(**data, epochs=EPOCHS, verbose=0, callbacks=[clock]).history["loss"]
    if not losses[-1] < losses[0]:
        sys.exit(f"The model does not learn: {losses}")
    report(ends)


if __name__ == "__main__":
    main(*sys.argv[1:])
