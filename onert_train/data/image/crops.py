"""Crops around annotated objects, as the samples of a model that takes one object at a time."""

import copy

import numpy as np

from ...errors import DataError
from ...kernels.arrays import Array, Shape
from ...settings import Interpolation
from ..augmentation import CropWindow
from .boxes import BoxColumn
from .column import ImageColumn

CROP_SIDE = 1.5  # A crop is a square with this many times the longer side of its box.


class CropColumn(ImageColumn):
    """A column with a window of an image file for each sample."""

    def __init__(self, images: ImageColumn, rows: Array, windows: Array) -> None:
        super().__init__(images.origin, [images.paths[row] for row in rows.tolist()])
        self.groups = rows
        self.windows = windows
        image_sizes = np.array([header.upright_size for header in self._headers])
        extents = (windows[:, 2:] - windows[:, :2])[:, ::-1]
        self._sizes = np.rint(extents * image_sizes).clip(1).astype(int)

    def get_upright_size(self, row: int) -> tuple[int, int]:
        width, height = self._sizes[row].tolist()
        return width, height

    def get_largest_size(self) -> tuple[int, int]:
        width, height = self._sizes.max(axis=0).tolist()
        return width, height

    def to_file_pixels(self, row: int, points: Array) -> Array:
        start, stop = self.windows[row].reshape(2, 2)
        in_image = start + points * (stop - start)
        return np.asarray(in_image[..., ::-1] * self._headers[row].upright_size)

    def load(
        self,
        row: int,
        shape: Shape,
        window: CropWindow | None = None,
        fill_level: int = 0,
        interpolation: Interpolation = "bilinear",
    ) -> Array:
        start, stop = self.windows[row].reshape(2, 2)
        corners = start + np.reshape(window or (0, 0, 1, 1), (2, 2)) * (stop - start)
        top, left, bottom, right = corners.ravel().tolist()
        # Beyond the image a crop is always black, as apps pad it.
        return super().load(row, shape, (top, left, bottom, right), 0, interpolation)


def crop_objects(images: ImageColumn, boxes: BoxColumn) -> tuple[CropColumn, BoxColumn]:
    """Return a crop for each object with keypoints, and that object within its crop."""
    objects = np.flatnonzero(boxes.keypoints[..., 2].any(axis=1) & ~boxes.is_crowd)
    if not len(objects):
        raise DataError(f"{boxes.origin} has no object with keypoints in these images")
    rows = np.repeat(np.arange(len(boxes)), np.diff(boxes.starts))[objects]
    sizes = np.array([images.get_upright_size(row)[::-1] for row in rows.tolist()])
    top_left, bottom_right = np.hsplit(boxes.boxes[objects], 2)
    extents = CROP_SIDE * ((bottom_right - top_left) * sizes).max(axis=1, keepdims=True) / sizes
    starts = (top_left + bottom_right - extents) / 2

    cropped = copy.copy(boxes)
    cropped.shape = (len(objects),)
    cropped.starts = np.arange(len(objects) + 1)
    cropped.boxes = np.hstack([top_left - starts, bottom_right - starts]) / np.tile(extents, 2)
    cropped.is_crowd = boxes.is_crowd[objects]
    cropped.area_shares = boxes.area_shares[objects]
    cropped.labels = boxes.labels.select(objects)
    cropped.keypoints = boxes.keypoints[objects]
    cropped.keypoints[..., :2] = (cropped.keypoints[..., :2] - starts[:, None]) / extents[:, None]
    cropped.outlines = {}
    return CropColumn(images, rows, np.hstack([starts, starts + extents])), cropped
