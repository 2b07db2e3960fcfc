"""Layer and RMS norm along the last axis: `y = scale * n + offset`.

`n` is `x`, less its mean if it `centres`, over its root mean square. Without an epsilon it is `x`.
"""

import numpy as np

from .arrays import Array, as_rows, scratch
from .finish import bias_gradient
from .special import sum_last


def _mean_product(a: Array, b: Array) -> Array:
    total: Array = np.einsum("...i,...i", a, b)[..., None]
    total /= a.shape[-1]
    return total


def _normalized(x: Array, n: Array, epsilon: float, centres: bool) -> Array:
    """Fills `n`, and returns the factor."""
    if centres:
        x = np.subtract(x, sum_last(x) / x.shape[-1], out=n)
    factor: Array = 1 / np.sqrt(_mean_product(x, x) + epsilon)
    np.multiply(x, factor, out=n)
    return factor


def normalize(
    x: Array,
    scale: Array | None,
    offset: Array | None,
    y: Array,
    epsilon: float | None,
    centres: bool,
) -> None:
    if epsilon is not None:
        _normalized(x, y, epsilon, centres)
        x = y
    if scale is not None:
        x = np.multiply(x, scale, out=y)
    if offset is not None:
        np.add(x, offset, out=y)


def normalize_gradients(
    x: Array,
    scale: Array | None,
    dy: Array,
    dx: Array | None,
    dscale: Array | None,
    doffset: Array | None,
    epsilon: float | None,
    centres: bool,
) -> None:
    """Writes `dx`, and adds to the others."""
    n = x if epsilon is None else scratch("inputs", x.shape, x.dtype)
    factor = None if epsilon is None else _normalized(x, n, epsilon, centres)
    if dscale is not None:
        dscale += np.einsum("ri,ri->i", as_rows(dy), as_rows(n))
    if doffset is not None:
        bias_gradient(dy, doffset)
    if dx is None:
        return
    dn = dy if scale is None else np.multiply(dy, scale, out=dx)
    if factor is not None:
        # With n = x * f and f = (mean(x^2) + eps)^-1/2, dn_i/dx_j = f ([i = j] - n_i n_j / N).
        # Centring is a projection, so it takes the mean off the gradient as well.
        n *= _mean_product(dn, n)
        if centres:
            n += sum_last(dn) / x.shape[-1]
        np.subtract(dn, n, out=dx)
        dx *= factor
