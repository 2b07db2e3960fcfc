"""Operators that rebuild each axis from weighted picks of the old one."""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from ...kernels.arrays import Array
from ...kernels.resample import AxisMap
from ..ir import show
from .base import Call, Op, Scale, Spec, op
from .site import Site


class Resampling(Op):
    shifted_axes: Collection[int] = ()  # Rebuilt even if their length stays.

    def resample(self, site: Site, shape: tuple[int, ...]) -> None:
        x = site.value(0)
        self.before = x.shape
        self.outputs = [Spec(shape, x.dtype)]

    def axis_map(self, axis: int, before: int, after: int) -> AxisMap:
        raise NotImplementedError

    @cached_property
    def maps(self) -> list[tuple[int, AxisMap]]:
        """Made on first use, after the sizes have passed the limits."""
        sizes = enumerate(zip(self.before, self.outputs[0].shape, strict=True))
        return [
            (axis + 1, self.axis_map(axis, old, new))
            for axis, (old, new) in sizes
            if old != new or axis in self.shifted_axes
        ]

    def forward(self, c: Call) -> None:
        array = c.x
        for axis, picks in reversed(self.maps):
            array = picks.apply(array, axis)
        c.y[...] = array

    def backward(self, c: Call) -> None:
        array = c.dy
        for axis, picks in self.maps:
            array = picks.transpose(array, axis)
        c.dx[...] = array


@op("MIRROR_PAD", "MirrorPad", static=[1], scale=Scale.KEPT)
class MirrorPad(Resampling):
    def __init__(self, site: Site) -> None:
        shape = site.value(0).shape
        self.reflects = site.choice("mode", "REFLECT", "SYMMETRIC") == "REFLECT"
        self.amounts = site.pairs(1, "paddings", len(shape))
        sides = list(zip(shape, self.amounts, strict=True))
        if any(max(pair) > size - self.reflects for size, pair in sides):
            site.reject(1, "paddings", f"the input {show(shape)} is too small to mirror that far")
        self.resample(site, tuple(size + sum(pair) for size, pair in sides))

    def axis_map(self, axis: int, before: int, after: int) -> AxisMap:
        cells, amounts = np.arange(before), self.amounts[axis]
        return AxisMap(before, np.pad(cells, amounts, "reflect" if self.reflects else "symmetric"))


class Resize(Resampling):
    kinds = "fiub"

    def __init__(self, site: Site) -> None:
        n, _, _, c = site.value(0, kinds=self.kinds, rank=4).shape
        self.align_corners = site.flag("align_corners")
        self.half_pixel = site.flag("half_pixel_centers")
        self.resample(site, (n, *site.ints(1, "size", 2, least=1), c))

    def centres(self, before: int, after: int) -> Array:
        """In float32 like the runtimes, since rounding decides which cell is nearest."""
        corners = self.align_corners and after > 1
        scale = np.float32(before - corners) / np.float32(after - corners)
        return (np.arange(after, dtype=np.float32) + np.float32(0.5 * self.half_pixel)) * scale


@op("RESIZE_BILINEAR", "ResizeBilinear", static=[1], scale=Scale.KEPT)
class ResizeBilinear(Resize):
    kinds = "f"

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        # Only XNNPACK takes both options, and it heeds the corners.
        self.half_pixel &= not self.align_corners

    def axis_map(self, axis: int, before: int, after: int) -> AxisMap:
        position = self.centres(before, after) - np.float32(0.5 * self.half_pixel)
        lower = np.floor(position)
        cells = np.stack([lower, lower + 1]).clip(0, before - 1).astype(np.intp)
        return AxisMap(before, cells, np.stack([1 - (position - lower), position - lower]))


@op("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor", static=[1], scale=Scale.KEPT)
class ResizeNearestNeighbor(Resize):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        if self.align_corners and self.half_pixel:  # Half a cell is added, and then rounded up.
            self.shifted_axes = (1, 2)

    def axis_map(self, axis: int, before: int, after: int) -> AxisMap:
        cells = np.floor(self.centres(before, after).astype(np.float64) + 0.5 * self.align_corners)
        return AxisMap(before, cells.clip(0, before - 1).astype(np.intp))
