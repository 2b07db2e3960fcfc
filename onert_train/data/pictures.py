"""One picture file, as a viewer shows it."""

import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError, import_extra

_ORIENTATION, _BITS_PER_SAMPLE, _PHOTOMETRIC = 274, 258, 262  # Tags of EXIF and TIFF.
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, struct.error)
_END_OF_JPEG = b"\xff\xd9"


def pillow() -> Any:
    return import_extra("PIL.Image", "images", "Reading pictures")


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    images = pillow()
    try:
        with images.open(path) as image:
            yield image
    except images.DecompressionBombError:
        limit = 2 * images.MAX_IMAGE_PIXELS // 10**6
        raise DataError(f"{path} is above the limit of {limit} megapixels; scale it down") from None
    except _DAMAGE as error:
        raise DataError(f"{path} cannot be read as a picture ({error})") from None


class Header(NamedTuple):
    """What is known of a picture before it is decoded."""

    width: int
    height: int
    mode: str
    format: str
    is_plain: bool  # Upright and opaque.

    @classmethod
    def read(cls, path: Path) -> "Header":
        with opened(path) as image:
            may_turn = image.format == "TIFF" or bool({"exif", "xmp"} & image.info.keys())
            is_plain = not (may_turn or image.has_transparency_data)
            return cls(image.width, image.height, image.mode, image.format, is_plain)

    @property
    def is_deep(self) -> bool:
        return _is_deep(self.mode)

    @property
    def has_standard_white(self) -> bool:
        return self.mode != "F" and (self.mode, self.format) != ("I", "TIFF")

    def decoding_bytes(self, mode: str, side: int) -> int:
        """The most memory that `decoded` takes. Pillow keeps a colour pixel in four bytes."""
        shrink = 1
        if self.format in ("JPEG", "MPO"):
            shrink = 2 ** int(math.log2(np.clip(min(self.width, self.height) // side, 1, 8)))
        copies = 1 + (self.mode != mode) + 2 * (not self.is_plain) + 2 * self.is_deep
        copies += 3 * (self.format == "WEBP")  # Its decoder has canvases of its own.
        return 4 * copies * self.width * self.height // shrink**2


def _is_deep(mode: str) -> bool:
    return mode[0] in "IF"


def require_whole(path: Path) -> None:
    """Decodes only what is not plainly complete."""
    with opened(path) as image, suppress(*_DAMAGE):
        if image.format == "PNG":
            image.verify()
            return
        if image.format in ("JPEG", "MPO"):
            image.fp.seek(-len(_END_OF_JPEG), os.SEEK_END)
            if image.fp.read() == _END_OF_JPEG:
                return
    with opened(path) as image:
        image.draft(None, (1, 1))
        image.load()


def decoded(image: Any, mode: str, side: int) -> Any:
    """Upright and in that mode. A JPEG may shrink down to `side`, which is much faster."""
    image.draft(None, (side, side))
    image.load()
    turn = _turn(image)
    if _is_deep(image.mode):
        image = _in_8_bits(image)
    if image.has_transparency_data:
        image = _converted(image, "RGBA")
        image = image if mode == "RGBA" else _on_a_ground(image)
    image = _converted(image, mode)
    return image if turn is None else image.transpose(turn)


def _converted(image: Any, mode: str) -> Any:
    return image if image.mode == mode else image.convert(mode)


def _turn(image: Any) -> int | None:
    """`exif_transpose` also writes the tags back, and fails on any that is mistyped."""
    with suppress(*_DAMAGE, TypeError, KeyError):
        return int(pillow().Transpose[_TURNS[int(image.getexif()[_ORIENTATION])]])
    return None


def _in_8_bits(image: Any) -> Any:
    """`convert` would clip all above 255 to white."""
    values, tags = (
        np.nan_to_num(np.asarray(image, np.float32), copy=True),
        getattr(image, "tag_v2", {}),
    )
    levels = 2.0 ** np.ravel(tags.get(_BITS_PER_SAMPLE, 16))[0]
    if image.mode == "F" or levels > 2**16:
        brightest = float(values.max())
        usual = [256 / 255] if image.mode == "F" and brightest < 2 else [2**8, 2**16, 2**32]
        levels = next((level for level in usual if brightest < 2 * level - 1), brightest)
    values *= 256 / levels
    grey = values.clip(0, 255, out=values).astype(np.uint8)
    return pillow().fromarray(255 - grey if tags.get(_PHOTOMETRIC) == 0 else grey)


def _on_a_ground(image: Any) -> Any:
    """White, unless that would hide all of it."""
    for colour in "white", "black":
        ground = pillow().new("RGB", image.size, colour)
        ground.paste(image, mask=image)
        if ground.getextrema() != ((255, 255),) * 3:
            break
    return ground
