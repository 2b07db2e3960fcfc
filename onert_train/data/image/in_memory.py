"""Images that a program holds in memory: Pillow images, and arrays of pixels of any size."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import DataError
from .column import ImageColumn
from .decoding import import_pillow


def is_pillow_image(item: object) -> bool:
    """Return whether an item is a Pillow image, without importing Pillow."""
    return any(base.__module__ == "PIL.Image" for base in type(item).__mro__)


def is_frame(item: object) -> bool:
    """Return whether an item is one image's pixels: uint8, as H x W or H x W x 1, 3 or 4."""
    if not isinstance(item, np.ndarray) or item.dtype != np.uint8 or not item.size:
        return False
    return item.ndim == 2 or (item.ndim == 3 and item.shape[2] in (1, 3, 4))


class InMemoryImageColumn(ImageColumn):
    """A column of images without files. They are prepared exactly as image files are."""

    def __init__(self, images: Sequence[Any]) -> None:
        self._images = images
        super().__init__("the list of images", [Path()] * len(images))
        self.paths = ()

    @contextmanager
    def open(self, row: int) -> Iterator[Any]:
        image = self._images[row]
        if is_frame(image):
            yield import_pillow().fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
            return
        try:
            yield image.copy()
        except (OSError, ValueError, AssertionError) as error:
            raise DataError(f"{self.locate(row)} is closed or damaged ({error})") from None

    def locate(self, row: int) -> str:
        return f"image {row}"

    def digest(self) -> str:
        digest = hashlib.sha256()
        for row in range(len(self)):
            with self.open(row) as image:
                digest.update(f"{image.mode}{image.size}".encode() + image.tobytes())
        return digest.hexdigest()
