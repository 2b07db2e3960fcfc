"""Deciding which pixel values in segmentation masks stand for classes.

A *value* is a colour packed as 0xRRGGBB. A grey level or palette index n is the grey (n, n, n).
Masks hold either small class indices, or colours that are meant to be seen. The latter may be
anti-aliased or JPEG-compressed, which adds many values that are not classes.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np

from ...kernels.arrays import Array

_Levels = TypeVar("_Levels", int, Array)

VOID = -1
"""The class of pixels that the loss and the metrics ignore."""

VOID_INDEX = 255  # What masks of class indices use for such pixels.
WHITE = 0xFFFFFF
_VOC_VOID_COLOUR = 0xE0E0C0
_GREY_STEP = 0x010101

MAX_CLASSES = 255
# The largest difference in any channel at which a value still counts as a class's value.
MAX_COLOUR_DISTANCE = 4
MAX_LOSSY_COLOUR_DISTANCE = 24
MIN_INTERIOR_FRACTION = 0.02  # The fraction of a class's pixels whose neighbours all equal them.
MAX_SHARP_VALUES = 16  # Masks with no more distinct values than this are not anti-aliased.
CERTAIN_INDEX_LIMIT = 32  # Grey levels below this are too dark to be meant for viewing.


def encode_grey(level: _Levels) -> _Levels:
    """Return the value of a grey level, or of an array of them."""
    return level * _GREY_STEP


def get_grey_level(value: int) -> int | None:
    """Return a value's grey level, or None if it is a colour."""
    return None if value % _GREY_STEP else value // _GREY_STEP


def format_mask_value(value: int) -> str:
    """Return a value as text, such as "#ff8000" or "grey 128"."""
    level = get_grey_level(value)
    return f"#{value:06x}" if level is None else f"grey {level}"


def are_class_indices(levels: Collection[int]) -> bool:
    """Return whether grey levels are class indices. Greys meant for viewing lie further apart."""
    indices = set(levels) - {VOID_INDEX}
    if indices <= {0}:
        return VOID_INDEX not in levels  # 0 and 255 alone are black and white.
    return max(indices) < max(CERTAIN_INDEX_LIMIT, 3 * len(indices))


def _measure_distances(values: Array, other: int) -> Array:
    """Return each value's largest difference from `other` in any colour channel."""
    differences = [abs((values >> shift & 255) - (other >> shift & 255)) for shift in (0, 8, 16)]
    return np.asarray(np.maximum.reduce(differences))


def _count_values(values: Array) -> dict[int, int]:
    distinct, counts = np.unique(values, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))


@dataclass
class MaskStatistics:
    """Counts of each value's pixels over a set of masks. Add all masks before reading results."""

    is_lossy: bool  # Whether any mask is a JPEG.
    pixel_counts: Counter[int] = field(default_factory=Counter)
    # The pixels whose four neighbours all have the same value.
    interior_counts: Counter[int] = field(default_factory=Counter)
    # The pixels between a lower and a higher neighbour, as on an anti-aliased edge.
    gradient_counts: Counter[int] = field(default_factory=Counter)
    first_rows: dict[int, int] = field(default_factory=dict)  # The first mask with each value.

    has_void_beside_a_class: bool = False  # Whether one mask has 255 and a value other than 0.

    def add(self, row: int, strips: Iterable[Array]) -> None:
        """Count the pixel values of one mask, given as strips that overlap by two rows."""
        values_in_mask: set[int] = set()
        for position, strip in enumerate(strips):
            counts = _count_values(strip[2:] if position else strip)
            self.pixel_counts.update(counts)
            values_in_mask.update(counts)
            self._count_neighbourhoods(strip)
        for value in sorted(values_in_mask):
            self.first_rows.setdefault(value, row)
        if encode_grey(VOID_INDEX) in values_in_mask and len(values_in_mask - {0}) > 1:
            self.has_void_beside_a_class = True

    def _count_neighbourhoods(self, values: Array) -> None:
        centre = values[1:-1, 1:-1]
        vertical_neighbours = values[:-2, 1:-1], values[2:, 1:-1]
        horizontal_neighbours = values[1:-1, :-2], values[1:-1, 2:]
        is_interior = np.ones(centre.shape, bool)
        is_gradient = np.zeros(centre.shape, bool)
        for before, after in vertical_neighbours, horizontal_neighbours:
            is_interior &= (before == centre) & (centre == after)
            is_gradient |= np.sign(before - centre) * np.sign(centre - after) > 0
        self.interior_counts.update(_count_values(centre[is_interior]))
        self.gradient_counts.update(_count_values(centre[is_gradient]))

    def find_mixed_foregrounds(self) -> tuple[int, int] | None:
        """Return a mask with class indices and one of only 0 and 255, if no mask has both.

        The 255 of the second is then likely its foreground, and not the void label.
        """
        void = encode_grey(VOID_INDEX)
        indices = [index for index in self.class_indices if index]
        if not indices or void not in self.first_rows or self.has_void_beside_a_class:
            return None
        return self.first_rows[encode_grey(indices[0])], self.first_rows[void]

    @cached_property
    def region_values(self) -> list[int]:
        """The sorted values that fill regions, rather than come from smoothing or compression."""
        min_distance = MAX_LOSSY_COLOUR_DISTANCE if self.is_lossy else 0
        is_sharp = not self.is_lossy and len(self.pixel_counts) <= MAX_SHARP_VALUES
        accepted: list[int] = []
        for value in sorted(self.pixel_counts, key=self.interior_counts.__getitem__, reverse=True):
            if len(accepted) > MAX_CLASSES:
                break
            count = self.pixel_counts[value]
            has_interior = self.interior_counts[value] >= MIN_INTERIOR_FRACTION * count
            # A thin line has no interior, but unlike a smoothed edge it is rarely a gradient.
            is_thin_line = is_sharp and 4 * self.gradient_counts[value] < count
            if not (has_interior or is_thin_line):
                continue
            if (_measure_distances(np.array(accepted, int), value) > min_distance).all():
                accepted.append(value)
        return sorted(set(accepted) - {_VOC_VOID_COLOUR})

    @cached_property
    def class_indices(self) -> list[int]:
        """The sorted class indices that occur, or [] if the masks do not hold class indices."""
        all_levels = map(get_grey_level, sorted(self.pixel_counts))
        levels = [level for level in all_levels if level is not None]
        has_colours = len(levels) < len(self.pixel_counts)
        if self.is_lossy or has_colours or not are_class_indices(levels):
            return []
        # An anti-aliased mask has consecutive grey levels too, but most of them fill no region.
        is_sharp = (
            levels[-1] < CERTAIN_INDEX_LIMIT
            or 2 * len(self.region_values) > len(levels)
            or len(levels) <= MAX_SHARP_VALUES
        )
        return [level for level in levels if level != VOID_INDEX] if is_sharp else []

    def assign_classes(
        self, class_by_value: Mapping[int, int], exact: bool
    ) -> dict[int, int | None]:
        """Return the class of each value that occurs, in sorted order, or None if it has none.

        With `exact`, which is for class indices, values must match. Otherwise the nearest class
        within a tolerance is taken. The usual void value gets `VOID`, unless it is a class.
        """
        if exact:
            tolerance = 0
        else:
            tolerance = MAX_LOSSY_COLOUR_DISTANCE if self.is_lossy else MAX_COLOUR_DISTANCE
        void_value = encode_grey(VOID_INDEX) if exact else _VOC_VOID_COLOUR
        values = np.array(sorted(self.pixel_counts))
        classes = np.full(len(values), VOID)
        best_distances = np.full(len(values), tolerance + 1)
        for class_value, index in {void_value: VOID, **class_by_value}.items():
            distances = _measure_distances(values, class_value)
            is_nearer = distances < best_distances
            classes[is_nearer] = index
            best_distances[is_nearer] = distances[is_nearer]
        results = zip(values.tolist(), classes.tolist(), best_distances <= tolerance, strict=True)
        return {value: index if is_matched else None for value, index, is_matched in results}

    def find_stray_values(self) -> list[int]:
        """Return the sorted values that are neither class indices nor near a region's value."""
        if self.class_indices:
            return []
        classes = self.assign_classes(dict.fromkeys(self.region_values, 0), exact=False)
        return [value for value, index in classes.items() if index is None]
