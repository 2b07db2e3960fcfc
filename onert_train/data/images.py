"""A folder with one subfolder of pictures per class."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..errors import DataError
from ..kernels.arrays import Array, Shape
from . import pictures
from .arrays import reading
from .columns import ArrayColumn, Column, Notify

_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)
_OTHER_PICTURES = (".heic", ".heif", ".avif", ".jxl", ".dng", ".raw", ".svg")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_SMALLEST_CROP = 0.8  # Of each side.
_LOOKED_AT, _NEARLY_BLACK = 12, 17
_BYTES_PER_PATH = 600


def _is_visible(path: Path) -> bool:
    return not path.name.startswith((".", "__MACOSX", "@eaDir"))


def class_folders(folder: Path) -> list[Path]:
    with reading(folder):
        return sorted(
            (p for p in folder.iterdir() if p.is_dir() and _is_visible(p)), key=lambda p: p.name
        )


def open_images(folder: Path) -> tuple["ImageColumn", ArrayColumn]:
    """The pictures, and each one's class name."""
    paths, labels = [], []
    for subfolder in class_folders(folder):
        with reading(subfolder):
            files = [
                p
                for p in subfolder.rglob("*")
                if all(map(_is_visible, (p, *p.relative_to(subfolder).parents)))
            ]
        if other := next((p for p in files if p.suffix.lower() in _OTHER_PICTURES), None):
            raise DataError(f"{other} is in a format that is not read; convert it to JPEG or PNG")
        if not (found := sorted(p for p in files if p.suffix.lower() in _SUFFIXES)):
            raise DataError(f"{subfolder} has no pictures; each subfolder must be one class")
        paths += found
        labels += [os.fsencode(subfolder.name).decode(errors="backslashreplace")] * len(found)
    return ImageColumn(folder, paths), FolderNames(np.array(labels), str(folder))


class FolderNames(ArrayColumn):
    """Labels that stay names even if they look like numbers."""


class ImageColumn(Column):
    """Pictures have no shape until they are fitted to an input, so `load` replaces `read`."""

    dtype = np.dtype(np.uint8)
    resident_bytes = 8 << 20  # Pillow itself.

    def __init__(self, folder: Path, paths: Sequence[Path]) -> None:
        self.origin, self.paths, self.shape = str(folder), paths, (len(paths),)
        known: dict[pictures.Header, pictures.Header] = {}  # Most are alike, and so take no memory.
        self._headers = [known.setdefault(h, h) for h in map(pictures.Header.read, paths)]
        self.resident_bytes += _BYTES_PER_PATH * len(paths)

    def decoding_bytes(self, shape: Shape) -> int:
        mode, side = _MODES[shape[2]], _least_side(shape)
        return max(header.decoding_bytes(mode, side) for header in set(self._headers))

    def inspect(self, notify: Notify) -> None:
        for path in self.paths:
            pictures.require_whole(path)
        headers = list(enumerate(self._headers))
        if odd := [row for row, header in headers if not header.has_standard_white]:
            notify(
                f"Warning: {self.paths[odd[0]]} holds floats or 32-bit numbers, which have no "
                "standard white. In each such picture it is taken as 1, 255 or 65,535, whichever "
                "fits."
            )
        deep = [row for row, header in headers if header.is_deep]
        for row in deep[:: len(deep) // _LOOKED_AT + 1]:
            if 0 < self.load(row, (64, 64, 1)).max() < _NEARLY_BLACK:
                notify(
                    f"Warning: {self.paths[row]} is nearly black, since it uses only the lowest "
                    "of its bits. Save such pictures with 8 bits, or with white as 65,535."
                )
                return

    def locate(self, row: int) -> str:
        return str(self.paths[row])

    def digest(self) -> str:
        digest = hashlib.sha256()
        for path in self.paths:
            with reading(path):
                digest.update(path.read_bytes())
        return digest.hexdigest()

    def load(self, row: int, shape: Shape, crop: Sequence[float] | None = None) -> Array:
        """One picture as H x W x C. `crop` is three numbers from 0 to 1: size, left and top."""
        height, width, channels = shape
        with pictures.opened(self.paths[row]) as file:
            image, box = pictures.decoded(file, _MODES[channels], _least_side(shape)), None
            if crop:
                side = 1 - (1 - _SMALLEST_CROP) * crop[0]
                left, top = crop[1] * (1 - side) * image.width, crop[2] * (1 - side) * image.height
                right, bottom = left + side * image.width, top + side * image.height
                box = (left, top, min(right, image.width), min(bottom, image.height))
            image = image.resize((width, height), pictures.pillow().Resampling.BILINEAR, box)
        return np.asarray(image).reshape(shape)


def _least_side(shape: Shape) -> int:
    """Decoding a JPEG any smaller would blur the resized picture."""
    return 2 * max(shape[:2])


def image_layout(shape: Shape) -> tuple[Shape, bool] | None:
    """H x W x C for a model's input of that sample shape, and whether it wants channels first."""
    if len(shape) == 2:
        return (*shape, 1), False
    if len(shape) == 3 and shape[2] in _MODES:
        return shape, False
    if len(shape) == 3 and shape[0] in _MODES:
        return (*shape[1:], shape[0]), True
    return None
