"""Draws discs, boxes and triangles on cloudy backgrounds, for detection and segmentation."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

CLASS_NAMES = ["disc", "box", "triangle"]
IMAGE_SIZE = (320, 240)
# Each shape lies in its own cell of a 3x2 grid, so that none overlap.
CELL_WIDTH = 106
CELL_HEIGHT = 120


def draw_shape(image: Image.Image, name: str, left: int, top: int, side: int, fill: object) -> None:
    draw = ImageDraw.Draw(image)
    right = left + side
    bottom = top + side
    if name == "disc":
        draw.ellipse([left, top, right, bottom], fill)
    elif name == "box":
        draw.rectangle([left, top, right, bottom], fill)
    else:
        draw.polygon([(left, bottom), (right, bottom), (left + side / 2, top)], fill)


def draw_scene(rng: np.random.Generator) -> tuple[Image.Image, Image.Image, list[str]]:
    """Return an image, its segmentation mask, and the lines of its YOLO label file."""
    clouds = Image.fromarray(rng.integers(150, 256, (6, 8, 3), np.uint8))
    image = clouds.resize(IMAGE_SIZE, Image.Resampling.BICUBIC)
    mask = Image.new("L", IMAGE_SIZE)
    lines = []
    for cell in rng.permutation(6)[: rng.integers(1, 5)]:
        label = int(rng.integers(len(CLASS_NAMES)))
        side = int(rng.integers(45, 100))
        cell_corner = (cell % 3 * CELL_WIDTH, cell // 3 * CELL_HEIGHT)
        left, top = np.add(cell_corner, rng.integers(CELL_WIDTH - side, size=2))
        colour = tuple(rng.integers(150, size=3).tolist())
        draw_shape(image, CLASS_NAMES[label], left, top, side, colour)
        draw_shape(mask, CLASS_NAMES[label], left, top, side, label + 1)  # 0 is the background.
        box = np.divide([left + side / 2, top + side / 2, side, side], np.tile(IMAGE_SIZE, 2))
        lines.append(" ".join([str(label), *(f"{number:.4f}" for number in box)]))
    return image, mask, lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the folders `boxes` and `masks`")
    parser.add_argument("--count", type=int, default=100, help="images; a fifth is held out")
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    boxes = arguments.folder / "boxes"
    masks = arguments.folder / "masks"
    for index in range(arguments.count):
        image, mask, lines = draw_scene(rng)
        split = "val" if index % 5 == 0 else "train"
        for folder in boxes / "images", boxes / "labels", masks / "images", masks / "masks":
            (folder / split).mkdir(parents=True, exist_ok=True)
        for root in boxes, masks:
            image.save(root / f"images/{split}/{index:03}.jpg")
        (boxes / f"labels/{split}/{index:03}.txt").write_text("\n".join(lines))
        mask.save(masks / f"masks/{split}/{index:03}.png")
    (boxes / "classes.txt").write_text("\n".join(CLASS_NAMES))
    mask_classes = enumerate(["ground", *CLASS_NAMES])
    (masks / "classes.csv").write_text("".join(f"{i},{name}\n" for i, name in mask_classes))


if __name__ == "__main__":
    main()
