"""Models that know their job, and folders of pictures for them."""

from functools import cache

import numpy as np

from onert_train import Data, Settings, load
from tests.support import blobs, cnn, mlp, require

COLOURS = {
    "daisy": (230, 230, 210),
    "iris": (60, 40, 200),
    "lily": (40, 190, 60),
    "rose": (210, 30, 40),
    "sunflower": (230, 200, 20),
    "tulip": (20, 200, 210),
}
FIVE = list(COLOURS)[:5]


def pictures(names, each=12, seed=0):
    """Pixels from 0 to 255, and each one's position in `names`."""
    labels = np.repeat(np.arange(len(names)), each)
    colours = np.array([COLOURS[name] for name in names])[labels, None, None]
    noise = np.random.default_rng(seed).normal(0, 20, (len(labels), 12, 12, 3))
    return (colours + noise).clip(0, 255).astype(np.uint8), labels


def write_folders(folder, names, each=12, seed=0):
    """`names` are flowers, or a dictionary from a folder's name to the flower in it."""
    names = names if isinstance(names, dict) else {name: name for name in names}
    for i, (pixels, label) in enumerate(zip(*pictures(names.values(), each, seed), strict=True)):
        (own := folder / list(names)[label]).mkdir(parents=True, exist_ok=True)
        require("PIL.Image").fromarray(pixels).save(own / f"{i}.png")
    return folder


@cache
def _flower_model(format):
    (x, y), model = pictures(FIVE, 40), cnn(classes=5, format=format)
    model.fit(Data(x / 127.5 - 1, y), Settings(epochs=12, learning_rate=0.01))
    return model.to_bytes()


def flower_model(format="tflite"):
    """It knows five flowers from -1 to 1. Its file says nothing of names or scaling."""
    return load(_flower_model(format))


@cache
def _blob_model():
    model = mlp()
    model.fit(Data(*blobs(300)), Settings(epochs=20, learning_rate=0.02))
    return model.to_bytes()


def blob_model():
    return load(_blob_model())


def classes_of(model, x):
    return model.predict(x)[0].argmax(axis=-1).ravel()
