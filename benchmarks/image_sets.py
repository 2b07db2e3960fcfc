"""Writes image classification sets, each as `train` and `val` with a subfolder per class."""

import shutil
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from examples.mobilenetv2.prepare_data import DATASET_FOLDER, read_split, write_images

CLIP_ART = Path("/usr/share/openclipart/png")  # From Debian's package openclipart-png.
CLIP_ART_CLASSES = ("animals", "computer", "food", "people", "recreation", "transportation")
MAX_CLIP_ART_PIXELS = 4_000_000


def copy_groceries(shared: Path, folder: Path, name: str) -> None:
    shutil.copytree(shared / f"data/grocery_{name}", folder, dirs_exist_ok=True)


def write_fashion(shared: Path, folder: Path) -> None:
    """Write 1,000 images of Fashion-MNIST to train on, and 500 to validate on."""
    write_images(folder / "train", *read_split(DATASET_FOLDER, "train", 1000))
    write_images(folder / "val", *read_split(DATASET_FOLDER, "t10k", 500))


def write_blood_cells(shared: Path, folder: Path) -> None:
    """Cut 80 cells of each class out of BCCD's images to train on, and 100 to validate on."""
    source = shared / "data/blood_cells_voc"
    counts = Counter[str]()
    for path in sorted(source.glob("Annotations/*.xml")):
        image = Image.open(source / "JPEGImages" / f"{path.stem}.jpg")
        for cell in ElementTree.parse(path).iter("object"):
            name = cell.findtext("name")
            counts[name] += 1
            if counts[name] > 180:
                continue
            left, top, right, bottom = (int(edge.text) for edge in cell.find("bndbox"))
            x = (left + right) // 2
            y = (top + bottom) // 2
            # All crops have one size, so that the size does not reveal the class.
            crop = image.crop((x - 80, y - 80, x + 80, y + 80))
            class_folder = folder / ("train" if counts[name] <= 80 else "val") / name
            class_folder.mkdir(parents=True, exist_ok=True)
            crop.save(class_folder / f"{counts[name]}.png")


def write_clip_art(shared: Path, folder: Path) -> None:
    """Write 100 drawings of each of six categories to train on, and 60 to validate on."""
    rng = np.random.default_rng(0)
    for name in CLIP_ART_CLASSES:
        paths = [p for p in sorted((CLIP_ART / name).rglob("*.png")) if not p.is_symlink()]
        paths = [path for path in paths if _count_pixels(path) <= MAX_CLIP_ART_PIXELS]
        for number, index in enumerate(rng.permutation(len(paths))[:160]):
            drawing = Image.open(paths[index]).convert("RGBA").resize((256, 256))
            image = Image.new("RGB", drawing.size, "white")
            image.paste(drawing, mask=drawing)
            class_folder = folder / ("train" if number < 100 else "val") / name
            class_folder.mkdir(parents=True, exist_ok=True)
            image.save(class_folder / f"{number}.jpg", quality=95)


def _count_pixels(path: Path) -> int:
    """Read a PNG's size from its header. Pillow refuses to open the largest drawings."""
    with path.open("rb") as file:
        width, height = np.frombuffer(file.read(24)[16:], ">u4").tolist()
    return width * height
