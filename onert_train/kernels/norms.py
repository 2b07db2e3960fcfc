"""Layer normalization and RMS normalization along the last axis, and their gradients.

Ba et al., 2016, "Layer Normalization".
Zhang and Sennrich, 2019, "Root Mean Square Layer Normalization".
"""

import numpy as np

from .arrays import Array, as_rows, scratch
from .epilogue import bias_gradient
from .special import sum_last


def _mean_product(a: Array, b: Array) -> Array:
    """Return the mean of `a * b` over the last axis, which is kept with length 1."""
    total: Array = np.einsum("...i,...i", a, b)[..., None]
    total /= a.shape[-1]
    return total


def _standardize(x: Array, normalized: Array, epsilon: float, subtract_mean: bool) -> Array:
    """Write the normalized `x` to `normalized`, and return `1 / sqrt(variance + epsilon)`."""
    if subtract_mean:
        x = np.subtract(x, sum_last(x) / x.shape[-1], out=normalized)
    inverse_std: Array = 1 / np.sqrt(_mean_product(x, x) + epsilon)
    np.multiply(x, inverse_std, out=normalized)
    return inverse_std


def normalize(
    x: Array,
    scale: Array | None,
    offset: Array | None,
    y: Array,
    epsilon: float | None,
    subtract_mean: bool,
) -> None:
    """Compute `y = scale * normalized + offset`, where `scale` and `offset` may be None.

    `normalized` is `x` over its root mean square, after centering if `subtract_mean` (layer norm).
    If `epsilon` is None, it is `x` itself.
    """
    if epsilon is not None:
        _standardize(x, y, epsilon, subtract_mean)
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
    subtract_mean: bool,
) -> None:
    """Write `dx`, and add to `dscale` and `doffset`. A gradient that is None is skipped."""
    normalized = x if epsilon is None else scratch("inputs", x.shape, x.dtype)
    inverse_std = None if epsilon is None else _standardize(x, normalized, epsilon, subtract_mean)
    if dscale is not None:
        dscale += np.einsum("ri,ri->i", as_rows(dy), as_rows(normalized))
    if doffset is not None:
        bias_gradient(dy, doffset)
    if dx is None:
        return
    dnormalized = dy if scale is None else np.multiply(dy, scale, out=dx)
    if inverse_std is not None:
        # With the normalized n = x * f and f = (mean(x^2) + eps)^-1/2,
        # dn_i/dx_j = f ([i = j] - n_i n_j / N).
        # Centering is a projection, so it takes the mean off the gradient as well.
        normalized *= _mean_product(dnormalized, normalized)
        if subtract_mean:
            normalized += sum_last(dnormalized) / x.shape[-1]
        np.subtract(dnormalized, normalized, out=dx)
        dx *= inverse_std
