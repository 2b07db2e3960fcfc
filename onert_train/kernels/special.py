"""Functions that NumPy lacks, in forms that do not overflow."""

import math

import numpy as np

from .arrays import Array, blockwise

_exact_erf = np.vectorize(math.erf, otypes=[np.float64])


def logistic(x: Array) -> Array:
    """Exact in both tails; the overflow of `exp` to infinity gives the right 0."""
    result: Array = 1 / (1 + np.exp(-x))
    return result


def normal_cdf(x: Array) -> Array:
    """In float32, Abramowitz and Stegun's formula 26.2.17, whose error is below 7.5e-8."""
    if x.dtype == np.float64:
        exact: Array = 0.5 + 0.5 * _exact_erf(x / math.sqrt(2))
        return exact
    t = 1 / (1 + 0.2316419 * np.abs(x))
    series = 0.31938153 + t * (
        -0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))
    )
    result: Array = 0.5 + np.copysign(0.5 - normal_density(x) * t * series, x)
    return result


def normal_density(x: Array) -> Array:
    result: Array = np.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    return result


def gelu(x: Array, y: Array) -> None:
    blockwise(lambda x: x * normal_cdf(x), y, x)


def gelu_gradient(x: Array, dy: Array, dx: Array) -> None:
    blockwise(lambda x, dy: dy * (normal_cdf(x) + x * normal_density(x)), dx, x, dy)


def sum_last(x: Array) -> Array:
    """The sum over the last axis, which is kept. BLAS is much faster than `sum` on short rows."""
    result: Array = x.reshape(-1, x.shape[-1]) @ np.ones(x.shape[-1], x.dtype)
    return result.reshape(*x.shape[:-1], 1)


def softmax(x: Array, y: Array, beta: float = 1) -> None:
    """Over the last axis."""
    if beta != 1:
        x = np.multiply(x, beta, out=y)
    np.subtract(x, x.max(axis=-1, keepdims=True), out=y)
    np.exp(y, out=y)
    y /= sum_last(y)


def log_softmax(x: Array) -> Array:
    shifted = x - x.max(axis=-1, keepdims=True)
    result: Array = shifted - np.log(sum_last(np.exp(shifted)))
    return result
