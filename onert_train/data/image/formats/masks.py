"""Segmentation datasets: a mask image for each input image, paired by file name."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ....errors import DataError
from ...base import DataFormat, DataPath, Splits, leave_out
from ...columns import Column
from ...folders import IMAGES, sort_paths
from ...text_files import read_lines
from ..column import ImageColumn
from ..folder import ANNOTATION_FOLDER, NON_INPUT_FOLDER, ImageMatcher
from ..masks import MaskColumn
from .base import get_image_folder, may_be_annotated

_MASK_STEM_ENDING = re.compile(r"[_. -](masks?|seg|segmentation|labels?|gt|l|m)$", re.I)
_LEGEND_FILES = ("labelmap.txt", "_classes.csv", "class_dict.csv", "classes.csv")
_CVAT_ENTRY = re.compile(r"(.+):(\d{1,3}),(\d{1,3}),(\d{1,3})::")
_HEX_COLOUR = re.compile("#[0-9a-fA-F]{6}")


class MaskFormat(DataFormat):
    """A folder with images and masks. Masks are in a folder such as `masks/`, or named `*_mask`."""

    def matches(self, data: DataPath) -> bool:
        return may_be_annotated(data) and has_masks(data)

    def read(self, data: DataPath) -> Splits:
        folder = get_image_folder(data)
        files = data.cached(_find_masks)
        assert files is not None
        mask_by_image = _index_masks_by_image(files.image_by_mask, folder.root)
        # Pascal VOC lists its segmentation splits in `ImageSets/Segmentation/`.
        splits = folder.split_images(files.images, "segmentation")
        IMAGES.require_supported(folder.files)
        legend_files = folder.find_metadata_files(_LEGEND_FILES)[:1]
        legend = _read_legend(legend_files[0]) if legend_files else {}

        def pair_with_masks(images: Sequence[Path]) -> Sequence[Column]:
            for image in images:
                if image not in mask_by_image:
                    raise DataError(
                        f"{image} has no mask of that name in {folder.root}. Add one, or leave the "
                        "image out with --exclude"
                    )
            if not images:
                return ()
            masks = MaskColumn(folder.root, mask_by_image, images, legend)
            return ImageColumn(folder.root, images), masks

        left_out = list(splits.left_out)
        validation = splits.validation
        if splits.validates_on_test and mask_by_image.keys().isdisjoint(validation):
            left_out += leave_out(validation, "a test split without masks")
            validation = ()
        others = sorted(set(folder.images).difference(files.images, files.image_by_mask))
        left_out += leave_out(others, "instance masks")
        return Splits(
            pair_with_masks(splits.train),
            pair_with_masks(validation),
            left_out=left_out,
            # The masks of images that are left out need no mention of their own.
            other_files=[*legend_files, *splits.list_files, *files.image_by_mask],
        )


class _MaskFiles(NamedTuple):
    """A folder's input images, and for each of its masks the image that it belongs to, if any."""

    images: list[Path]
    image_by_mask: dict[Path, Path | None]


def has_masks(data: DataPath) -> bool:
    return data.cached(_find_masks) is not None


def _find_masks(data: DataPath) -> _MaskFiles | None:
    """Tell a folder's masks from its input images. Return None if it has no masks."""
    folder = get_image_folder(data)
    masks = [path for path in folder.images if folder.is_in_folder(path, ANNOTATION_FOLDER)]
    images = [path for path in folder.images if not folder.is_in_folder(path, NON_INPUT_FOLDER)]
    has_mask_folder = bool(masks and images)
    if not has_mask_folder:
        masks = [path for path in folder.images if path.stem.casefold().endswith("_mask")]
        images = sort_paths(set(folder.images).difference(masks))
    matcher = ImageMatcher(folder, images)
    image_by_mask = {}
    for mask in masks:
        short_stem = _MASK_STEM_ENDING.sub("", mask.stem)
        image_by_mask[mask] = matcher.find_for_file(mask) or matcher.find_for_file(mask, short_stem)
    if has_mask_folder or any(image_by_mask.values()):
        return _MaskFiles(images, image_by_mask)
    return None


def _index_masks_by_image(
    image_by_mask: Mapping[Path, Path | None], root: Path
) -> dict[Path, Path]:
    """Return each image's mask, refusing a mask without an image and an image with two masks."""
    mask_by_image: dict[Path, Path] = {}
    for mask, image in image_by_mask.items():
        if not image:
            raise DataError(f"{mask} has no image of that name in {root}")
        if image in mask_by_image:
            raise DataError(f"{image} has two masks, {mask_by_image[image]} and {mask}; keep one")
        mask_by_image[image] = mask
    return mask_by_image


def _read_legend(path: Path) -> dict[int, str]:
    """Return class names by mask value, from lines with a name and either an index or a colour.

    A value is a colour packed as 0xRRGGBB. The index n counts as the grey (n, n, n).
    """
    legend = {}
    for line in read_lines(path).values():
        if cvat_entry := _CVAT_ENTRY.fullmatch(line.strip()):  # Its name may be any text.
            name, *levels = cvat_entry.groups()
            legend[int.from_bytes(bytes(min(int(level), 255) for level in levels))] = name.strip()
            continue
        # One line may mix separators, as in "car:128,0,0::", so this is not CSV.
        cells = [cell.strip(' "') for cell in re.split(r"[,;:\t]", line) if cell.strip()]
        numbers = [int(cell) for cell in cells if cell.isdecimal()]
        names = [cell for cell in cells if not cell.isdecimal()]
        if hex_colour := next(filter(_HEX_COLOUR.fullmatch, names), None):
            names = [name for name in names if name != hex_colour]
            numbers += bytes.fromhex(hex_colour[1:])
        if len(names) == 1 and len(numbers) in (1, 3) and max(numbers) < 256:
            rgb = numbers if len(numbers) == 3 else numbers * 3
            legend[int.from_bytes(bytes(rgb))] = names[0]
    return legend
