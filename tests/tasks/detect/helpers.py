"""The detector variants and training settings that the detection tests share."""

import json
from functools import partial

import numpy as np

from onert_train import Data, Settings, load
from onert_train.circle.attachments import append_zip
from tests.builders.task_datasets import generate_scenes
from tests.builders.task_models import make_mediapipe_detector, make_ssd, make_yolo
from tests.data.image.test_feed import identity_model
from tests.number_types import convert_model
from tests.support import require

SETTINGS = Settings(
    num_classes="auto", epochs=30, learning_rate=0.01, schedule="cosine", augment=False
)


def with_ultralytics_metadata(model, task, names):
    """Return the model with the file that Ultralytics appends to its exports."""
    metadata = json.dumps({"task": task, "names": dict(enumerate(names))}).encode()
    return load(b"".join(append_zip([model.to_bytes()], {"metadata.json": metadata})))


def read_input(path, size, resize):
    """Return an image's pixels as a model gets them, after comparing them with the reference's.

    The two may round differently, which is enough to change a model's outputs.
    """
    reference = require("benchmarks.reference_metrics")
    if resize == "letterbox":
        expected = reference.letterbox(path, size)
    else:
        expected = reference.read_image(path, (1, size, size))
    data = Data.open([path], resize=resize, input_range="0..255")
    pixels = identity_model((1, size, size, 3)).predict(data)[0][0]
    np.testing.assert_allclose(pixels, expected, atol=1)
    return pixels.astype(np.uint8)


def letterbox(path, size):
    """Return an image as Ultralytics fits it to a square input: scaled, and centred on grey."""
    return read_input(path, size, "letterbox")


def make_float16_ssd():
    images = np.stack([image[:, :48] for image, _ in generate_scenes(8)]).astype(np.float32)
    return convert_model(make_ssd(shares_heads=True), "float16", images)


DETECTORS = {
    "ssd": make_ssd,
    "shared heads": partial(make_ssd, shares_heads=True, use_regular_nms=True),
    "softmax": partial(make_ssd, activation="SOFTMAX"),
    "float16": make_float16_ssd,
    "mediapipe": make_mediapipe_detector,
    "yolo": make_yolo,
    "yolo in pixels": partial(make_yolo, classes=1, split_op="SPLIT_V", in_pixels=True),
    "yolo with slices": partial(make_yolo, classes=4, split_op="SLICE"),
}
