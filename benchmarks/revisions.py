"""Whether a spread of runs writes the same bytes here as in another checkout.

A change that only restructures must leave them all as they are. Both checkouts need their C
extension built, or neither.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from onert_train import load

from .models import ROOT

RATE = "--learning-rate 0.003"
RUNS = {  # The model, and the options beside its data.
    "float": ("keras_cnn_flatten", RATE),
    "NumPy alone": ("keras_cnn_fresh", f"{RATE} --backend numpy --validation-split 0.25"),
    "SGD, summed": ("keras_mlp", f"{RATE} --optimizer sgd --momentum 0.9 --reduction sum"),
    "regression": ("hello_world_float", f"{RATE} --loss huber --clip-norm 0.1"),
    "one-hot loss": ("keras_mlp", f"{RATE} --loss mse --optimizer adamw"),
    "weighted": ("keras_mlp", f"{RATE} --class-weights balanced"),
    "smoothed": ("keras_mlp", f"{RATE} --label-smoothing 0.1"),
    "int8": ("kws_ref_model", f"{RATE} --validation-split 0.25 --keep-best"),
    "int8, new head": ("pretrainedResnet_quant", f"{RATE} --num-classes 4 --train-last 2"),
    "dequantized": ("kws_ref_model", f"{RATE} --dequantize --add-bias"),
    "LoRA": ("pretrainedResnet", f"{RATE} --lora-rank 4"),
    "LoRA, int8": ("pretrainedResnet_quant", f"{RATE} --lora-rank 2"),
    "cache": ("pretrainedResnet", f"{RATE} --train-last 1"),
    "stages": ("pretrainedResnet", f"{RATE} --head-first 2 --step-scale rms --schedule cosine"),
    "default recipe": ("keras_cnn_fresh", "--epochs 3"),
    "default recipe, new head": ("pretrainedResnet_quant", "--num-classes 4"),
    "smoke, float16": ("face_detection_short_range", None),
    "smoke, two heads": ("keras_siamese_two_heads", None),
    "smoke, masks": ("keras_unet", None),
    "smoke, tokens": ("tico_decoder", None),
    "smoke, fixed batch": ("knift_float", None),
}


def train(checkout: Path, folder: Path, *arguments: object) -> bytes:
    command = [sys.executable, "-m", "onert_train", *map(str, arguments), "-o", "out.tflite"]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
    return (folder / "out.tflite").read_bytes()


def write_data(model: Path, path: Path) -> None:
    rng, labels = np.random.default_rng(0), np.arange(96) % 4
    shape = load(model).inputs[0].shape[1:]
    x = rng.standard_normal((4, *shape))[labels] + rng.standard_normal((96, *shape))
    x = 128 + 30 * x if "Resnet" in model.name else x
    np.savez(path, x=x, y=np.sin(x) if "hello" in model.name else labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("--models", type=Path, default=ROOT.parent / "shared/models")
    parser.add_argument("--only", default="", help="a part of the run's name")
    arguments = parser.parse_args()
    for title in (title for title in RUNS if arguments.only in title):
        name, options = RUNS[title]
        model = next(arguments.models.resolve().glob(f"*/{name}.*"))
        with tempfile.TemporaryDirectory() as temporary:
            folder, run = Path(temporary), [model, "--batch-size", 8, "--epochs", 2]
            if options:
                write_data(model, folder / "data.npz")
                run += ["--data", "data.npz", *options.split()]
            theirs = train(arguments.other, folder, *run, "--checkpoint-dir", "saved")
            max((folder / "saved").iterdir()).unlink()  # Leaves the last epoch to be done here.
            resumed = train(ROOT, folder, *run, "--checkpoint-dir", "saved")
            verdicts = [
                "same" if ours == theirs else "DIFFERS"
                for ours in (train(ROOT, folder, *run), resumed)
            ]
            print(f"{title}: {verdicts[0]}; from the other's checkpoint: {verdicts[1]}", flush=True)


if __name__ == "__main__":
    main()
