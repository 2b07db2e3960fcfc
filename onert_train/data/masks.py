"""Pictures with a mask each: the pairs of files, and each pixel's class."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..errors import DataError
from ..kernels.arrays import Array, Shape
from . import pictures
from .cells import read_lines
from .columns import Column, FilesColumn
from .folders import DRAWN_FOLDER, MASK_FOLDER, Partners, Tree, in_order
from .mask_values import VOID, WHITE, Census, are_indices, grey, number_of, value_name
from .source import Feed, Pick

_SUFFIX = re.compile(r"[_. -](masks?|seg|segmentation|labels?|gt|l|m)$", re.I)
_LEGENDS = ("labelmap.txt", "_classes.csv", "class_dict.csv", "classes.csv")
_MOST_VALUES, _MOST_STRAY = 1 << 18, 0.25


def open_masks(tree: Tree) -> list[Sequence[Column]]:
    """Pictures and masks: those that train, and any that are held out. None without masks."""
    masks = [path for path in tree.pictures if tree.is_within(MASK_FOLDER, path)]
    photos = [path for path in tree.pictures if not tree.is_within(DRAWN_FOLDER, path)]
    if not (is_apart := bool(masks and photos)):
        masks = [path for path in tree.pictures if path.stem.casefold().endswith("_mask")]
        photos = sorted(set(tree.pictures).difference(masks), key=in_order)
    partners = Partners(tree, photos)
    owners = {m: partners.of(m) or partners.of(m, _SUFFIX.sub("", m.stem)) for m in masks}
    if not any(owners.values()) and not is_apart:
        return []
    mask_of = dict[Path, Path]()
    for mask, photo in owners.items():
        if not photo:
            raise DataError(f"{mask} has no picture of that name in {tree.root}")
        if mask_of.setdefault(photo, mask) != mask:
            raise DataError(f"{photo} has two masks, {mask_of[photo]} and {mask}; keep one")
    parts, legend = tree.split(photos, "segmentation"), _legend(tree)
    for photo in (photo for part in parts for photo in part.paths if photo not in mask_of):
        raise DataError(f"{photo} has no mask of that name in {tree.root}")
    return [(own, MaskColumn(tree.root, mask_of, own.paths, legend)) for own in parts]


def _legend(tree: Tree) -> dict[int, str]:
    """Names by value, from lines with a name and either a number or a colour."""
    legend = {}
    for line in next(map(read_lines, tree.named(_LEGENDS)), {}).values():
        cells = [cell.strip(' "') for cell in re.split(r"[,;:\t]", line) if cell.strip()]
        if colour := next(filter(re.compile("#[0-9a-fA-F]{6}").fullmatch, cells), None):
            cells = [
                *(cell for cell in cells if cell != colour),
                *map(str, bytes.fromhex(colour[1:])),
            ]
        numbers = [int(cell) for cell in cells if cell.isdecimal()]
        names = [cell for cell in cells if not cell.isdecimal()]
        if len(names) == 1 and len(numbers) in (1, 3) and max(numbers) < 256:
            legend[int.from_bytes(bytes((numbers * 3)[:3]))] = names[0]
    return legend


class MaskColumn(FilesColumn):
    dtype = np.dtype(np.int32)

    def __init__(
        self,
        origin: Path,
        mask_of: Mapping[Path, Path],
        photos: Sequence[Path],
        legend: Mapping[int, str],
    ) -> None:
        super().__init__(origin, [mask_of[photo] for photo in photos])
        self._legend, self._turns = legend, list[int | None]()
        self.largest, self._is_lossy, entries = 0, False, set[tuple[int, int] | None]()
        for path, photo in zip(self.paths, photos, strict=True):
            self._turns.append(_turn_for(path, photo))
            with pictures.opened(path) as image:
                self.largest = max(self.largest, image.width * image.height)
                self._is_lossy |= image.format in ("JPEG", "MPO")
                entries.update(_palette_of(image) if image.mode == "P" else [None])
        palette = dict(filter(None, entries))
        # Tools that only save space give each file a palette of its own, in any order.
        self._palette = palette if len(palette) == len(entries) and are_indices(palette) else {}

    def values(self, row: int) -> Array:
        """Of each pixel, upright."""
        with pictures.opened(self.paths[row]) as image:
            image = image if self._turns[row] is None else image.transpose(self._turns[row])
            if image.mode in ("L", "F") or image.mode[0] == "I" or self._palette:
                numbers = np.asarray(image)
                numbers = (
                    np.where(numbers == 65535, 255, numbers) if numbers.itemsize > 1 else numbers
                )
                if numbers.min() < 0 or numbers.max() > 255 or np.any(numbers % 1):
                    raise DataError(f"{self.paths[row]} must hold whole numbers from 0 to 255")
                return grey(np.asarray(numbers, np.int32))
            r, g, b, alpha = np.moveaxis(np.asarray(image.convert("RGBA")), 2, 0).astype(np.int32)
        colours = r << 16 | g << 8 | b
        is_cut_out = alpha.min() < 128 and not colours.any()
        return np.asarray((WHITE if is_cut_out else colours) * (alpha > 127), np.int32)

    @cached_property
    def census(self) -> Census:
        """It refuses pictures that are no masks."""
        census = Census(self._is_lossy)
        for row in range(len(self)):
            census.add(row, self.values(row))
            if len(census.pixels) > _MOST_VALUES:
                break
        classes = {} if census.indices else census.table(dict.fromkeys(census.areas, 0), False)
        strays = {value: census.pixels[value] for value in classes if classes[value] is None}
        share = sum(strays.values()) / census.pixels.total()
        if share > _MOST_STRAY or len(census.areas) > 255 or len(census.pixels) > _MOST_VALUES:
            path = self.paths[
                census.first_rows[max(strays or census.pixels, key=census.pixels.__getitem__)]
            ]
            raise DataError(f"{path} is no mask: its pixels are not of a few classes")
        if share:
            self.notes = [f"{share:.2%} of the masks' pixels lie between classes and are left out."]
        return census

    def colour(self, value: int) -> int | None:
        """That a viewer shows for it, unless the masks hold bare indices."""
        if self._palette:
            return self._palette.get(number_of(value) or 0)
        return None if self.census.indices else value

    def name(self, value: int) -> str | None:
        """By the data set's own list."""
        colour = self.colour(value)
        return self._legend.get(value if colour is None else colour) or self._legend.get(value)

    def table(self, classes: Mapping[int, int], is_exact: bool) -> tuple[Array, Array]:
        """All values that occur, and the class of each. It refuses other classes."""
        census, table = self.census, self.census.table(classes, is_exact)
        for value in table if is_exact else census.areas:
            if table[value] is None:
                raise DataError(
                    f"{self.paths[census.first_rows[value]]} has the value "
                    f"{value_name(value).split()[-1]}, which is none of the classes; see "
                    "--num-classes auto and --ignore-label"
                )
        return np.array(list(table)), np.array([VOID if i is None else i for i in table.values()])


def _turn_for(mask: Path, photo: Path) -> int | None:
    frame, own = pictures.Frame.read(photo), pictures.Frame.read(mask)
    if not any(pictures.are_similar(own.upright, size) for size in (frame.upright, frame.stored)):
        sizes = ["x".join(map(str, each.upright)) for each in (own, frame)]
        raise DataError(f"{mask} is {sizes[0]}, but its picture {photo} is {sizes[1]}")
    return frame.turn if frame.is_unturned_in(own.upright) else own.turn


def _palette_of(image: Any) -> list[tuple[int, int]]:
    """The indices that it uses, with their colours."""
    colours = bytes(image.getpalette())
    return [(i, int.from_bytes(colours[3 * i : 3 * i + 3])) for _, i in image.getcolors()]


class MaskFeed(Feed):
    """Each pixel's class at the output's size. It moves with its picture."""

    is_augmented = True

    def __init__(
        self, column: MaskColumn, table: tuple[Array, Array], shape: Shape, dtype: DTypeLike
    ) -> None:
        self.column = self._masks = column
        self.shape, self.dtype, self._table = shape, np.dtype(dtype), table
        self.bytes_per_reader = 32 * column.largest

    def fill(self, pick: Pick, out: Array) -> None:
        known, classes = self._table
        for row, sample in zip(pick.rows.tolist(), out, strict=True):
            image = pictures.pillow().fromarray(self._masks.values(row))
            flip, window, _ = pick.draw(row)
            values = np.asarray(pictures.resized(image, self.shape, window, "NEAREST", -1))
            places = np.searchsorted(known, values).clip(max=len(known) - 1)
            sample[:, :: -1 if flip else 1] = np.where(
                known[places] == values, classes[places], VOID
            )
