"""Max pooling of images (N, H, W, C). Average pooling is a depthwise convolution with ones."""

import numpy as np

from .arrays import Array, scratch
from .epilogue import Epilogue, apply_epilogue
from .window import Window, taps


def max_pool(x: Array, y: Array, window: Window) -> None:
    """Write the maximum of each window to `y`. Padding is ignored."""
    y.fill(-np.inf)
    for tap in taps(window, x.shape[1:3], y.shape[1:3]):
        maxima = y[tap.output]
        np.maximum(maxima, x[tap.input], out=maxima)


def max_pool_gradient(
    x: Array, y: Array, dy: Array, dx: Array, window: Window, epilogue: Epilogue
) -> None:
    """Write `dx`: each window's gradient goes to its first maximum in row-major order.

    The epilogue may only have a gate, which must be `x`: `dx` is then zeroed where `x` is at or
    beyond the epilogue's bounds. That fuses the gradient of a ReLU before the pooling.
    """
    dx.fill(0)
    unclaimed = scratch("unclaimed", dy.shape, dy.dtype)
    # A gradient only reaches inputs that equal the output, so gating by `y` is gating by `x`.
    apply_epilogue(dy, unclaimed, epilogue.map_arrays(lambda _: y))
    for tap in taps(window, x.shape[1:3], y.shape[1:3]):
        remaining = unclaimed[tap.output]
        claimed = scratch("product", remaining.shape, dy.dtype)
        np.multiply(remaining, x[tap.input] == y[tap.output], out=claimed)
        dx_pixels = dx[tap.input]
        dx_pixels += claimed
        remaining -= claimed
