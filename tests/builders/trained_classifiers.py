"""Small trained classifiers, and synthetic flower images for them: one noisy colour per class."""

from functools import cache

import numpy as np

from onert_train import Data, GraphBuilder, Settings, load
from onert_train.circle.dataset_metadata import InputScaling, Preprocessing
from onert_train.circle.metadata_writer import MetadataChanges, build_tflite_metadata
from onert_train.transforms.export import serialize_model
from tests.support import blobs, cnn, dense, mlp, require, state_of

FLOWER_COLOURS = {
    "daisy": (230, 230, 210),
    "iris": (60, 40, 200),
    "lily": (40, 190, 60),
    "rose": (210, 30, 40),
    "sunflower": (230, 200, 20),
    "tulip": (20, 200, 210),
}
FLOWER_CLASSES = list(FLOWER_COLOURS)[:5]  # The classes that `flower_model` was trained on.


def flower_images(names, per_class=12, seed=0):
    """Return 12x12 uint8 images of these flowers, and each image's index into `names`."""
    labels = np.repeat(np.arange(len(names)), per_class)
    colours = np.array([FLOWER_COLOURS[name] for name in names])[labels, None, None]
    noise = np.random.default_rng(seed).normal(0, 20, (len(labels), 12, 12, 3))
    return (colours + noise).clip(0, 255).astype(np.uint8), labels


def write_flower_folders(folder, names, per_class=12, seed=0):
    """Write an image classification dataset with a subfolder per class, and return `folder`.

    `names` is a list of flowers, or a dictionary from a subfolder's name to the flower in it.
    """
    flowers = names if isinstance(names, dict) else {name: name for name in names}
    images, labels = flower_images(flowers.values(), per_class, seed)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        class_folder = folder / list(flowers)[label]
        class_folder.mkdir(parents=True, exist_ok=True)
        require("PIL.Image").fromarray(image).save(class_folder / f"{index}.png")
    return folder


@cache
def _train_flower_model(format):
    x, y = flower_images(FLOWER_CLASSES, 40)
    model = cnn(classes=5, format=format)
    model.fit(Data(x / 127.5 - 1, y), Settings(epochs=12, learning_rate=0.01))
    return model.to_bytes()


def flower_model(format="tflite"):
    """Return a CNN trained on five flowers scaled to -1..1, without names or scaling metadata."""
    return load(_train_flower_model(format))


def save_flower_model(folder):
    """Write `flower_model` to m.tflite in `folder`, and its class names to labels.txt."""
    flower_model().save(folder / "m.tflite")
    (folder / "labels.txt").write_text("\n".join(FLOWER_CLASSES))


@cache
def _train_blob_model():
    model = mlp()
    model.fit(Data(*blobs(300)), Settings(epochs=20, learning_rate=0.02))
    return model.to_bytes()


def blob_model():
    """Return an MLP trained on `blobs`."""
    return load(_train_blob_model())


def model_with_labels(names):
    """Return an untrained MLP whose file has these class names."""
    model = mlp((6, 8, len(names)))
    model.fit(Data(*blobs(classes=2), labels=names), Settings(epochs=0))
    return load(model.to_bytes())


def with_normalization(model, mean, std):
    """Return the model with this normalization only in TFLite metadata, as other tools write it."""
    state = state_of(model)
    steps = {state.graph.inputs[0]: Preprocessing(InputScaling(mean, std, 0, 1, True))}
    metadata = build_tflite_metadata(state.file, MetadataChanges(steps, {}))
    return load(b"".join(serialize_model(state, metadata)))


def predict_classes(model, x):
    return model.predict(x)[0].argmax(axis=-1).ravel()


def pretrained_cnn(size=64, has_spread=True):
    """Return ten layers with shortcuts and a global pooling, for pixels from -1 to 1.

    Its filters differ in size as after folding BatchNorm, unless `has_spread` is False.
    """
    rng = np.random.default_rng(0)
    b = GraphBuilder()

    def conv(x, filters, side, stride=1, activation="RELU"):
        shape = (filters, side, side, b.shape(x)[-1])
        w = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        if has_spread:
            w *= rng.uniform(0.1, 2, (filters, 1, 1, 1))
        options = {"stride_h": stride, "stride_w": stride, "activation": activation}
        return b.op("CONV_2D", x, w, np.zeros(filters), **options)

    x = conv(b.input((1, size, size, 3)), 8, 3, stride=4)
    for _ in range(4):
        x = b.op("ADD", x, conv(conv(x, 24, 3), 8, 1, activation="NONE"))
    logits = dense(b, b.op("MEAN", x, [1, 2]), 4)
    return b.build(b.op("SOFTMAX", logits), format="tflite")
