"""The shapes that labelling tools draw, and masks that are drawn from them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import DataError
from ...kernels.arrays import Array
from .boxes import Box, BoxColumn
from .decoding import ImageGeometry, import_pillow
from .mask_values import VOID_INDEX, encode_grey
from .masks import MaskColumn

BACKGROUND = "background"

_ELLIPSE_POINTS = 64
_LINE_WIDTH = 10  # In pixels, as LabelMe draws lines into masks.
_MAX_MASK_SIDE = 1024  # Masks are drawn no larger, since no model's output is.


def make_polygon(name: str, points: Array, location: str) -> Box:
    """Return the box around a polygon, whose points are rows of x and y."""
    outline = points[:, ::-1]
    corners = [*outline.min(axis=0).tolist(), *outline.max(axis=0).tolist()]
    return Box(name, corners, location, outline=outline)


def trace_rectangle(corners: Array, degrees: float = 0) -> Array:
    """Return the polygon of a rectangle from two opposite corners, turned about its centre."""
    (left, top), (right, bottom) = corners
    return _rotate(np.array([[left, top], [right, top], [right, bottom], [left, bottom]]), degrees)


def trace_ellipse(centre: Array, radii: Array, degrees: float = 0) -> Array:
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_POINTS, endpoint=False)
    return _rotate(centre + radii * np.c_[np.cos(angles), np.sin(angles)], degrees)


def trace_line(points: Array) -> Array:
    """Return the polygon around a line through these points."""
    directions = np.gradient(points, axis=0)
    directions /= np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 1e-9)
    offsets = directions[:, ::-1] * (1, -1) * _LINE_WIDTH / 2
    return np.vstack([points + offsets, (points - offsets)[::-1]])


def _rotate(points: Array, degrees: float) -> Array:
    if not degrees:
        return points
    cosine = np.cos(np.radians(degrees))
    sine = np.sin(np.radians(degrees))
    centre = points.mean(axis=0)
    return np.asarray(centre + (points - centre) @ np.array([[cosine, sine], [-sine, cosine]]))


class DrawnMaskColumn(MaskColumn):
    """Masks that are drawn from each image's polygons. Later polygons cover earlier ones."""

    def __init__(self, boxes: BoxColumn, images: Sequence[Path], classes: Sequence[str]) -> None:
        """`classes` are those of all splits. They follow the background, which is class 0."""
        names = [BACKGROUND, *(name for name in classes if name.casefold() != BACKGROUND)]
        if len(names) > VOID_INDEX:
            raise DataError(f"{boxes.origin} has over {VOID_INDEX - 1} classes, too many for masks")
        indices = {name: index for index, name in enumerate(names)}
        self._indices = [indices.get(name, 0) for name in boxes.labels.read_all().tolist()]
        self._boxes = boxes
        self._images = images
        legend = {encode_grey(index): name for name, index in indices.items()}
        super().__init__(Path(boxes.origin), dict(zip(images, images, strict=True)), images, legend)

    def open(self, row: int) -> AbstractContextManager[Any]:
        from PIL import ImageDraw

        size = np.array(ImageGeometry.read(self._images[row]).upright_size)
        size = np.ceil(size * min(1, _MAX_MASK_SIDE / size.max())).astype(int)
        # Pillow fills each pixel that a polygon touches, so it draws larger, and is then sampled.
        factor = max(1, _MAX_MASK_SIDE // size.max())
        mask = import_pillow().new("L", tuple((factor * size).tolist()))
        for index in range(self._boxes.starts[row], self._boxes.starts[row + 1]):
            outline = self._boxes.outlines.get(index)
            if outline is None:
                outline = trace_rectangle(self._boxes.boxes[index].reshape(2, 2))
            level = VOID_INDEX if self._boxes.is_crowd[index] else self._indices[index]
            ImageDraw.Draw(mask).polygon((outline[:, ::-1] * mask.size).ravel().tolist(), level)
        return nullcontext(mask.resize(tuple(size.tolist()), import_pillow().Resampling.NEAREST))

    def _find_transpose(self, row: int, image: Path) -> int | None:
        return None

    def digest(self) -> str:
        return self._boxes.digest()
