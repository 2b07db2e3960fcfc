"""2D max, average and L2 pooling.

Axis 0 of each array in a `Call` is the lane: one run of the model file. So images are (lanes, N, H,
W, C), and `as_nhwc` merges the first two axes.
"""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from ...kernels.arrays import Array, scratch
from ...kernels.epilogue import NO_EPILOGUE
from ...kernels.reduce import sum_to
from ..intervals import keep_interval
from ..ir import Operation
from .base import OUTPUT, Call, Op, ScaleConstraint, TensorSpec, op
from .channels import pass_last_axis
from .resizing_rules import IMAGE_AXES, ResizedGraph
from .site import Site
from .windows import as_nhwc, sliding_window


class Pool(Op):
    """A base class that reads the pooling window from the options, and sets the output."""

    def __init__(self, site: Site) -> None:
        x = site.float_input(0, rank=4)
        self.image_size = x.shape[1:3]
        window_size = site.positive_option("filter_h"), site.positive_option("filter_w")
        self.window, size = sliding_window(site, self.image_size, window_size)
        self.outputs = [TensorSpec((x.shape[0], *size, x.shape[3]), x.dtype)]


def _resize_pool(resized: ResizedGraph, operation: Operation) -> None:
    """Let a global pooling, which leaves one cell, cover the new size."""
    if resized.old_shapes[operation.outputs[0]][1:3] != (1, 1):
        return
    extents = resized.get_extents(operation.inputs[0])
    for axis, side in zip(IMAGE_AXES, "hw", strict=True):
        resized.set_options(operation, **{f"filter_{side}": extents[axis].new, f"stride_{side}": 1})
    resized.set_options(operation, padding="VALID")


@op(
    "MAX_POOL_2D",
    "MaxPool2D",
    scale=ScaleConstraint.SAME,
    interval=keep_interval,
    channels=pass_last_axis,
    resize=_resize_pool,
)
class MaxPool2D(Pool):
    """Max pooling. The gradient goes to the first maximum of each window."""

    recordable = True
    epilogue_slot = 0  # `backward` can also apply the gradient of a ReLU before the pooling.

    def forward(self, call: Call) -> None:
        call.backend.max_pool(as_nhwc(call.x), as_nhwc(call.y), self.window)

    def reads(self, slot: int) -> Collection[int]:
        """Keep the input and the output, which `backward` compares to find the maxima."""
        return (0, OUTPUT)

    def backward(self, call: Call) -> None:
        x, y, dy, dx = map(as_nhwc, (call.x, call.y, call.dy, call.dx))
        call.backend.max_pool_gradient(x, y, dy, dx, self.window, call.epilogue)


@op(
    "AVERAGE_POOL_2D",
    "AvgPool2D",
    scale=ScaleConstraint.SAME,
    interval=keep_interval,
    channels=pass_last_axis,
    resize=_resize_pool,
)
class AveragePool2D(Pool):
    """Average pooling, which leaves padding out of the count.

    If a compiler pass folds a Pad into `window`, that padding still counts as part of the image.
    """

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.original_window = self.window  # Stays as it is when a Pad is folded in.
        self.input_range = site.ranges.get(0)  # None unless the input is quantized.
        self.numpy_per_lane = 4 * site.float_input(0).size // 3  # About one padded copy.
        site.require(min(self.image_size) > 0, "a window lies wholly in the padding")

    @cached_property
    def _inverse_counts(self) -> Array:
        """One over the number of image pixels in each window, as (OH, OW, 1)."""
        window = self.original_window
        shape, dtype = self.outputs[0]
        top = np.arange(shape[1]) * window.stride_h - window.top
        left = np.arange(shape[2]) * window.stride_w - window.left
        rows = np.minimum(top + window.height, self.image_size[0]) - np.maximum(top, 0)
        columns = np.minimum(left + window.width, self.image_size[1]) - np.maximum(left, 0)
        return np.asarray(1 / np.outer(rows, columns)[..., None], dtype)

    @cached_property
    def _ones(self) -> Array:
        """A depthwise filter of ones, which sums each window."""
        shape, dtype = self.outputs[0]
        return np.ones((*self.window[:2], shape[3]), dtype)

    def _is_global(self, x: Array) -> bool:
        """Return whether there is a single window, which covers exactly the image."""
        window = self.window
        covers_image = (window.height, window.width) == x.shape[2:4]
        return covers_image and self._inverse_counts.size == 1 and not (window.top or window.left)

    def average(self, call: Call, x: Array) -> None:
        """Write the mean of each window of `x` into `call.y`."""
        if self._is_global(x):
            sum_to(x, call.y)
        else:
            x, y = as_nhwc(x), as_nhwc(call.y)
            call.backend.depthwise(x, self._ones, y, self.window, NO_EPILOGUE)
        call.backend.multiply(call.y, self._inverse_counts[None, None], call.y)

    def average_gradient(self, call: Call, dy: Array) -> None:
        """Distribute each element of `dy` evenly over its window, into `call.dx`."""
        scaled = scratch("outputs", dy.shape, dy.dtype)
        call.backend.multiply(dy, self._inverse_counts[None, None], scaled)
        if self._is_global(call.dx):
            call.backend.copy(scaled, call.dx)
        else:
            dy, dx = as_nhwc(scaled), as_nhwc(call.dx)
            call.backend.depthwise_gradients(
                None, self._ones, dy, dx, None, None, self.window, NO_EPILOGUE
            )

    def forward(self, call: Call) -> None:
        self.average(call, call.x)
        if self.input_range and self.input_range.step:
            # A mean often lies halfway between two quantized values. Integer kernels round it away
            # from the stored integer 0 (`origin`), so nudge it that way before it is rounded.
            nudge = self._inverse_counts * (self.input_range.step / 4)
            call.y += np.copysign(nudge, call.y - self.input_range.origin)

    def backward(self, call: Call) -> None:
        self.average_gradient(call, call.dy)


@op("L2_POOL_2D", "L2Pool2D", channels=pass_last_axis, resize=_resize_pool)
class L2Pool2D(AveragePool2D):
    """Outputs the root mean square of each window."""

    def forward(self, call: Call) -> None:
        self.average(call, np.square(call.x))
        np.sqrt(call.y, out=call.y)

    def reads(self, slot: int) -> Collection[int]:
        """Keep the input and the output for `backward`."""
        return (0, OUTPUT)

    def backward(self, call: Call) -> None:
        # y = sqrt(mean(x^2)), so dy/dx = x / (count * y); an all-zero window passes nothing.
        self.average_gradient(
            call, np.divide(call.dy, call.y, out=np.zeros_like(call.y), where=call.y > 0)
        )
        call.dx *= call.x
