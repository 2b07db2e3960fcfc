"""Rebuilds the constants with a value for each cell of a detector's feature maps, for a new size.

Those are an SSD's anchors, and the cell centres and strides with which a YOLO decodes its boxes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...kernels.arrays import Array
from ..ir import Operation, Tensor
from ..storage import real_values
from .base import find_stored_tensor, is_stored_constant
from .resizing_rules import Extent, ResizedGraph, refuse

_UNIT_TOLERANCE = 0.2  # Relative. Strides differ by factors of 2, and units by far more.
_NORMALIZER_TOLERANCE = 0.02
_STEP_TOLERANCE = 0.05  # Anchors in 8 bits are only good to about 0.01.
_COORDINATE_COUNTS = (2, 4)  # An axis of this length alternates between x and y.


class Level(NamedTuple):
    """One feature map of a pyramid."""

    rows: Extent
    columns: Extent
    anchors_per_cell: int = 1

    @property
    def old_size(self) -> int:
        return self.rows.old * self.columns.old * self.anchors_per_cell


def find_levels(resized: ResizedGraph, extent: Extent) -> list[Level] | None:
    """Return the feature maps that were flattened and joined into an axis, if it is made so."""
    levels = []
    for piece in resized.pieces.get(extent, [extent]):
        factors = resized.factors.get(piece, [piece])
        if piece.old == piece.new:  # A map of one cell, as an SSD's last, may stay as it is.
            levels.append(Level(Extent(1, 1), Extent(1, 1), piece.old))
            continue
        if len(factors) < 2 or any(old != new for old, new in factors[2:]):
            return None
        levels.append(Level(factors[0], factors[1], math.prod(f.old for f in factors[2:])))
    return levels


def resize_anchors(anchors: Array, levels: Sequence[Level], size: Sequence[Extent]) -> Array:
    """Return an SSD's anchors, rows of (y, x, height, width) from 0 to 1, for the new levels.

    They keep their size in pixels, since each layer has learned objects of that size.
    """
    pixel_ratio = np.array([old / new for old, new in size])
    parts = np.split(anchors, np.cumsum([level.old_size for level in levels])[:-1])
    resized = []
    for part, (rows, columns, anchors_per_cell) in zip(parts, levels, strict=True):
        cells = part.reshape(rows.old, columns.old, anchors_per_cell, 4)
        new = np.empty((rows.new, columns.new, anchors_per_cell, 4))
        new[..., 0] = _resize_centres(cells[:, 0, :, 0], rows, pixel_ratio[0])[:, None]
        new[..., 1] = _resize_centres(cells[0, :, :, 1], columns, pixel_ratio[1])
        new[..., 2:] = cells[..., 2:].mean(axis=(0, 1)) * pixel_ratio
        resized.append(new.reshape(-1, 4))
    return np.concatenate(resized, dtype=np.float32)


def _resize_centres(centres: Array, cells: Extent, pixel_ratio: float) -> Array:
    """Return the anchors' centres along one axis. They have a row per cell, before and after."""
    new_cells = np.arange(cells.new)[:, None]
    step = np.diff(centres, axis=0).mean() if cells.old > 1 else 1
    if math.isclose(step * cells.old, 1, rel_tol=_STEP_TOLERANCE):
        # The cells divide the image evenly. Rounding is undone for anchors in their middle.
        offsets = (centres * cells.old - np.arange(cells.old)[:, None]).mean(axis=0)
        offsets[np.abs(offsets - 0.5) < _UNIT_TOLERANCE] = 0.5
        return np.asarray((new_cells + offsets) / cells.new)
    return np.asarray((centres[0] + new_cells * step) * pixel_ratio)  # A fixed stride in pixels.


def follow_operands(resized: ResizedGraph, operation: Operation) -> None:
    """Resize the constant operands of element-wise arithmetic that have a value for each cell."""
    constants = [i for i in operation.inputs if is_stored_constant(resized.graph, i)]
    if len(constants) != 1 or len(operation.inputs) != 2:
        return
    slot = operation.inputs.index(constants[0])
    other = operation.inputs[1 - slot]
    tensor = resized.graph.tensors[find_stored_tensor(resized.graph, constants[0])]
    rank = len(resized.old_shapes[operation.outputs[0]])
    values = real_values(tensor).reshape((1,) * (rank - len(tensor.shape)) + tensor.shape)
    extents = [Extent(1, 1)] * (rank - len(resized.old_shapes[other])) + resized.get_extents(other)
    axes = [i for i, (old, new) in enumerate(extents) if old != new and values.shape[i] > 1]
    if axes:
        grid = _resize_grid(resized, operation, tensor, values, axes, extents)
        resized.set_constant(operation, slot, grid.reshape(grid.shape[rank - len(tensor.shape) :]))
        resized.coordinates.update(operation.outputs)
    elif other in resized.coordinates:
        _follow_normalizer(resized, operation, slot, values)


def _resize_grid(
    resized: ResizedGraph,
    operation: Operation,
    tensor: Tensor,
    values: Array,
    axes: Sequence[int],
    extents: Sequence[Extent],
) -> Array:
    """Return a constant for the new size. `axes` are a height and width, or the joined levels."""
    levels = None
    if len(axes) == 1:
        levels = find_levels(resized, extents[axes[0]])
    elif len(axes) == 2:
        levels = [Level(extents[axes[0]], extents[axes[1]])]
    if not levels or not tensor.is_real or any(level.anchors_per_cell > 1 for level in levels):
        refuse(operation, f"its constant '{tensor.name}' has a value for each old position")

    last_axes = range(-len(axes), 0)
    moved = np.moveaxis(values, axes, last_axes)
    outer_shape = moved.shape[: -len(axes)]
    ends = np.cumsum([level.old_size for level in levels])
    if tensor.quantization:
        rounding = float(tensor.quantization.scale.max())
    else:  # The file may have been dequantized from 8 bits.
        rounding = float(np.ptp(np.append(values, 0))) / 255
    alternates = bool(outer_shape) and outer_shape[-1] in _COORDINATE_COUNTS
    rows = []
    for position, row in enumerate(moved.reshape(-1, ends[-1])):
        is_y = alternates and position % 2 == 1
        planes = [
            _resize_plane(part, level, is_y, rounding)
            for part, level in zip(np.split(row, ends[:-1]), levels, strict=True)
        ]
        if any(plane is None for plane in planes):
            refuse(operation, f"its constant '{tensor.name}' is not a regular grid")
        rows.append(np.concatenate([plane for plane in planes if plane is not None]))
    grid = np.reshape(rows, (*outer_shape, *(extents[axis].new for axis in axes)))
    return np.moveaxis(grid, last_axes, axes)


def _resize_plane(values: Array, level: Level, is_y: bool, rounding: float) -> Array | None:
    """Continue one level's values over its new cells, or return None if they are not linear.

    Values in pixels or in cells stay as they are. Those in fractions of the image are rescaled.
    """
    old = _list_cells(level.rows.old, level.columns.old)
    offset, y_slope, x_slope = plane = np.linalg.lstsq(old, values, rcond=None)[0]
    if np.abs(old @ plane - values).max() > rounding + 1e-3 * np.abs(values).max():
        return None
    step = offset  # A constant is a stride, and a slope is the step from one cell to the next.
    if np.ptp(values) > rounding:
        is_y = abs(y_slope) > abs(x_slope)
        step = y_slope if is_y else x_slope
    cells = level.rows if is_y else level.columns
    is_fraction = math.isclose(step * cells.old, 1, rel_tol=_UNIT_TOLERANCE) and cells.old > 1
    factor = cells.old / cells.new if is_fraction else 1
    return np.asarray(_list_cells(level.rows.new, level.columns.new) @ plane * factor)


def _list_cells(rows: int, columns: int) -> Array:
    """Return (1, row, column) for each cell."""
    return np.column_stack([np.ones(rows * columns), np.argwhere(np.ones((rows, columns)))])


def _follow_normalizer(
    resized: ResizedGraph, operation: Operation, slot: int, values: Array
) -> None:
    """Update a constant that divides coordinates by the input's size, or multiplies them by it."""
    height, width = resized.size
    shape = resized.old_shapes[operation.outputs[0]]
    axes = [axis for axis, size in enumerate(shape) if size in _COORDINATE_COUNTS]
    sizes = np.array([width.old, width.new], float).reshape(2, *[1] * len(shape))
    if axes and height != width:
        per_coordinate = np.resize([width, height], (shape[axes[-1]], 2)).T
        sizes = per_coordinate.reshape(2, -1, *[1] * (len(shape) - 1 - axes[-1])).astype(float)
    multipliers, divisors = sizes, 1 / sizes  # Each has the old value, and then the new one.
    for old, new in multipliers, divisors:
        if np.allclose(values, old, rtol=_NORMALIZER_TOLERANCE, atol=0):
            if height != width and not axes:
                refuse(operation, "it scales x and y alike, so the input must stay square")
            resized.set_constant(operation, slot, values * new / old)
