"""The kernel for image augmentation: a crop, a resize and a change of colour in one pass."""

import numpy as np

from .arrays import Array
from .resample import AxisMap


def augment_image(
    image: Array, window: tuple[float, float, float, float], colour: Array, fill: float, out: Array
) -> None:
    """Resize a window of a uint8 image (H, W, C) bilinearly to `out`, and change its colours.

    `window` is top, left, bottom and right, where the image spans 0 to 1. If left exceeds right,
    the result is mirrored. `colour` is (C + 1, C): a matrix, and a last row to add. The results are
    clipped to 0..255, and pixels beyond the image's edges get the value `fill`.
    """
    top, left, bottom, right = window
    rows, has_row = _map_axis(top, bottom, image.shape[0], out.shape[0])
    columns, has_column = _map_axis(left, right, image.shape[1], out.shape[1])
    pixels = columns.apply(rows.apply(image.astype(out.dtype), 0), 1)
    np.clip(pixels @ colour[:-1] + colour[-1], 0, 255, out=out)
    out[~has_row] = fill
    out[:, ~has_column] = fill


def _map_axis(start: float, stop: float, size: int, count: int) -> tuple[AxisMap, Array]:
    """Return the interpolation for `count` output pixels, and which of them lie in the image."""
    centres = start + (stop - start) * (np.arange(count) + 0.5) / count
    positions = (centres * size - 0.5).clip(0, size - 1)
    lower = positions.astype(np.intp)
    indices = np.stack([lower, np.minimum(lower + 1, size - 1)])
    weights = np.stack([1 - (positions - lower), positions - lower])
    return AxisMap(size, indices, weights), (centres >= 0) & (centres <= 1)
