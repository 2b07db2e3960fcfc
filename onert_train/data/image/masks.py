"""Segmentation masks as targets: reading mask images, and giving each pixel its class."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...errors import DataError
from ...kernels.arrays import Array, Shape
from ..augmentation import CropWindow
from ..columns import FilesColumn
from ..feed import BatchIndex, Feed
from .decoding import (
    JPEG_FORMATS,
    ImageGeometry,
    have_same_aspect,
    open_image,
    resize_window,
)
from .framing import Framing
from .mask_values import (
    MAX_CLASSES,
    VOID,
    VOID_INDEX,
    WHITE,
    MaskStatistics,
    are_class_indices,
    encode_grey,
    format_mask_value,
    get_grey_level,
)

# Images beyond these limits are refused as not being masks.
MAX_DISTINCT_VALUES = 1 << 18
MAX_STRAY_FRACTION = 0.25  # The fraction of pixels whose value is near no class's value.

_STRIP_PIXELS = 1 << 17  # A mask is converted in strips of about this size, to save memory.
_STRIP_BYTES_PER_PIXEL = 48
_OUTSIDE_IMAGE = -1  # The value beyond a mask's edges. No pixel has it, so it becomes `VOID`.

_MAX_TRANSPARENT_ALPHA = 127


class MaskColumn(FilesColumn):
    """A column with the mask of each image. `legend` has the dataset's class names by value.

    A pixel's *value* is its colour as 0xRRGGBB, as described in `mask_values.py`.
    """

    dtype = np.dtype(np.int32)

    def __init__(
        self,
        origin: Path,
        mask_by_image: Mapping[Path, Path],
        images: Sequence[Path],
        legend: Mapping[int, str],
    ) -> None:
        super().__init__(origin, [mask_by_image[image] for image in images])
        self._legend = legend
        self._transposes: list[int | None] = []
        self._is_lossy = False
        self.decoding_bytes = 0  # The peak memory of reading one mask.
        palette_entries: set[tuple[int, int]] = set()
        all_have_palettes = True
        for row, image in enumerate(images):
            self._transposes.append(self._find_transpose(row, image))
            with self.open(row) as mask:
                needed = _estimate_decoding_bytes(mask, self._transposes[-1] is not None)
                self.decoding_bytes = max(self.decoding_bytes, needed)
                self._is_lossy |= mask.format in JPEG_FORMATS
                if mask.mode == "P":
                    palette_entries.update(_list_used_palette(mask))
                else:
                    all_have_palettes = False
        # Palette indices are classes only if all files agree on their colours. Tools that use a
        # palette just to save space give each file its own, in any order.
        palette = dict(palette_entries)
        is_shared = all_have_palettes and len(palette) == len(palette_entries)
        self._palette = palette if is_shared and are_class_indices(palette) else {}

    def open(self, row: int) -> AbstractContextManager[Any]:
        """Open a mask as a Pillow image."""
        return open_image(self.paths[row])

    def _find_transpose(self, row: int, image: Path) -> int | None:
        return _find_transpose(self.paths[row], image)

    def read_values(self, row: int, shape: Shape, window: CropWindow | None) -> Array:
        """Return the pixel values in a window of a mask, at this height and width."""
        with self.open(row) as file:
            mask = self._make_upright(file, row)
            if mask.mode.startswith("I;16"):  # Pillow would choose other pixels than in 8 bits.
                mask = mask.convert("I")
            resized, corner = resize_window(mask, shape, window, "nearest")
            visible = self._to_values(resized, row, _is_drawn_in_alpha(mask))
        values = np.full(shape[:2], _OUTSIDE_IMAGE, np.int32)
        destination = values[corner[1] :, corner[0] :][: len(visible), : visible.shape[1]]
        destination[...] = visible[: len(destination), : destination.shape[1]]
        return values

    def _iterate_strips(self, row: int) -> Iterator[Array]:
        """Yield the values of a whole mask in horizontal strips that overlap by two rows."""
        with self.open(row) as file:
            mask = self._make_upright(file, row)
            is_drawn_in_alpha = _is_drawn_in_alpha(mask)
            height = max(1, _STRIP_PIXELS // mask.width)
            for top in range(0, max(1, mask.height - 2), height):
                strip = mask.crop((0, top, mask.width, min(top + height + 2, mask.height)))
                yield self._to_values(strip, row, is_drawn_in_alpha)

    def _make_upright(self, mask: Any, row: int) -> Any:
        return mask if self._transposes[row] is None else mask.transpose(self._transposes[row])

    def _to_values(self, mask: Any, row: int, is_drawn_in_alpha: bool) -> Array:
        """Return the value of each pixel of a Pillow image, which is part of this row's mask."""
        if mask.mode in ("L", "F") or mask.mode[0] == "I" or self._palette:
            return _convert_levels(np.asarray(mask), self.paths[row])
        red, green, blue, alpha = np.moveaxis(np.asarray(mask.convert("RGBA"), np.int32), 2, 0)
        colours = WHITE if is_drawn_in_alpha else red << 16 | green << 8 | blue
        return np.asarray(np.where(alpha > _MAX_TRANSPARENT_ALPHA, colours, 0), np.int32)

    @cached_property
    def statistics(self) -> MaskStatistics:
        """Statistics of the values in all masks. Images that are not masks are refused here."""
        statistics = MaskStatistics(self._is_lossy)
        for row in range(len(self)):
            statistics.add(row, self._iterate_strips(row))
            if len(statistics.pixel_counts) > MAX_DISTINCT_VALUES:
                break
        counts = statistics.pixel_counts
        stray_values = statistics.find_stray_values()
        stray_fraction = sum(counts[value] for value in stray_values) / counts.total()
        if (
            stray_fraction > MAX_STRAY_FRACTION
            or len(statistics.region_values) > MAX_CLASSES
            or len(counts) > MAX_DISTINCT_VALUES
        ):
            commonest = max(stray_values or counts, key=counts.__getitem__)
            path = self.paths[statistics.first_rows[commonest]]
            raise DataError(f"{path} is no mask: its pixels are not of a few classes")
        if stray_fraction:
            self.notes = [
                f"{stray_fraction:.2%} of the masks' pixels lie between classes and are left out."
            ]
        return statistics

    def get_colour(self, value: int) -> int | None:
        """Return the colour that a viewer shows for a value, or None for bare class indices."""
        if self._palette:
            return self._palette.get(get_grey_level(value) or 0)
        return None if self.statistics.class_indices else value

    def get_class_name(self, value: int) -> str | None:
        """Return a value's class name in the dataset's legend, or None."""
        levels = [get_grey_level(key) for key in self._legend]
        if None not in levels and are_class_indices(list(filter(None, levels))):
            return self._legend.get(value)  # It names indices, whatever their colours are.
        colour = self.get_colour(value)
        name_by_colour = None if colour is None else self._legend.get(colour)
        return name_by_colour or self._legend.get(value)

    def make_class_lookup(
        self, class_by_value: Mapping[int, int], exact: bool
    ) -> tuple[Array, Array]:
        """Return all values that occur, sorted, and the class of each. Refuse unknown classes.

        Unless `exact`, a value near a class's value gets that class, and stray ones get `VOID`.
        """
        statistics = self.statistics
        classes = statistics.assign_classes(class_by_value, exact)
        for value in classes if exact else statistics.region_values:
            if classes[value] is None:
                raise DataError(
                    f"{self.paths[statistics.first_rows[value]]} has the value "
                    f"{format_mask_value(value).removeprefix('grey ')}, which is none of the "
                    "classes; see "
                    "--num-classes auto and --ignore-label"
                )
        indices = [VOID if index is None else index for index in classes.values()]
        return np.array(list(classes)), np.array(indices)


def _estimate_decoding_bytes(mask: Any, is_transposed: bool) -> int:
    """Return the peak memory of reading a mask, which is open but not yet decoded."""
    pixel_bytes = 1 if mask.mode in ("1", "L", "P") else 4  # As Pillow stores them.
    if is_transposed:
        pixel_bytes *= 2
    if mask.mode.startswith("I;16"):
        pixel_bytes += 2
    if mask.has_transparency_data:  # For `_is_drawn_in_alpha`: one channel, and an RGBA copy.
        pixel_bytes += 1 if mask.mode in ("RGBA", "LA") else 5
    pixels: int = mask.width * mask.height
    return pixel_bytes * pixels + _STRIP_BYTES_PER_PIXEL * min(pixels, _STRIP_PIXELS)


def _convert_levels(levels: Array, path: Path) -> Array:
    """Return the values of a mask with one channel, of grey levels or palette indices."""
    if levels.itemsize > 1:
        levels = np.where(levels == 65535, VOID_INDEX, levels)  # White, in 16 bits.
    if levels.min() < 0 or levels.max() > 255 or np.any(levels % 1):
        raise DataError(f"{path} must hold whole numbers from 0 to 255")
    return encode_grey(np.asarray(levels, np.int32))


def _is_drawn_in_alpha(mask: Any) -> bool:
    """Return whether a mask is all black and partly transparent. It is read as white on black."""
    if not mask.has_transparency_data:
        return False
    if mask.mode not in ("RGBA", "LA"):
        mask = mask.convert("RGBA")
    *colours, (lowest_alpha, _) = mask.getextrema()
    return lowest_alpha <= _MAX_TRANSPARENT_ALPHA and not any(high for _, high in colours)


def _is_empty(mask_path: Path) -> bool:
    with open_image(mask_path) as mask:
        if np.ptp(mask.getextrema(), axis=-1).any():
            return False
        pixel = mask.crop((0, 0, 1, 1))
        return pixel.getbbox(alpha_only=False) is None or pixel.convert("RGB").getbbox() is None


def _find_transpose(mask_path: Path, image_path: Path) -> int | None:
    """Return the transpose that orients a mask like its upright image. Refuse another shape."""
    image = ImageGeometry.read(image_path)
    mask = ImageGeometry.read(mask_path)
    if not any(
        have_same_aspect(mask.upright_size, size)
        for size in (image.upright_size, image.stored_size)
    ):
        if _is_empty(mask_path):  # Tools save a placeholder of any size for an empty image.
            return None
        mask_size = "x".join(map(str, mask.upright_size))
        image_size = "x".join(map(str, image.upright_size))
        raise DataError(f"{mask_path} is {mask_size}, but its image {image_path} is {image_size}")
    return image.transpose if image.matches_only_stored(mask.upright_size) else mask.transpose


def _list_used_palette(mask: Any) -> list[tuple[int, int]]:
    """Return the palette indices that occur in a Pillow image, each with its colour."""
    rgb = bytes(mask.getpalette())
    return [
        (index, int.from_bytes(rgb[3 * index : 3 * index + 3])) for _, index in mask.getcolors()
    ]


class MaskFeed(Feed):
    """A feed of each pixel's class, at the output's size, cropped and flipped with the image."""

    column: MaskColumn
    is_augmented = True

    def __init__(
        self,
        column: MaskColumn,
        lookup: tuple[Array, Array],
        shape: Shape,
        dtype: DTypeLike,
        framing: Framing,
    ) -> None:
        """`lookup` has the sorted values that occur in the masks, and the class of each."""
        self.column = column
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.bytes_per_reader = column.decoding_bytes
        self._values, self.classes = lookup
        self._framing = framing

    def fill(self, batch: BatchIndex, out: Array) -> None:
        for row, sample in zip(batch.rows.tolist(), out, strict=True):
            params = self._framing.draw_params(batch, row)
            values = self.column.read_values(row, self.shape, params.crop_window)
            positions = np.searchsorted(self._values, values).clip(max=len(self._values) - 1)
            classes = np.where(self._values[positions] == values, self.classes[positions], VOID)
            sample[...] = classes[:, ::-1] if params.flip else classes
