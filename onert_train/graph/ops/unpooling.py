"""MediaPipe's custom operators for max pooling with argmax, and for max unpooling.

An argmax index counts row by row within its window. It is stored as a float, plus 0.1.

Axis 0 of each array in a `Call` is the lane: one inference of the model. `as_nhwc` merges it with
the batch axis.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from ...kernels.arrays import Array, Shape
from ...kernels.window import Window
from ..ir import format_shape
from .base import OUTPUT, ActivationFusion, Call, Op, TensorSpec, custom
from .site import Site
from .windows import as_nhwc, sliding_window

_STRUCT_OPTIONS = ("padding", "stride_w", "stride_h", "filter_w", "filter_h", "activation")
_MAX_WINDOW_SIZE = 1024
_INDEX_OFFSET = 0.1


class _ArgmaxWindowOp(Op):
    """A base class that loops over the positions within a pooling window."""

    window: Window

    def configure(self, site: Site, image: Shape) -> Shape:
        """Set the window for images of this size, and return the pooled size."""
        window_size = site.positive_option("filter_h"), site.positive_option("filter_w")
        site.require_supported(
            window_size[0] * window_size[1] <= _MAX_WINDOW_SIZE,
            f"a window of {format_shape(window_size)}",
        )
        self.window, size = sliding_window(site, image, window_size)
        return size

    def window_positions(
        self, unpooled: Array, pooled: Array
    ) -> Iterator[tuple[int, Array, tuple[slice, ...]]]:
        """Yield (index, pixels, windows) for each position within the window.

        `pixels` views that position of each window in the `unpooled` images. `windows` indexes
        the `pooled` images, and leaves out the windows for which the position is in the padding.
        """
        window = self.window
        for index, position in enumerate(np.ndindex(window.height, window.width)):
            inside, windows = [slice(None)], [slice(None)]
            for axis, offset, stride in (
                (1, position[0] - window.top, window.stride_h),
                (2, position[1] - window.left, window.stride_w),
            ):
                # Windows `first` to `stop` have this position inside the image.
                first = max(0, -(offset // stride))
                stop = max(
                    first, min(pooled.shape[axis], -((offset - unpooled.shape[axis]) // stride))
                )
                start = offset + first * stride
                inside.append(slice(start, start + (stop - first) * stride, stride))
                windows.append(slice(first, stop))
            yield index, unpooled[tuple(inside)], tuple(windows)


class MaxPoolWithArgmax(_ArgmaxWindowOp):
    """Outputs the maximum of each window and its index there."""

    def __init__(self, site: Site) -> None:
        x = site.float_input(0, rank=4)
        site.require_supported(
            site.options.get("activation", "NONE") == "NONE", "a fused activation"
        )
        size = self.configure(site, x.shape[1:3])
        self.outputs = [TensorSpec((x.shape[0], *size, x.shape[3]), x.dtype)] * 2

    def forward(self, call: Call) -> None:
        y, argmax = map(as_nhwc, call.outputs)
        y[...] = -np.inf
        argmax[...] = _INDEX_OFFSET
        for index, pixels, windows in self.window_positions(as_nhwc(call.x), y):
            np.copyto(argmax[windows], index + _INDEX_OFFSET, where=pixels > y[windows])
            np.maximum(y[windows], pixels, out=y[windows])

    def reads(self, slot: int) -> Collection[int]:
        """Keep the outputs for `backward`, which needs the argmax in the second one."""
        return (OUTPUT,)

    def backward(self, call: Call) -> None:
        call.dx.fill(0)
        if call.dys[0] is None:
            return
        argmax = as_nhwc(call.outputs[1]).astype(np.int32)
        for index, pixels, windows in self.window_positions(as_nhwc(call.dx), argmax):
            pixels += as_nhwc(call.dy)[windows] * (argmax[windows] == index)


class MaxUnpool(_ArgmaxWindowOp):
    """Writes each value at its argmax index in an image of zeros.

    Where windows overlap, the last window wins. It is the one with the lowest index at that pixel.
    """

    def __init__(self, site: Site) -> None:
        x, argmax = site.float_input(0, rank=4), site.float_input(1, "indices", rank=4)
        site.require(
            x.shape == argmax.shape,
            f"{format_shape(x.shape)} and {format_shape(argmax.shape)} differ",
        )
        image = (
            x.shape[1] * site.positive_option("filter_h"),
            x.shape[2] * site.positive_option("filter_w"),
        )
        self.configure(site, image)
        strides = site.positive_option("stride_h"), site.positive_option("stride_w")
        sides = zip(x.shape[1:3], strides, self.window[:2], image, strict=True)
        top, left = (
            max(0, (n - 1) * stride + extent - size) // 2 for n, stride, extent, size in sides
        )
        self.window = Window(*self.window[:2], *strides, 1, 1, top, left)
        self.outputs = [TensorSpec((x.shape[0], *image, x.shape[3]), x.dtype)]

    @staticmethod
    def _broadcast_images(array: Array, lanes: int) -> Array:
        """Return the array as images, broadcast to this many lanes."""
        return as_nhwc(np.broadcast_to(array, (lanes, *array.shape[1:])))

    def forward(self, call: Call) -> None:
        call.y.fill(0)
        x, argmax = (
            self._broadcast_images(array, len(call.y))
            for array in (call.x, call.inputs[1].astype(np.int32))
        )
        for index, pixels, windows in reversed(list(self.window_positions(as_nhwc(call.y), x))):
            np.copyto(pixels, x[windows], where=argmax[windows] == index)

    def reads(self, slot: int) -> Collection[int]:
        """Keep the argmax indices for `backward`."""
        return (1,)

    def backward(self, call: Call) -> None:
        call.dx.fill(0)
        if call.slot != 0:  # The indices have no gradient.
            return
        dx = as_nhwc(call.dx)
        argmax = self._broadcast_images(call.inputs[1].astype(np.int32), len(call.dy))
        for index, pixels, windows in self.window_positions(as_nhwc(call.dy).copy(), dx):
            is_argmax = argmax[windows] == index
            np.copyto(dx[windows], pixels, where=is_argmax)
            pixels[is_argmax] = 0  # Windows that were overwritten here get nothing.


custom("MaxPoolingWithArgmax2D", MaxPoolWithArgmax, struct=_STRUCT_OPTIONS)
custom("MaxUnpooling2D", MaxUnpool, struct=_STRUCT_OPTIONS, fusing=ActivationFusion.NEVER)
