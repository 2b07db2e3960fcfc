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


def gelu(x: Array, dy: Array | None, out: Array) -> None:
    """With `dy`, the gradient."""
    if dy is None:
        blockwise(lambda x: x * normal_cdf(x), out, x)
    else:
        blockwise(lambda x, dy: dy * (normal_cdf(x) + x * normal_density(x)), out, x, dy)


def swish(x: Array, dy: Array | None, out: Array, factor: float, cubic: float) -> None:
    """`x * logistic(factor * x + cubic * x^3)`, which is SiLU and the approximations of GELU.

    With `dy`, the gradient.
    """

    def gate(x: Array) -> Array:
        return logistic(x * (factor + cubic * x * x) if cubic else factor * x)

    def gradient(x: Array, dy: Array) -> Array:
        s = gate(x)
        result: Array = dy * (
            s + x * s * (1 - s) * (factor + 3 * cubic * x * x if cubic else factor)
        )
        return result

    if dy is None:
        blockwise(lambda x: x * gate(x), out, x)
    else:
        blockwise(gradient, out, x, dy)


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


def softmax_gradient(y: Array, dy: Array, dx: Array, beta: float) -> None:
    """dy_i/dx_j = beta * y_i * ([i = j] - y_j), so dx = beta * y * (dy - sum(dy * y))."""
    np.subtract(dy, np.einsum("...i,...i", dy, y)[..., None], out=dx)
    dx *= y
    if beta != 1:
        dx *= beta


def cross_entropy(
    z: Array,
    labels: Array | None,
    shares: Array | None,
    factors: Array,
    g: Array,
    figures: Array,
    ignored: int | None,
) -> None:
    """Of logits (samples, positions, classes), and class indices or each class's share.

    `g` gets the gradient of each sample's mean times its factor. A sample's figures are the means
    of the loss, of what counts, of the right guesses, and again of what counts. With indices,
    `g` may be `z`.
    """
    labels = labels if shares is None else shares.argmax(2)
    assert labels is not None
    counted = np.ones(labels.shape, bool) if ignored is None else labels != ignored
    cells = np.arange(0, z.size, z.shape[2]).reshape(labels.shape) + labels * counted
    hits = z.argmax(2) == labels
    shifted = np.subtract(z, np.maximum.reduce(z, 2, keepdims=True), out=g)
    right = (
        shifted.reshape(-1)[cells] if shares is None else np.einsum("spc,spc->sp", shifted, shares)
    )
    total = np.add.reduce(np.exp(g, out=g), 2, keepdims=True)
    g /= total
    logarithm = np.log(total)
    if shares is None:
        g.reshape(-1)[cells] -= 1
    else:
        logarithm *= (mass := np.add.reduce(shares, 2, keepdims=True))
        np.subtract(np.multiply(g, mass, out=g), shares, out=g)
    g *= (factors.reshape(-1, 1) / z.shape[1] * counted)[..., None]
    parts = logarithm[..., 0] - right, counted, hits, counted
    figures.T[...] = np.add.reduce(np.array(parts) * counted, 2) / z.shape[1]


def log_softmax(x: Array) -> Array:
    shifted = x - x.max(axis=-1, keepdims=True)
    result: Array = shifted - np.log(sum_last(np.exp(shifted)))
    return result
