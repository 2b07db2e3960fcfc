"""Writes some of the digits as image files, in the folders that `--data` takes."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def main(folder: Path) -> None:
    digits = np.load(Path(__file__).with_name("digits.npz"))
    splits = {
        "train": zip(digits["x"][:400], digits["y"][:400], strict=True),
        "val": zip(digits["x"][400:500], digits["y"][400:500], strict=True),
        "test": zip(digits["val_x"], digits["val_y"], strict=True),
    }
    for split, samples in splits.items():
        for number, (pixels, label) in enumerate(samples):
            path = folder / split / NAMES[label] / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            image = Image.fromarray((255 - 15 * pixels.reshape(8, 8)).astype(np.uint8))
            image.resize((64, 64), Image.Resampling.BICUBIC).save(path)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(f"usage: {sys.argv[0]} FOLDER")
    main(Path(sys.argv[1]))
