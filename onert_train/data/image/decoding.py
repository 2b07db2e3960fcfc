"""Decoding an image file with Pillow, so that it looks as it does in an image viewer.

Pillow is optional and imported on first use, so its images are typed as `Any`.
"""

import math
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from ...errors import DataError, import_extra
from ...kernels.arrays import Array, Shape
from ...settings import Interpolation
from ..augmentation import CropWindow

JPEG_FORMATS = ("JPEG", "MPO")

_ORIENTATION_TAG = 274
_BITS_PER_SAMPLE_TAG = 258
_PHOTOMETRIC_TAG = 262
_WHITE_IS_ZERO = 0  # A value of TIFF's photometric tag.

_TRANSPOSE_BY_ORIENTATION = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_AXIS_SWAPPING_TRANSPOSES = ("TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, struct.error)
_JPEG_END_MARKER = b"\xff\xd9"
_MAX_FLOAT_OVERSHOOT = 2  # Filters push some floats a little above white. Those are clipped.
_SAVE_ADVICE = "save it with 8 or 16 bits"


def import_pillow() -> Any:
    """Return the module `PIL.Image`."""
    return import_extra("PIL.Image", "images", "Reading images")


@contextmanager
def open_image(path: Path) -> Iterator[Any]:
    """Open an image without decoding it, turning any error in reading it into a `DataError`."""
    pillow = import_pillow()
    try:
        with pillow.open(path) as image:
            yield image
    except pillow.DecompressionBombError:
        limit = 2 * pillow.MAX_IMAGE_PIXELS // 10**6
        raise DataError(f"{path} is above the limit of {limit} megapixels; scale it down") from None
    except _DECODING_ERRORS as error:
        raise DataError(
            f"{path} cannot be read as an image ({error}). Repair it, or give --exclude"
        ) from None


class ImageHeader(NamedTuple):
    """What is known of an image before it is decoded."""

    width: int
    height: int
    mode: str
    format: str
    is_upright_and_opaque: bool
    upright_size: tuple[int, int]  # The width and height as a viewer shows the image.
    is_progressive: bool

    @classmethod
    def of(cls, image: Any) -> "ImageHeader":
        """Return the header of an open Pillow image."""
        return cls(
            image.width,
            image.height,
            image.mode,
            image.format,
            is_upright_and_opaque=not (_may_have_orientation(image) or image.has_transparency_data),
            upright_size=ImageGeometry.of(image).upright_size,
            is_progressive=bool(image.info.get("progressive")),
        )

    @property
    def has_high_bit_depth(self) -> bool:
        return _has_high_bit_depth(self.mode)

    def estimate_decoding_bytes(self, mode: str, min_side: int) -> int:
        """Return the peak memory of `decode_image` with these arguments."""
        downscale = 1
        if self.format in JPEG_FORMATS:  # It can be decoded at 1/2, 1/4 or 1/8 of its size.
            ratio = np.clip(min(self.width, self.height) // min_side, 1, 8)
            downscale = 2 ** int(math.log2(ratio))
        copies = 1
        if self.mode != mode:
            copies += 1
        if not self.is_upright_and_opaque:
            copies += 2
        if self.has_high_bit_depth:
            copies += 2
        if self.format == "WEBP":  # Its decoder has canvases of its own.
            copies += 3
        bytes_per_pixel = 4  # As Pillow stores a colour pixel.
        pixels = self.width * self.height
        # A progressive JPEG keeps all its 16-bit coefficients, at any scale.
        coefficient_bytes = 2 * len(self.mode) * pixels if self.is_progressive else 0
        return bytes_per_pixel * copies * pixels // downscale**2 + coefficient_bytes


def require_complete(path: Path) -> None:
    """Refuse a truncated or damaged image. It is decoded only if a quick check leaves doubt."""
    with open_image(path) as image, suppress(*_DECODING_ERRORS):
        if image.format == "WEBP":  # Opening it has checked its length.
            return
        if image.format == "PNG":
            image.verify()
            return
        if image.format in JPEG_FORMATS:
            image.fp.seek(-len(_JPEG_END_MARKER), os.SEEK_END)
            if image.fp.read() == _JPEG_END_MARKER:
                return
    with open_image(path) as image:
        image.draft(None, (1, 1))  # Decode a JPEG at its smallest scale, which is fastest.
        image.load()
        if _has_high_bit_depth(image.mode):
            _find_level_count(image)


def decode_image(image: Any, mode: str, min_side: int) -> Any:
    """Decode an open image, upright and in this Pillow mode.

    A JPEG is scaled down while it is decoded, which is much faster, but not below `min_side`.
    """
    image.draft(None, (min_side, min_side))
    image.load()
    transpose = _read_exif_transpose(image)
    if _has_high_bit_depth(image.mode):
        image = _convert_to_8_bits(image)
    if image.has_transparency_data:
        image = _convert_mode(image, "RGBA")
        if mode != "RGBA":
            image = _add_background(image)
    image = _convert_mode(image, mode)
    return image if transpose is None else image.transpose(transpose)


def resize_window(
    image: Any, shape: Shape, window: CropWindow | None, method: Interpolation | Literal["nearest"]
) -> tuple[Any, tuple[int, int]]:
    """Resize a window of an image, or all of it, to the height and width that begin `shape`.

    Return the part of the window that lies within the image, and the x and y at which it begins.
    """
    size = (shape[1], shape[0])
    if window is None:
        return _resize_box(image, size, (0, 0, *image.size), method), (0, 0)
    corners = np.reshape(window, (2, 2))[:, ::-1]  # Two points, as (x, y).
    visible = corners.clip(0, 1)
    destination = np.rint((visible - corners[0]) / (corners[1] - corners[0]) * size).astype(int)
    visible_size = tuple(np.maximum(destination[1] - destination[0], 1).tolist())
    crop = _resize_box(image, visible_size, tuple((visible * image.size).flat), method)
    left, top = destination[0].clip(0, size).tolist()
    return crop, (left, top)


def _resize_box(image: Any, size: Sequence[int], box: Sequence[float], method: str) -> Any:
    pillow = import_pillow()
    if method == "nearest":
        return image.resize(size, pillow.Resampling.NEAREST, box)
    left, top, right, bottom = box
    shrinks = right - left > size[0] or bottom - top > size[1]
    if method == "bilinear" and shrinks:
        # `resize` always antialiases, while `transform` reads only the four nearest pixels.
        return image.transform(size, pillow.Transform.EXTENT, box, pillow.Resampling.BILINEAR)
    return image.resize(size, pillow.Resampling.BILINEAR, box)


def crop_and_resize(
    image: Any, shape: Shape, window: CropWindow | None, fill: Any, interpolation: Interpolation
) -> Any:
    """Return a window of an image, resized. `fill` is the colour beyond the image's edges."""
    size = (shape[1], shape[0])
    crop, corner = resize_window(image, shape, window, interpolation)
    if crop.size == size and corner == (0, 0):
        return crop
    canvas = import_pillow().new(image.mode, size, fill)
    canvas.paste(crop, corner)
    return canvas


class ImageGeometry(NamedTuple):
    """An image's size as it is stored, and the EXIF rotation or flip that makes it upright."""

    stored_size: tuple[int, int]  # Width and height.
    transpose: int | None  # A value of Pillow's `Transpose`.

    @classmethod
    def read(cls, path: Path) -> "ImageGeometry":
        with open_image(path) as image:
            return cls.of(image)

    @classmethod
    def of(cls, image: Any) -> "ImageGeometry":
        """Return the geometry of an open Pillow image."""
        size = image.size
        return cls(size, _read_exif_transpose(image) if _may_have_orientation(image) else None)

    @property
    def upright_size(self) -> tuple[int, int]:
        """The width and height as a viewer shows the image."""
        if self.transpose is None:
            return self.stored_size
        swaps_axes = import_pillow().Transpose(self.transpose).name in _AXIS_SWAPPING_TRANSPOSES
        return self.stored_size[::-1] if swaps_axes else self.stored_size

    def matches_only_stored(self, size: tuple[float, float]) -> bool:
        """Return whether annotations for this size come from a tool that ignored the rotation."""
        return have_same_aspect(size, self.stored_size) and not have_same_aspect(
            size, self.upright_size
        )

    def make_points_upright(self, points: Array) -> Array:
        """Map points (..., 2), as y and x from 0 to 1, from the stored image to the upright one."""
        # Transposing a 2x2 image of the numbers 0 to 3 shows where each corner comes from.
        probe = import_pillow().frombytes("L", (2, 2), bytes(range(4))).transpose(self.transpose)
        top_left, top_right, bottom_left = (
            np.array(divmod(int(number), 2)) for number in np.asarray(probe).flat[:3]
        )
        axes = np.array([bottom_left - top_left, top_right - top_left])
        upright_points: Array = (points - top_left) @ axes.T
        return upright_points


def have_same_aspect(a: tuple[float, float], b: tuple[float, float]) -> bool:
    """Return whether two sizes have the same aspect ratio, up to the rounding of a resize."""
    return abs(a[0] * b[1] - a[1] * b[0]) <= max(0.02 * a[0] * b[1], *a, *b)


def _has_high_bit_depth(mode: str) -> bool:
    """Return whether a Pillow mode has more than 8 bits per channel."""
    return mode[0] in "IF"


def _may_have_orientation(image: Any) -> bool:
    return image.format == "TIFF" or "exif" in image.info or "xmp" in image.info


def _read_exif_transpose(image: Any) -> int | None:
    """Return the Pillow transpose that makes an image upright, or None if it needs none.

    Pillow's own `exif_transpose` also writes the tags back, and fails on any that is mistyped.
    """
    with suppress(*_DECODING_ERRORS, TypeError, KeyError):
        orientation = int(image.getexif()[_ORIENTATION_TAG])
        return int(import_pillow().Transpose[_TRANSPOSE_BY_ORIENTATION[orientation]])
    return None


def _convert_mode(image: Any, mode: str) -> Any:
    """Convert an image, without the copy that Pillow makes if it is in that mode already."""
    return image if image.mode == mode else image.convert(mode)


def _find_level_count(image: Any) -> float:
    """Return the value just above white in a decoded grey image of high bit depth.

    It follows from the file's type alone, so that a dark image is scaled like a bright one.
    `open_image` reports the `ValueError` for an image without a defined white.
    """
    if image.mode == "F":
        brightest = image.getextrema()[1]
        if brightest >= _MAX_FLOAT_OVERSHOOT:
            raise ValueError(f"its floats reach {brightest:.4g}, but white is 1; {_SAVE_ADVICE}")
        return 256 / 255
    bits = int(np.ravel(getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE_TAG, 16))[0])
    if bits > 16:
        raise ValueError(f"{bits}-bit integers have no standard white; {_SAVE_ADVICE}")
    return 2.0**bits


def _convert_to_8_bits(image: Any) -> Any:
    """Scale a grey image of high bit depth. Pillow's `convert` would clip all above 255."""
    levels = _find_level_count(image)
    values = np.nan_to_num(np.asarray(image, np.float32), copy=True)
    values *= 256 / levels
    grey = values.clip(0, 255, out=values).astype(np.uint8)
    if getattr(image, "tag_v2", {}).get(_PHOTOMETRIC_TAG) == _WHITE_IS_ZERO:
        grey = 255 - grey
    return import_pillow().fromarray(grey)


def _add_background(image: Any) -> Any:
    """Put an RGBA image on white, or on black if the result would be entirely white."""
    for colour in "white", "black":
        flattened = import_pillow().new("RGB", image.size, colour)
        flattened.paste(image, mask=image)
        if flattened.getextrema() != ((255, 255),) * 3:
            break
    return flattened
