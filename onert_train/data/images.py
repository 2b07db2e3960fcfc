"""A folder with one subfolder of pictures per class."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DataError, import_extra
from ..kernels.arrays import Array, Shape
from .arrays import reading
from .columns import ArrayColumn, Column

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
_PARTS = ("train", "val", "valid", "validation", "test")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_SMALLEST_CROP = 0.8  # Of each side.


def _is_visible(path: Path) -> bool:
    return not path.name.startswith((".", "__MACOSX", "@eaDir"))


def class_folders(folder: Path) -> list[Path]:
    with reading(folder):
        return sorted(
            (p for p in folder.iterdir() if p.is_dir() and _is_visible(p)), key=lambda p: p.name
        )


def split_folders(folder: Path) -> list[Path]:
    """The parts of a data set that is already split, training first. They are not classes."""
    found = {path.name.casefold(): path for path in class_folders(folder)}
    parts = [found[name] for name in _PARTS if name in found]
    return parts if "train" in found and class_folders(found["train"]) else []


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
        pictures = sorted(p for p in files if p.suffix.lower() in _SUFFIXES)
        if not pictures:
            raise DataError(f"{subfolder} has no pictures; each subfolder must be one class")
        paths += pictures
        labels += [subfolder.name] * len(pictures)
    return ImageColumn(folder, paths), FolderNames(np.array(labels), str(folder))


class FolderNames(ArrayColumn):
    """Labels that stay names even if they look like numbers."""


class ImageColumn(Column):
    """Pictures have no shape until they are fitted to an input, so `load` replaces `read`."""

    dtype = np.dtype(np.uint8)
    resident_bytes = 8 << 20  # Pillow itself.

    def __init__(self, folder: Path, paths: Sequence[Path]) -> None:
        self._image = import_extra("PIL.Image", "images", "Reading a folder of pictures")
        self._operations = import_extra("PIL.ImageOps", "images", "Reading a folder of pictures")
        self.origin, self.paths, self.shape = str(folder), paths, (len(paths),)
        self.largest_pixels = 0
        for path in paths:
            with self._opened(path) as image:
                self.largest_pixels = max(self.largest_pixels, image.width * image.height)

    @contextmanager
    def _opened(self, path: Path) -> Iterator[Any]:
        try:
            with self._image.open(path) as image:
                yield image
        except (OSError, ValueError, SyntaxError, self._image.DecompressionBombError) as error:
            raise DataError(f"{path} cannot be read as a picture ({error})") from None

    def locate(self, row: int) -> str:
        return str(self.paths[row])

    def digest(self) -> str:
        digest = hashlib.sha256()
        for path in self.paths:
            with reading(path):
                digest.update(path.read_bytes())
        return digest.hexdigest()

    def load(self, row: int, shape: Shape, flip: bool, crop: Sequence[float] | None) -> Array:
        """One picture as H x W x C. `crop` is three numbers from 0 to 1: size, left and top."""
        height, width, channels = shape
        with self._opened(self.paths[row]) as image:
            # JPEG can decode at a fraction of its size, which is much faster for photographs.
            image.draft(None, (2 * max(height, width),) * 2)
            image = self._converted(self._operations.exif_transpose(image), _MODES[channels])
            box = None
            if crop:
                side = 1 - (1 - _SMALLEST_CROP) * crop[0]
                left, top = crop[1] * (1 - side) * image.width, crop[2] * (1 - side) * image.height
                right, bottom = left + side * image.width, top + side * image.height
                box = (left, top, min(right, image.width), min(bottom, image.height))
            image = image.resize((width, height), self._image.Resampling.BILINEAR, box)
        return np.asarray(image).reshape(shape)[:, :: -1 if flip else 1]

    def _converted(self, image: Any, mode: str) -> Any:
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white.
            image = self._image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
        if image.mode == "P":
            image = image.convert("RGBA")
        return image.convert(mode)


def image_layout(shape: Shape) -> tuple[Shape, bool] | None:
    """H x W x C for a model's input of that sample shape, and whether it wants channels first."""
    if len(shape) == 2:
        return (*shape, 1), False
    if len(shape) == 3 and shape[2] in _MODES:
        return shape, False
    if len(shape) == 3 and shape[0] in _MODES:
        return (*shape[1:], shape[0]), True
    return None
