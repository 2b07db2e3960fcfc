"""Bias and clamp, which is every kind of ReLU and also a quantized tensor's range."""

import math

import numpy as np

from .arrays import BLOCK, Array, blocks


def clamp(x: Array, y: Array, low: float, high: float, step: float) -> None:
    """Rounds to multiples of `step`, unless it is 0, and limits to [low, high]. NaN stays NaN."""
    if step:
        np.multiply(x, 1 / step, out=y)
        np.rint(y, out=y)
        x = np.multiply(y, step, out=y)
    x.clip(low, high, out=y)


def bias_and_clamp(y: Array, bias: Array | None, low: float, high: float) -> None:
    if bias is not None:
        y += bias
    if low > -math.inf or high < math.inf:
        y.clip(low, high, out=y)


def clamp_gradient(
    dy: Array, y: Array, dx: Array, dbias: Array | None, low: float, high: float
) -> None:
    """Passes `dy` (M, C) where `low < y < high`, and adds the result's column sums to `dbias`."""
    for rows in blocks(len(y), max(1, 4 * BLOCK // y.shape[1])):
        inside = y[rows] > low
        if high < math.inf:
            inside &= y[rows] < high
        np.multiply(dy[rows], inside, out=dx[rows])
    if dbias is not None:
        bias_gradient(dx, dbias)


def bias_gradient(dy: Array, dbias: Array) -> None:
    """Adds the column sums of `dy` (M, C). BLAS does this several times faster than `sum`."""
    dbias += np.ones(len(dy), dy.dtype) @ dy
