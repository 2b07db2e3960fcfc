"""Resize rules: how each operator follows a new size of the model's input.

Converters bake the old size into shapes, pooling windows and constants. An operator's rule rewrites
those, and the operator then infers its new output shape. Most operators need no rule.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn

import numpy as np

from ...errors import ModelError
from ...kernels.arrays import Array, Shape
from ..ir import Graph, Operation, format_shape
from .base import op_label

IMAGE_AXES = (1, 2)  # The height and width of an NHWC tensor.


class Extent(NamedTuple):
    """The old and the new length of an axis, or of one of the axes that were flattened into it."""

    old: int
    new: int


class ResizedGraph:
    """A graph whose operators are following a new input size, one at a time in execution order."""

    def __init__(self, graph: Graph, old_shapes: Mapping[int, Shape], size: Sequence[Extent]):
        self.graph = graph  # The original.
        self.old_shapes = old_shapes
        self.new_shapes = dict(old_shapes)
        self.size = size  # The input's height and width.
        # The edits, by operator index and slot. Constants are in real values.
        self.constants: dict[tuple[int, int], Array] = {}
        self.options: dict[int, Mapping[str, object]] = {}
        # For the height and for the width, the new size of feature maps by their old size.
        self.feature_sizes = [{extent.old: extent.new} for extent in size]
        self.factors: dict[Extent, Sequence[Extent]] = {}  # Of the axes that a Reshape has merged.
        self.pieces: dict[Extent, Sequence[Extent]] = {}  # Of the axes that a Concat has joined.
        self.coordinates: set[int] = set()  # The tensors that are computed from a grid of anchors.

    def get_extents(self, index: int) -> list[Extent]:
        return list(map(Extent, self.old_shapes[index], self.new_shapes[index]))

    def list_changed_axes(self, index: int) -> list[int]:
        return [axis for axis, (old, new) in enumerate(self.get_extents(index)) if old != new]

    def read_ints(self, operation: Operation, slot: int) -> Array:
        """Return a copy of a static input's values."""
        data = self.graph.tensors[operation.inputs[slot]].data
        if data is None:
            refuse(operation, "its arguments are computed while the model runs")
        return np.array(data)

    def set_constant(self, operation: Operation, slot: int, values: np.typing.ArrayLike) -> None:
        self.constants[operation.index, slot] = np.asarray(values)

    def set_options(self, operation: Operation, **options: object) -> None:
        self.options[operation.index] = {**self.options.get(operation.index, {}), **options}

    def with_new_options(self, operation: Operation) -> Operation:
        if operation.index not in self.options:
            return operation
        return replace(operation, options={**operation.options, **self.options[operation.index]})

    def record_feature_size(self, index: int) -> None:
        """Remember an NHWC tensor's size, so that upsampling can return to it."""
        extents = self.get_extents(index)
        for sizes, axis in zip(self.feature_sizes, IMAGE_AXES, strict=True):
            sizes.setdefault(*extents[axis])


def refuse(operation: Operation, reason: str) -> NoReturn:
    raise ModelError(f"{op_label(operation)}: {reason}")


def require_same_axes(
    resized: ResizedGraph, operation: Operation, axes: Sequence[int] | None = None
) -> None:
    """Refuse a change to these axes of the first input, or to any, as the results depend on it."""
    source = operation.inputs[0]
    rank = len(resized.old_shapes[source])
    changed = set(resized.list_changed_axes(source))
    if changed.intersection(range(rank) if axes is None else (axis % rank for axis in axes)):
        refuse(operation, f"it is made for the shape {format_shape(resized.old_shapes[source])}")


def require_visible_change(operation: Operation, extent: Extent, parts: Sequence[Extent]) -> None:
    """Refuse an axis whose parts change while its length does not, as later rules would miss it."""
    if extent.old == extent.new and any(old != new for old, new in parts):
        refuse(operation, f"it would hold the same {extent.old} positions in another layout")


def grow_slice(operation: Operation, extent: Extent, start: int, end: int) -> int:
    """Return the new end of a slice, which keeps the margin that it cuts off."""
    if extent.old != extent.new and 2 * (end - start) <= extent.old:
        refuse(operation, f"it takes {end - start} of {extent.old} positions")
    return end + extent.new - extent.old


def follow_reshape(resized: ResizedGraph, operation: Operation) -> Shape:
    """Return a Reshape's new output shape, by dealing the input's axes out to the output's."""
    remaining = [
        factor
        for extent in resized.get_extents(operation.inputs[0])
        for factor in resized.factors.get(extent, [extent])
        if factor != (1, 1)
    ]
    axes: list[list[Extent]] = []
    for size in resized.old_shapes[operation.outputs[0]]:
        factors: list[Extent] = []
        while (missing := size // math.prod(factor.old for factor in factors)) > 1:
            factor = remaining.pop(0)
            if missing % factor.old:
                factor, rest = _split_extent(operation, factor, math.gcd(missing, factor.old))
                remaining.insert(0, rest)
            factors.append(factor)
        axes.append(factors)
    if remaining:
        refuse(operation, "it drops an axis of length 1 that is longer at the new size")
    shape = []
    for factors in axes:
        extent = Extent(math.prod(f.old for f in factors), math.prod(f.new for f in factors))
        require_visible_change(operation, extent, factors)
        if len(factors) > 1 and extent.old != extent.new:
            resized.factors[extent] = factors
        shape.append(extent.new)
    return tuple(shape)


def _split_extent(operation: Operation, extent: Extent, outer: int) -> tuple[Extent, Extent]:
    """Split an axis in two. The inner part, such as a block of pixels, keeps its length."""
    inner = extent.old // outer
    if outer == 1 or extent.new % inner:
        refuse(operation, f"it divides an axis of {extent.old}, which would have {extent.new}")
    return Extent(outer, extent.new // inner), Extent(inner, inner)
