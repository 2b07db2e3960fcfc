"""Turns Fashion-MNIST (Zalando Research, MIT licence) into .npy files or folders of images."""

import argparse
import gzip
from pathlib import Path

import numpy as np

DATASET_FOLDER = Path(
    "/usr/share/datasets/fashion-mnist"
)  # Debian's package dataset-fashion-mnist.
CLASSES = [
    "t-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle-boot",
]
# Statistics of the training images' pixels.
MEAN = 73.0
STD = 90.0


def read_split(source: Path, split: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first `count` images and labels of the split "train" or "t10k"."""
    images = gzip.decompress((source / f"{split}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((source / f"{split}-labels-idx1-ubyte.gz").read_bytes())
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)
    return pixels[:count], np.frombuffer(labels, np.uint8, offset=8)[:count]


def standardize(images: np.ndarray, size: int) -> np.ndarray:
    """Pad to 32x32, resize to `size` by nearest neighbour, standardize, and repeat to RGB."""
    indices = np.arange(size) * 32 // size
    resized = np.pad(images, ((0, 0), (2, 2), (2, 2)))[:, indices][:, :, indices]
    return ((resized.astype(np.float32) - MEAN) / STD)[..., None].repeat(3, axis=3)


def write_images(folder: Path, images: np.ndarray, labels: np.ndarray) -> None:
    """Write PNG files into a subfolder per class."""
    from PIL import Image

    for i, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / CLASSES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / CLASSES[label] / f"{i:05}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--source", type=Path, default=DATASET_FOLDER, help="the folder of the four .gz files"
    )
    parser.add_argument("--train", type=int, default=8000, help="training images")
    parser.add_argument("--test", type=int, default=2000, help="test images")
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument(
        "--pictures", action="store_true", help="write train/ and test/ with a folder per class"
    )
    arguments = parser.parse_args()
    if not arguments.source.is_dir():
        parser.error(
            f"no folder {arguments.source}; install dataset-fashion-mnist, or give --source"
        )
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name, split in ("train", "train"), ("test", "t10k"):
        images, labels = read_split(arguments.source, split, getattr(arguments, name))
        if arguments.pictures:
            write_images(arguments.folder / name, images, labels)
        else:
            np.save(arguments.folder / f"x_{name}.npy", standardize(images, arguments.size))
            np.save(arguments.folder / f"y_{name}.npy", labels)


if __name__ == "__main__":
    main()
