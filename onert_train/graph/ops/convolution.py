"""Convolutions."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ...kernels import convolution
from ...kernels.arrays import Array, blocks, scratch
from ...kernels.clamp import bias_and_clamp
from ...kernels.window import Window
from ..ir import OMITTED, Operation, Tensor, show
from .base import Call, Role, Scale, Version, define, op
from .linear import Layer, hybrid_since
from .site import Site
from .windows import images, slide


def _patch_scratch(window: Window, patch_size: int) -> int:
    return 0 if window == Window(1, 1) else patch_size * convolution.piece_pixels(patch_size)


class Conv2D(Layer):
    def __init__(self, site: Site) -> None:
        x, w = site.floats(0, rank=4), site.floats(1, "filter", rank=4)
        self.groups = x.shape[3] // max(1, w.shape[3])
        site.require(
            self.groups
            and self.groups * w.shape[3] == x.shape[3]
            and w.shape[0] % self.groups == 0,
            f"the input {show(x.shape)} does not fit a filter of {show(w.shape)}",
        )
        self.window, size = slide(site, x.shape[1:3], w.shape[1:3])
        self.scratch_elements = _patch_scratch(self.window, math.prod(w.shape[1:]))
        pixels = x.shape[0] * math.prod(size)
        self.lay_out(site, (x.shape[0], *size, w.shape[0]), 2 * pixels * w.size)

    def _by_group(self, name: str, array: Array, written: bool = False) -> Iterator[Array]:
        """Each group's channels as a contiguous array, which is copied in or back."""
        array = images(array)
        if self.groups == 1:
            yield array
            return
        for channels in blocks(array.shape[3], array.shape[3] // self.groups):
            group = array[..., channels]
            copy = scratch(name, group.shape, group.dtype)
            if not written:
                copy[...] = group
            yield copy
            if written:
                group[...] = copy

    def _filters(self, w: Array) -> Array:
        return w.reshape(self.groups, -1, *w.shape[2:])

    # The written side comes first in each `zip`, so that its last group is copied back.

    def apply(self, c: Call, bias: Array | None, low: float, high: float) -> None:
        biases = [None] * self.groups if bias is None else list(bias.reshape(self.groups, -1))
        ys, xs = self._by_group("outputs", c.y, written=True), self._by_group("inputs", c.x)
        for y, x, w, b in zip(ys, xs, self._filters(c.inputs[1]), biases, strict=True):
            convolution.convolve(c.backend, x, w, y, self.window, b, low, high)

    def backward(self, c: Call) -> None:
        dys = self._by_group("outputs", c.dy)
        if c.slot == 0:
            dxs = self._by_group("inputs", c.dx, written=True)
            for dx, dy, w in zip(dxs, dys, self._filters(c.inputs[1]), strict=True):
                convolution.input_gradient(c.backend, dy, w, dx, self.window)
        else:
            xs = self._by_group("inputs", c.x)
            for dw, x, dy in zip(self._filters(c.dx), xs, dys, strict=True):
                convolution.weight_gradient(c.backend, x, dy, dw, self.window)


_DEPTHWISE_ROLES = {1: Role.DEPTHWISE_FILTER, 2: Role.BIAS}


@op("DEPTHWISE_CONV_2D", "DepthwiseConv2D", roles=_DEPTHWISE_ROLES, scale=Scale.CLAMPING)
class DepthwiseConv2D(Layer):
    """With a multiplier, the input's channels are repeated so that one kernel serves."""

    channel_axis = 3  # Of the filter; the axis at its other end has length 1.

    def __init__(self, site: Site) -> None:
        x, w = site.floats(0, rank=4), site.floats(1, "filter", rank=4)
        channels = w.shape[self.channel_axis]
        self.multiplier, rest = divmod(channels, max(1, x.shape[3]))
        site.require(
            w.shape[3 - self.channel_axis] == 1 and self.multiplier and not rest,
            f"the input {show(x.shape)} does not fit a filter of {show(w.shape)}",
        )
        self.window, size = slide(site, x.shape[1:3], w.shape[1:3])
        self.scratch_elements = x.size * self.multiplier if self.multiplier > 1 else 0
        pixels = x.shape[0] * math.prod(size)
        self.lay_out(site, (x.shape[0], *size, channels), 2 * pixels * w.size)

    def _channels_last(self, w: Array) -> Array:
        """A view of the filter as (KH, KW, C)."""
        return w.swapaxes(self.channel_axis + 1, 4)[0, 0, ...]

    def _widened(self, x: Array, filled: bool = True) -> Array:
        x = images(x)
        if self.multiplier == 1:
            return x
        repeated = scratch("inputs", (*x.shape, self.multiplier), x.dtype)
        if filled:
            repeated[...] = x[..., None]
        return repeated.reshape(*x.shape[:3], -1)

    def apply(self, c: Call, bias: Array | None, low: float, high: float) -> None:
        x, w = self._widened(c.x), np.ascontiguousarray(self._channels_last(c.inputs[1]))
        c.backend.depthwise(x, w, images(c.y), self.window, bias, low, high)

    def backward(self, c: Call) -> None:
        dy = images(c.dy)
        if c.slot == 1:
            total = self._channels_last(c.dx)
            dw = np.ascontiguousarray(total)
            c.backend.depthwise_weight_gradient(self._widened(c.x), dy, dw, self.window)
            if dw is not total:
                total[...] = dw
            return
        dx = self._widened(c.dx, filled=False)
        w = np.ascontiguousarray(self._channels_last(c.inputs[1]))
        c.backend.depthwise_input_gradient(dy, w, dx, self.window)
        if self.multiplier > 1:
            dx.reshape(*c.dx.shape, self.multiplier).sum(axis=-1, out=c.dx)


class _GroupPerChannel(DepthwiseConv2D):
    """How Keras writes the depthwise layers of ConvNeXt."""

    channel_axis = 0


def _conv_2d(site: Site) -> Layer:
    channels, per_group = site.floats(0, rank=4).shape[3], site.floats(1, "filter", rank=4).shape[3]
    return _GroupPerChannel(site) if per_group == 1 < channels else Conv2D(site)


_ROLES = {1: Role.FILTER, 2: Role.BIAS}
define("CONV_2D", "Conv2D", _conv_2d, roles=_ROLES, scale=Scale.CLAMPING, version=hybrid_since(2))


def _transposed_version(operation: Operation, tensors: Sequence[Tensor]) -> Version:
    return Version() if operation.input(3) == OMITTED else Version(3, "2.3.0")


@op(
    "TRANSPOSE_CONV",
    "TransposeConv",
    static=[0],
    roles={1: Role.FILTER, 3: Role.BIAS},
    scale=Scale.FREE,
    version=_transposed_version,
    onert_takes_bias=False,
)
class TransposeConv(Layer):
    """The input gradient of a convolution from this output to this input, and the reverse."""

    data_slot, bias_slot = 2, 3

    def __init__(self, site: Site) -> None:
        x, w = site.floats(2, rank=4), site.floats(1, "filter", rank=4)
        shape = tuple(site.ints(0, "output shape", 4, least=1))
        site.require(
            x.shape[3] == w.shape[3],
            f"the input {show(x.shape)} does not fit a filter of {show(w.shape)}",
        )
        if (shape[0], shape[3]) != (x.shape[0], w.shape[0]):
            site.reject(0, "output shape", f"it must be [{x.shape[0]}, H, W, {w.shape[0]}]")
        window, _ = slide(site, shape[1:3], w.shape[1:3])
        stride_h, stride_w = site.positive("stride_h"), site.positive("stride_w")
        self.window = window._replace(stride_h=stride_h, stride_w=stride_w)
        site.require(
            (x.shape[1] - 1) * self.window.stride_h < shape[1] + w.shape[1]
            and (x.shape[2] - 1) * self.window.stride_w < shape[2] + w.shape[2],
            f"its strides spread the input {show(x.shape)} beyond the output {show(shape)}",
        )
        self.scratch_elements = _patch_scratch(self.window, w.size // max(1, w.shape[3]))
        self.lay_out(site, shape, 2 * math.prod(x.shape[:3]) * w.size)

    @staticmethod
    def _reversed(w: Array) -> Array:
        return np.ascontiguousarray(w[0].swapaxes(0, 3))

    def apply(self, c: Call, bias: Array | None, low: float, high: float) -> None:
        x, w = images(c.inputs[2]), self._reversed(c.inputs[1])
        convolution.input_gradient(c.backend, x, w, images(c.y), self.window)
        bias_and_clamp(c.y, bias, low, high)

    def backward(self, c: Call) -> None:
        dy = images(c.dy)
        if c.slot == 2:
            w = self._reversed(c.inputs[1])
            convolution.convolve(c.backend, dy, w, images(c.dx), self.window)
        else:
            dw = np.zeros_like(c.dx[0].swapaxes(0, 3), order="C")
            convolution.weight_gradient(c.backend, dy, images(c.inputs[2]), dw, self.window)
            c.dx += dw.swapaxes(0, 3)
