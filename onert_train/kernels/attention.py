"""`softmax(factor * q @ k.T + mask) @ v` over any leading axes, with any strides.

The weights exist for some queries at a time, and the gradient computes them again.
"""

import math
from collections.abc import Iterator

import numpy as np

from .arrays import Array, blocks, scratch
from .special import softmax, softmax_gradient

_SCORES, _FEWEST_QUERIES = 1 << 18, 32


def thread_elements(keys: int, features: int) -> int:
    """About what one thread of the C loops touches: 48 queries' scores twice, and a head's keys."""
    return keys * (96 + 3 * features)


def elements_per_lane(heads: int, queries: int, keys: int) -> int:
    return 2 * heads * min(queries, _queries_at_once(heads, keys)) * keys


def _queries_at_once(heads: int, keys: int) -> int:
    return max(_FEWEST_QUERIES, _SCORES // (heads * keys))


def _weights(
    q: Array, k: Array, mask: Array | None, y: Array, factor: float, cap: float
) -> Iterator[tuple[slice, Array, Array | None]]:
    """Also the slopes of `cap * tanh(scores / cap)`, if there is a cap. Only NumPy has one."""
    *heads, queries, _ = y.shape
    for rows in blocks(queries, _queries_at_once(math.prod(heads[1:]), k.shape[-2])):
        weights = scratch("weights", (*heads, rows.stop - rows.start, k.shape[-2]), y.dtype)
        np.matmul(q[..., rows, :] * factor, k.swapaxes(-1, -2), out=weights)
        slopes = None
        if cap:
            slopes = 1 - np.tanh(weights / cap, out=weights) ** 2
            weights *= cap
        if mask is not None:
            weights += mask[..., rows, :] if mask.shape[-2] > 1 else mask
        softmax(weights, weights)
        yield rows, weights, slopes


def attend(
    q: Array, k: Array, v: Array, mask: Array | None, y: Array, factor: float, cap: float = 0
) -> None:
    for rows, weights, _ in _weights(q, k, mask, y, factor, cap):
        np.matmul(weights, v, out=y[..., rows, :])


def attend_gradients(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    dy: Array,
    dq: Array | None,
    dk: Array | None,
    dv: Array | None,
    factor: float,
    cap: float = 0,
) -> None:
    for rows, weights, slopes in _weights(q, k, mask, dy, factor, cap):
        dscores = scratch("product", weights.shape, weights.dtype)
        np.matmul(dy[..., rows, :], v.swapaxes(-1, -2), out=dscores)
        softmax_gradient(weights, dscores, dscores, factor)
        if slopes is not None:
            dscores *= slopes
        if dq is not None:
            np.matmul(dscores, k, out=dq[..., rows, :])
        for total, left, right in (dk, dscores, q), (dv, weights, dy):
            if total is not None and rows.start:
                total += left.swapaxes(-1, -2) @ right[..., rows, :]
            elif total is not None:
                np.matmul(left.swapaxes(-1, -2), right[..., rows, :], out=total)
