"""What `--add-classes` keeps and learns when it gets only the new class's pictures.

MobileNetV1 0.25 is tuned on the first five classes of Fashion-MNIST. Each other class is then added
to it from 40 pictures, and the model as written is measured on held-out ones.
"""

import argparse
from pathlib import Path

import numpy as np

from examples.mobilenetv2.prepare_data import CLASSES, SOURCE, as_input, read_part
from onert_train import Data, Observer, Settings, load

from .models import ROOT

OLD = 5


class Warnings(Observer):
    count = 0

    def on_note(self, text: str) -> None:
        self.count += "do not stand out" in text


def samples(part: str, classes: list[int], count: int) -> Data:
    images, labels = read_part(SOURCE, part, 5000)
    rows = np.flatnonzero(np.isin(labels, classes))[:count]
    return Data((as_input(images[rows], 224) * 90 + 73) / 127.5 - 1, np.minimum(labels[rows], OLD))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared", help="the models")
    model = load(next(parser.parse_args().shared.glob("models/*/mobilenet_v1_0.25*")))
    model.fit(samples("train", [*range(OLD)], 500), Settings(num_classes=OLD, epochs=3))
    old = samples("t10k", [*range(OLD)], 500)
    print(f"Before: {model.evaluate(old).accuracy:.1%}\n")
    print("| Added | Old classes | New class | Warned |\n|---|--:|--:|---|")
    for new in range(OLD, len(CLASSES)):
        longer, warnings = model.copy(), Warnings()
        longer.fit(samples("train", [new], 40), Settings(add_classes=True), warnings)
        kept, learned = (longer.evaluate(d).accuracy for d in (old, samples("t10k", [new], 200)))
        print(
            f"| {CLASSES[new]} | {kept:.1%} | {learned:.1%} | {'yes' if warnings.count else 'no'} |"
        )


if __name__ == "__main__":
    main()
