"""Accuracy on the old and the new class after `--add-classes` with only the new class's images.

MobileNetV1 0.25 is fine-tuned on five classes of Fashion-MNIST. Each other class is then added to
it from 40 images, and the model is evaluated on held-out images.
"""

import argparse
import warnings
from collections.abc import Sequence

import numpy as np

from examples.mobilenetv2.prepare_data import (
    CLASSES,
    DATASET_FOLDER,
    MEAN,
    STD,
    read_split,
    standardize,
)
from onert_train import Data, DataError, Settings, TrainingWarning, load

from .common import add_shared_option

# The method was not tuned on the last of these.
OLD_CLASSES = ((0, 1, 2, 3, 4), (0, 3, 5, 7, 8), (1, 2, 6, 8, 9), (1, 3, 4, 5, 8))


def load_samples(split: str, classes: Sequence[int], count: int, first_label: int = 0) -> Data:
    """Return images of these classes as pixels, with consecutive labels."""
    images, labels = read_split(DATASET_FOLDER, split, 5000)
    rows = np.flatnonzero(np.isin(labels, classes))[:count]
    pixels = standardize(images[rows], 224) * STD + MEAN
    return Data(pixels, first_label + np.searchsorted(classes, labels[rows]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_shared_option(parser)
    path = next(parser.parse_args().shared.glob("models/*/mobilenet_v1_0.25*"))
    warnings.simplefilter("ignore", TrainingWarning)
    print("| Old classes | Added | Old classes lose | New class |\n|---|---|--:|--:|")
    for old in OLD_CLASSES:
        base = load(path)
        base.fit(load_samples("train", old, 500), Settings(num_classes=len(old), epochs=3))
        old_test = load_samples("t10k", old, 500)
        before = base.evaluate(old_test).accuracy
        for new in sorted(set(range(len(CLASSES))).difference(old)):
            model = base.copy()
            try:
                model.fit(load_samples("train", [new], 40, len(old)), Settings(add_classes=True))
            except DataError:
                print(f"| {old} | {CLASSES[new]} | refused | |")
                continue
            lost = before - model.evaluate(old_test).accuracy
            accuracy = model.evaluate(load_samples("t10k", [new], 200, len(old))).accuracy
            print(f"| {old} | {CLASSES[new]} | {100 * lost:.1f} | {accuracy:.1%} |")


if __name__ == "__main__":
    main()
