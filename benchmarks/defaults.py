"""Accuracy of the default recipe against fixed learning rates, on Fashion-MNIST.

Pretrained files get a new head and 1,000 pictures in folders for 3 epochs. The examples train from
scratch. Every figure is one run, measured on held-out images with the model as written.
"""

import argparse
import tempfile
import time
from pathlib import Path

import onert_train
from onert_train import Data, Settings
from onert_train.data.given import validation_of
from onert_train.training.recipe import Recipe

from .models import ROOT, run_example

PRETRAINED = ("mobilenet_v1_0.25_224_1_metadata_1", "mobilenet_v2_1.0_224_quant")
SWEEP = {
    "head only, 1e-3": {"train_last": 1, "learning_rate": 1e-3},
    **{f"Adam {rate:.0e}": {"learning_rate": rate} for rate in (1e-3, 1e-4, 1e-5)},
}


def compare(
    name: str,
    path: Path,
    training: Data,
    test: Data,
    epochs: int,
    sweep: dict,
    classes: int | None = None,
) -> None:
    for title, options in {**sweep, "defaults": {}}.items():
        model, started = onert_train.load(path), time.perf_counter()
        if classes:
            model.replace_head(classes)
        history = model.fit(training, Settings(epochs=epochs, **options))
        seconds, recipe = (
            time.perf_counter() - started,
            "" if options else f"`{Recipe.plain(history.info.settings).flags()}`",
        )
        print(
            f"| {name} | {title} | {model.evaluate(test).accuracy:.1%} | {seconds:.0f} | {recipe} "
            "|",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--pretrained",
        type=Path,
        default=ROOT.parent / "shared/models/public",
        help=f"the folder of {' and '.join(PRETRAINED)}",
    )
    parser.add_argument("--only", default="", help="a part of the model's name")
    arguments = parser.parse_args()
    print("| Model | Recipe | Accuracy | Seconds | Chosen |\n|---|---|--:|--:|---|")
    with tempfile.TemporaryDirectory() as name:
        folder, plain = Path(name), {"Adam 1e-03": SWEEP["Adam 1e-03"]}
        run_example(
            "mobilenetv2/prepare_data.py", folder, "--pictures", "--train", 1000, "--test", 1000
        )
        for model in (model for model in PRETRAINED if arguments.only in model):
            pictures = Data.open(folder / "train"), Data.open(folder / "test")
            compare(model, arguments.pretrained / f"{model}.tflite", *pictures, 3, SWEEP, 10)

        run_example("mobilenetv2/prepare_data.py", folder)
        training, test = (
            Data(folder / f"x_{part}.npy", folder / f"y_{part}.npy") for part in ("train", "test")
        )
        run_example(
            "mobilenetv2/build_model.py",
            folder / "m.circle",
            "--size",
            32,
            "--classes",
            10,
            "--samples",
            folder / "x_train.npy",
        )
        if arguments.only in "examples/mobilenetv2":
            compare("examples/mobilenetv2", folder / "m.circle", training, test, 2, plain)

        run_example("digits/build_model.py", folder / "d.circle")
        digits = Data.open(ROOT / "examples/digits/digits.npz")
        if arguments.only in "examples/digits":
            compare(
                "examples/digits",
                folder / "d.circle",
                digits,
                validation_of(digits),
                5,
                plain,
            )


if __name__ == "__main__":
    main()
