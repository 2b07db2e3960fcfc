"""Max pooling of (N, H, W, C). Average pooling is a depthwise convolution with ones."""

import numpy as np

from .arrays import Array, scratch
from .finish import Finish, finish
from .window import Window, taps


def max_pool(x: Array, y: Array, window: Window) -> None:
    y.fill(-np.inf)
    for tap in taps(window, x.shape[1:3], y.shape[1:3]):
        cells = y[tap.target]
        np.maximum(cells, x[tap.source], out=cells)


def max_pool_gradient(
    x: Array, y: Array, dy: Array, dx: Array, window: Window, how: Finish
) -> None:
    """Each window's gradient goes to its first maximum in row-major order. A gate must be `x`."""
    dx.fill(0)
    unclaimed = scratch("unclaimed", dy.shape, dy.dtype)
    finish(dy, unclaimed, how.viewed(lambda x: y))
    for tap in taps(window, x.shape[1:3], y.shape[1:3]):
        rest, cells = unclaimed[tap.target], dx[tap.source]
        claimed = scratch("product", rest.shape, dy.dtype)
        np.multiply(rest, x[tap.source] == y[tap.target], out=claimed)
        cells += claimed
        rest -= claimed
