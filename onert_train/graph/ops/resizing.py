"""Image resizing and mirror padding, as a sparse linear map along each axis.

Axis 0 of each array in a `Call` is the lane: one inference of the model. An `AxisMap` holds, for
each output position along one axis, the input indices that it reads and their weights.
"""

from collections.abc import Collection
from functools import cached_property
from typing import Literal

import numpy as np

from ...kernels.arrays import Array
from ...kernels.resample import AxisMap
from ..intervals import keep_interval
from ..ir import Operation, format_shape
from .base import Call, Op, ScaleConstraint, TensorSpec, op
from .channels import pass_last_axis, trace_extension
from .resizing_rules import IMAGE_AXES, ResizedGraph
from .site import Site


class Resampling(Op):
    """A base class for operators that resample each axis separately.

    A subclass calls `configure` in its constructor, and implements `axis_map`.
    """

    shifted_axes: Collection[int] = ()  # Axes to resample even if their length is unchanged.

    def configure(self, site: Site, shape: tuple[int, ...]) -> None:
        """Set an output of this shape."""
        x = site.value(0)
        self.input_shape = x.shape
        self.outputs = [TensorSpec(shape, x.dtype)]

    def axis_map(self, axis: int, input_size: int, output_size: int) -> AxisMap:
        """Return the input indices and weights of each output element along `axis`."""
        raise NotImplementedError

    @cached_property
    def maps(self) -> list[tuple[int, AxisMap]]:
        """The map of each axis that changes. It is lazy so that size limits are checked first."""
        sizes = enumerate(zip(self.input_shape, self.outputs[0].shape, strict=True))
        return [
            (axis + 1, self.axis_map(axis, old, new))
            for axis, (old, new) in sizes
            if old != new or axis in self.shifted_axes
        ]

    def forward(self, call: Call) -> None:
        array = call.x
        for axis, axis_map in reversed(self.maps):
            array = axis_map.apply(array, axis)
        call.y[...] = array

    def backward(self, call: Call) -> None:
        array = call.dy
        for axis, axis_map in self.maps:
            array = axis_map.transpose(array, axis)
        call.dx[...] = array


@op("MIRROR_PAD", "MirrorPad", static=[1], scale=ScaleConstraint.SAME, channels=trace_extension)
class MirrorPad(Resampling):
    """Pads by mirroring. REFLECT does not repeat the edge element, and SYMMETRIC does."""

    def __init__(self, site: Site) -> None:
        shape = site.value(0).shape
        self.reflects = site.enum_option("mode", "REFLECT", "SYMMETRIC") == "REFLECT"
        self.amounts = site.static_pairs(1, "paddings", len(shape))
        sides = list(zip(shape, self.amounts, strict=True))
        skipped = 1 if self.reflects else 0
        if any(max(pair) > size - skipped for size, pair in sides):
            site.reject(
                1, "paddings", f"the input {format_shape(shape)} is too small to mirror that far"
            )
        self.configure(site, tuple(size + sum(pair) for size, pair in sides))

    def axis_map(self, axis: int, input_size: int, output_size: int) -> AxisMap:
        mode: Literal["reflect", "symmetric"] = "reflect" if self.reflects else "symmetric"
        return AxisMap(input_size, np.pad(np.arange(input_size), self.amounts[axis], mode))


class Resize(Resampling):
    """A base class for resizing NHWC images to the static size in input 1."""

    kinds = "fiub"

    def __init__(self, site: Site) -> None:
        batch, _, _, channels = site.value(0, kinds=self.kinds, rank=4).shape
        self.align_corners = site.bool_option("align_corners")
        self.half_pixel = site.bool_option("half_pixel_centers")
        self.configure(site, (batch, *site.static_ints(1, "size", 2, minimum=1), channels))

    @property
    def pixel_offset(self) -> np.float32:
        """The distance from a pixel's index to its centre."""
        return np.float32(0.5 if self.half_pixel else 0)

    def source_positions(self, input_size: int, output_size: int) -> Array:
        """Return the position in the input of each output pixel.

        This uses float32 like the runtimes, because rounding decides which pixel is nearest.
        """
        if self.align_corners and output_size > 1:
            scale = np.float32(input_size - 1) / np.float32(output_size - 1)
        else:
            scale = np.float32(input_size) / np.float32(output_size)
        return (np.arange(output_size, dtype=np.float32) + self.pixel_offset) * scale


def _follow_size(resized: ResizedGraph, operation: Operation) -> None:
    """Resize to the new size of the feature map that had the old size, or else as much."""
    size = resized.read_ints(operation, 1)
    extents = resized.get_extents(operation.inputs[0])
    for position, axis in enumerate(IMAGE_AXES):
        old, new = extents[axis]
        if size[position] == old:
            size[position] = new
        else:
            scaled = max(1, round(size[position] * new / old))
            size[position] = resized.feature_sizes[position].get(size[position], scaled)
    resized.set_constant(operation, 1, size)


@op(
    "RESIZE_BILINEAR",
    "ResizeBilinear",
    static=[1],
    channels=pass_last_axis,
    resize=_follow_size,
    scale=ScaleConstraint.SAME,
    interval=keep_interval,
)
class ResizeBilinear(Resize):
    """Resizes by interpolating between the two nearest pixels along each axis."""

    kinds = "f"

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        if self.align_corners:  # Only XNNPACK accepts both options; it ignores half_pixel_centers.
            self.half_pixel = False

    def axis_map(self, axis: int, input_size: int, output_size: int) -> AxisMap:
        position = self.source_positions(input_size, output_size) - self.pixel_offset
        lower = np.floor(position)
        indices = np.stack([lower, lower + 1]).clip(0, input_size - 1).astype(np.intp)
        return AxisMap(input_size, indices, np.stack([1 - (position - lower), position - lower]))


@op(
    "RESIZE_NEAREST_NEIGHBOR",
    "ResizeNearestNeighbor",
    static=[1],
    channels=pass_last_axis,
    resize=_follow_size,
    scale=ScaleConstraint.SAME,
    interval=keep_interval,
)
class ResizeNearestNeighbor(Resize):
    """Resizes by copying the nearest pixel."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        if self.align_corners and self.half_pixel:  # Half a pixel is added and then rounded up.
            self.shifted_axes = (1, 2)
        _, height, width, _ = self.input_shape
        # The usual case of a feature pyramid needs only the backend's copies and additions.
        self.is_doubling = self.recordable = (
            self.outputs[0].shape[1:3] == (2 * height, 2 * width)
            and self.outputs[0].dtype.kind == "f"
            and not self.align_corners
        )

    def _split_pixels(self, array: Array) -> Array:
        """Return a view of the output as (input rows, 2, input columns, 2, channels)."""
        return array.reshape(-1, 2, self.input_shape[2], 2, self.input_shape[3])

    def forward(self, call: Call) -> None:
        if not self.is_doubling:
            super().forward(call)
            return
        x = call.x.reshape(-1, 1, self.input_shape[2], 1, self.input_shape[3])
        call.backend.copy(x, self._split_pixels(call.y))

    def backward(self, call: Call) -> None:
        if not self.is_doubling:
            super().backward(call)
            return
        dy = self._split_pixels(call.dy)
        dx = call.dx.reshape(-1, *self.input_shape[2:])
        call.backend.add(dy[:, 0, :, 0], dy[:, 0, :, 1], dx)
        call.backend.add(dx, dy[:, 1, :, 0], dx)
        call.backend.add(dx, dy[:, 1, :, 1], dx)

    def axis_map(self, axis: int, input_size: int, output_size: int) -> AxisMap:
        positions = self.source_positions(input_size, output_size).astype(np.float64)
        indices = np.floor(positions + 0.5 if self.align_corners else positions)
        return AxisMap(input_size, indices.clip(0, input_size - 1).astype(np.intp))
