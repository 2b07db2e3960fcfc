"""A column of image files, and the input shapes of a model that can take images."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from ...kernels.arrays import Array, Shape
from ...machine import MB
from ...messages import Notifier
from ...settings import Interpolation
from ..augmentation import CropWindow
from ..columns import FilesColumn, NamedColumn
from .decoding import ImageHeader, crop_and_resize, decode_image, open_image, require_complete

_MODE_BY_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}
_PILLOW_BYTES = 8 * MB  # The memory of the library itself.

# A large JPEG is decoded at a reduced scale, but keeps this many pixels on its shorter side. That
# changes a MobileNet's scores for camera photos less than shifting the photo by two pixels does.
_MIN_DECODED_SIDE = 720

MAX_BRIGHTNESS_CHECKS = 12  # The number of high-bit-depth images that `inspect` decodes.
MIN_PEAK_BRIGHTNESS = 17  # Out of 255. An image of 12 bits in a file of 16 stays below it.


class ImageColumn(FilesColumn):
    """A column of images, one file per sample. They are read with `load`, at a model's size."""

    dtype = np.dtype(np.uint8)

    def __init__(self, origin: object, paths: Sequence[Path]) -> None:
        super().__init__(origin, paths)
        # Most headers are equal, and sharing one object among them saves memory.
        shared: dict[ImageHeader, ImageHeader] = {}
        headers = map(self._read_header, range(len(paths)))
        self._headers = [shared.setdefault(header, header) for header in headers]
        self.resident_bytes += _PILLOW_BYTES

    def open(self, row: int) -> AbstractContextManager[Any]:
        """Open a sample as a Pillow image, which decoding may change."""
        return open_image(self.paths[row])

    def _read_header(self, row: int) -> ImageHeader:
        with self.open(row) as image:
            return ImageHeader.of(image)

    def get_upright_size(self, row: int) -> tuple[int, int]:
        """Return an image's width and height as a viewer shows it."""
        return self._headers[row].upright_size

    def get_largest_size(self) -> tuple[int, int]:
        """Return the largest width and the largest height among the upright images."""
        widths, heights = zip(*(header.upright_size for header in set(self._headers)), strict=True)
        return max(widths), max(heights)

    def to_file_pixels(self, row: int, points: Array) -> Array:
        """Convert points from y and x in fractions of a sample to x and y in its upright file."""
        return np.asarray(points[..., ::-1] * self.get_upright_size(row))

    def load(
        self,
        row: int,
        shape: Shape,
        window: CropWindow | None = None,
        fill_level: int = 0,
        interpolation: Interpolation = "bilinear",
    ) -> Array:
        """Decode an image, or a window of it, and resize it to `shape`, which is H x W x C.

        `fill_level` is the grey of any part of the window that lies outside the image.
        """
        channels = shape[2]
        fill = (fill_level, fill_level, fill_level, 255)[:channels]
        with self.open(row) as file:
            image = decode_image(file, _MODE_BY_CHANNELS[channels], _get_min_decoded_side(shape))
            image = crop_and_resize(image, shape, window, fill, interpolation)
        return np.asarray(image).reshape(shape)

    def estimate_decoding_bytes(self, shape: Shape) -> int:
        """Return the peak memory of `load` at this shape, for the most demanding image."""
        mode = _MODE_BY_CHANNELS[shape[2]]
        min_side = _get_min_decoded_side(shape)
        return max(header.estimate_decoding_bytes(mode, min_side) for header in set(self._headers))

    def inspect(self, notifier: Notifier) -> None:
        """Refuse damaged files, and warn of images that are nearly black."""
        super().inspect(notifier)
        for path in self.paths:
            require_complete(path)
        self._warn_of_dark_images(notifier)

    def _warn_of_dark_images(self, notifier: Notifier) -> None:
        rows = [row for row, header in enumerate(self._headers) if header.has_high_bit_depth]
        for row in rows[:: len(rows) // MAX_BRIGHTNESS_CHECKS + 1]:
            if 0 < self.load(row, (64, 64, 1)).max() < MIN_PEAK_BRIGHTNESS:
                notifier.warn(
                    f"{self.locate(row)} is nearly black, since it uses only the lowest "
                    "of its bits. Save such images with 8 bits, or with white as 65,535."
                )
                return


def _get_min_decoded_side(shape: Shape) -> int:
    """Return the smallest side at which to decode a JPEG without blurring the resized image."""
    return max(_MIN_DECODED_SIDE, 2 * max(shape[:2]))


def find_image_layout(sample_shape: Shape) -> tuple[Shape, bool] | None:
    """Return an input's (H, W, C) and whether it is channels-first, or None if it is no image."""
    if len(sample_shape) == 2:
        return (*sample_shape, 1), False
    if len(sample_shape) == 3 and sample_shape[2] in _MODE_BY_CHANNELS:
        return sample_shape, False
    if len(sample_shape) == 3 and sample_shape[0] in _MODE_BY_CHANNELS:
        return (*sample_shape[1:], sample_shape[0]), True
    return None


def has_images(columns: Sequence[NamedColumn]) -> bool:
    """Return whether any of these columns holds image files."""
    return any(isinstance(column, ImageColumn) for _, column in columns)
