"""The time that default settings take to reach the held-out accuracy of a PyTorch recipe.

Both start from the same pretrained weights: timm's MobileNetV2, or all-MiniLM-L6-v2 for the texts.
Times count from the start of the process. Ours include an evaluation after each epoch, and
PyTorch's include none. "Last epoch" ignores which epoch was best, since the held-out data decides
that. `benchmarks.pytorch_recipes` has PyTorch's side.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import onert_train

from . import image_sets
from .common import (
    ROOT,
    add_shared_option,
    describe_processor,
    read_banking77,
    time_epochs,
)

IMAGE_SETS = {
    "fruit": partial(image_sets.copy_groceries, name="fruit"),
    "blood_cells": image_sets.write_blood_cells,
    "packages": partial(image_sets.copy_groceries, name="packages"),
    "clip_art": image_sets.write_clip_art,
}
TEXT_SET = "intents"
TEXT_COUNTS = {"train": 2000, "test": 1000}


def write_intents(shared: Path, folder: Path) -> None:
    """Write random texts of Banking77 as train.csv and val.csv."""
    folder.mkdir(exist_ok=True)
    for (split, count), name in zip(TEXT_COUNTS.items(), ("train", "val"), strict=True):
        rows = read_banking77(shared, split)
        chosen = [rows[i] for i in np.random.default_rng(0).permutation(len(rows))[:count]]
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *chosen])


def prepare(name: str, shared: Path, folder: Path) -> list[object]:
    """Write a set's data and its model, and return the arguments for onert-train."""
    data = folder / name
    if name == TEXT_SET:
        write_intents(shared, data)
        model = folder / "minilm.circle"
        onert_train.new("minilm", format="circle", input_size=32).save(model)
        return [model, "--data", data / "train.csv", "--validation-data", data / "val.csv"]
    IMAGE_SETS[name](shared, data)
    model = folder / "mobilenetv2.tflite"
    onert_train.new("mobilenetv2").save(model)
    return [model, "--data", data]


def run_pytorch(name: str, data: Path) -> tuple[float, float]:
    """Return the accuracy of PyTorch's recipe, and the seconds until its last step."""
    kind = "texts" if name == TEXT_SET else "images"
    command = [sys.executable, "-m", "benchmarks.pytorch_recipes", kind, data]
    start = time.time()
    output = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    result = json.loads(output.splitlines()[-1])
    return result["accuracy"], result["ended"] - start


def measure_table_row(name: str, shared: Path, folder: Path) -> str:
    arguments = prepare(name, shared, folder)
    target, torch_seconds = run_pytorch(name, folder / name)
    output = folder / f"{name}{Path(arguments[0]).suffix}"
    epochs, seconds = time_epochs(*arguments, "--num-classes", "auto", output=output)
    reached = [moment for moment, epoch in epochs if epoch["val_accuracy"] >= target - 1e-9]
    speed = f"{reached[0]:.0f} | {torch_seconds / reached[0]:.1f}x" if reached else "never | "
    last = epochs[-1][1]["val_accuracy"]
    return f"| {name} | {target:.1%} | {torch_seconds:.0f} | {speed} | {last:.1%} | {seconds:.0f} |"


def main() -> None:
    names = (*IMAGE_SETS, TEXT_SET)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--keep", type=Path, help="a folder for the models, data and logs")
    add_shared_option(parser)
    arguments = parser.parse_args()
    print(f"{describe_processor()}\n")
    print("| Data | PyTorch | Its seconds | Reached after, s | Speed-up | Last epoch | Total, s |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.only:
            row = measure_table_row(name, arguments.shared, arguments.keep or Path(folder))
            print(row, flush=True)


if __name__ == "__main__":
    main()
