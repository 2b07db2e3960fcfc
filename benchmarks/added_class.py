"""Accuracy on the old and the new class after `--add-classes` with only the new class's images.

MobileNetV1 0.25 is fine-tuned on the first five classes of Fashion-MNIST. Each other class is then
added to it from 40 images, and the exported model is evaluated on held-out images.
"""

import argparse
from collections.abc import Iterable

import numpy as np

from examples.mobilenetv2.prepare_data import (
    CLASSES,
    DATASET_FOLDER,
    MEAN,
    STD,
    read_split,
    standardize,
)
from onert_train import Data, DataError, Settings, load

from .common import add_shared_option

NUM_OLD_CLASSES = 5


def load_samples(split: str, classes: Iterable[int], count: int) -> Data:
    """Return images of these classes as pixels. Any new class gets the next free index."""
    images, labels = read_split(DATASET_FOLDER, split, 5000)
    rows = np.flatnonzero(np.isin(labels, list(classes)))[:count]
    pixels = standardize(images[rows], 224) * STD + MEAN
    return Data(pixels, np.minimum(labels[rows], NUM_OLD_CLASSES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_shared_option(parser)
    base = load(next(parser.parse_args().shared.glob("models/*/mobilenet_v1_0.25*")))
    old_classes = range(NUM_OLD_CLASSES)
    settings = Settings(num_classes=NUM_OLD_CLASSES, epochs=3)
    base.fit(load_samples("train", old_classes, 500), settings)
    old_test = load_samples("t10k", old_classes, 500)
    print(f"Before: {base.evaluate(old_test).accuracy:.1%}\n")
    print("| Added | Old classes | New class |\n|---|--:|--:|")
    for new_class in range(NUM_OLD_CLASSES, len(CLASSES)):
        model = base.copy()
        try:
            model.fit(load_samples("train", [new_class], 40), Settings(add_classes=True))
        except DataError:
            print(f"| {CLASSES[new_class]} | refused | |")
            continue
        old_accuracy = model.evaluate(old_test).accuracy
        new_accuracy = model.evaluate(load_samples("t10k", [new_class], 200)).accuracy
        print(f"| {CLASSES[new_class]} | {old_accuracy:.1%} | {new_accuracy:.1%} |")


if __name__ == "__main__":
    main()
