"""Box arithmetic: corners, intersection areas and intersection over union (IoU)."""

import numpy as np

from ...data.image.boxes import box_areas
from ...kernels.arrays import Array

AREA_EPSILON = 1e-12  # Added to an area before dividing by it, since a box may be empty.


def to_corners(centres: Array, sizes: Array) -> Array:
    """Convert (y, x) centres and (height, width) sizes to (top, left, bottom, right) boxes."""
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def pairwise_intersection(a: Array, b: Array) -> Array:
    """Return a matrix of the areas that each box of `a` shares with each box of `b`."""
    height = (np.minimum(a[:, None, 2], b[:, 2]) - np.maximum(a[:, None, 0], b[:, 0])).clip(0)
    width = (np.minimum(a[:, None, 3], b[:, 3]) - np.maximum(a[:, None, 1], b[:, 1])).clip(0)
    return np.asarray(height * width)


def pairwise_iou(a: Array, b: Array) -> Array:
    """Return a matrix of the IoU of each box of `a` with each box of `b`."""
    intersection = pairwise_intersection(a, b)
    union = box_areas(a)[:, None] + box_areas(b) - intersection
    return np.asarray(intersection / (union + AREA_EPSILON))
