"""Pools."""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from ...kernels.arrays import Array, scratch
from ...kernels.finish import PLAIN
from ...kernels.reduce import sum_to
from .base import OUTPUT, Call, Op, Scale, Spec, op
from .site import Site
from .windows import images, slide


class Pool(Op):
    def __init__(self, site: Site) -> None:
        x = site.floats(0, rank=4)
        self.image = x.shape[1:3]
        cells = site.positive("filter_h"), site.positive("filter_w")
        self.window, size = slide(site, self.image, cells)
        self.outputs = [Spec((x.shape[0], *size, x.shape[3]), x.dtype)]


@op("MAX_POOL_2D", "MaxPool2D", scale=Scale.KEPT)
class MaxPool2D(Pool):
    binds, finishes = True, 0

    def forward(self, c: Call) -> None:
        c.backend.max_pool(images(c.x), images(c.y), self.window)

    def reads(self, slot: int) -> Collection[int]:
        return (0, OUTPUT)

    def backward(self, c: Call) -> None:
        x, y, dy, dx = map(images, (c.x, c.y, c.dy, c.dx))
        c.backend.max_pool_gradient(x, y, dy, dx, self.window, c.finish)


@op("AVERAGE_POOL_2D", "AvgPool2D", scale=Scale.KEPT)
class AveragePool2D(Pool):
    """Divides by the cells inside the image. A Pad that a pass folds in still counts as image."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.counted, self.codes = self.window, site.ranges.get(0)
        self.numpy_per_lane = 4 * site.floats(0).size // 3  # A padded copy.
        site.require(min(self.image) > 0, "a window lies wholly in the padding")

    @cached_property
    def _shares(self) -> Array:
        """One over each window's cell count, as (OH, OW, 1)."""
        window, (shape, dtype) = self.counted, self.outputs[0]
        top = np.arange(shape[1]) * window.stride_h - window.top
        left = np.arange(shape[2]) * window.stride_w - window.left
        rows = np.minimum(top + window.height, self.image[0]) - np.maximum(top, 0)
        columns = np.minimum(left + window.width, self.image[1]) - np.maximum(left, 0)
        return np.asarray(1 / np.outer(rows, columns)[..., None], dtype)

    @cached_property
    def _ones(self) -> Array:
        shape, dtype = self.outputs[0]
        return np.ones((*self.window[:2], shape[3]), dtype)

    def _is_global(self, x: Array) -> bool:
        return (
            self.window[:2] == x.shape[2:4] and self._shares.size == 1 and not any(self.window[6:])
        )

    def average(self, c: Call, x: Array) -> None:
        if self._is_global(x):
            sum_to(x, c.y)
        else:
            x, y = images(x), images(c.y)
            c.backend.depthwise(x, self._ones, y, self.window, PLAIN)
        c.backend.multiply(c.y, self._shares[None, None], c.y)

    def spread(self, c: Call, dy: Array) -> None:
        shared = scratch("outputs", dy.shape, dy.dtype)
        c.backend.multiply(dy, self._shares[None, None], shared)
        if self._is_global(c.dx):
            c.backend.copy(shared, c.dx)
        else:
            dy, dx = images(shared), images(c.dx)
            c.backend.depthwise_gradients(None, self._ones, dy, dx, None, None, self.window, PLAIN)

    def forward(self, c: Call) -> None:
        self.average(c, c.x)
        if self.codes and self.codes.step:
            # Ties are common here, and integer kernels round them away from the code 0.
            nudge = self._shares * (self.codes.step / 4)
            c.y += np.copysign(nudge, c.y - self.codes.origin)

    def backward(self, c: Call) -> None:
        self.spread(c, c.dy)


@op("L2_POOL_2D", "L2Pool2D")
class L2Pool2D(AveragePool2D):
    def forward(self, c: Call) -> None:
        self.average(c, np.square(c.x))
        np.sqrt(c.y, out=c.y)

    def reads(self, slot: int) -> Collection[int]:
        return (0, OUTPUT)

    def backward(self, c: Call) -> None:
        # y = sqrt(mean(x^2)), so dy/dx = x / (cells * y); an all-zero window passes nothing.
        self.spread(c, np.divide(c.dy, c.y, out=np.zeros_like(c.y), where=c.y > 0))
        c.dx *= c.x
