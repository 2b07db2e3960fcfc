"""Scaled dot-product attention, `softmax(scale * q @ k.T + mask) @ v`, and its gradients.

Arrays may have any leading axes and any strides. Queries go in blocks, and the backward pass
recomputes the attention weights, so the full (queries, keys) matrix never exists.
Vaswani et al., 2017, "Attention Is All You Need".
"""

import math
from collections.abc import Iterator

import numpy as np

from .arrays import Array, blocks, scratch
from .special import softmax, softmax_gradient

_SCORES_PER_BLOCK = 1 << 18
_MIN_QUERY_BLOCK = 32
_NATIVE_QUERY_BLOCK = 48  # QUERY_BLOCK in native/params.h.


def native_scratch_elements(keys: int, features: int) -> int:
    """Estimate the scratch floats of one thread of the C kernels.

    A thread holds one block's scores and their gradients, and a head's packed keys and values.
    """
    return keys * (2 * _NATIVE_QUERY_BLOCK + 3 * features)


def numpy_scratch_per_lane(heads: int, queries: int, keys: int) -> int:
    """Return the scratch floats that the NumPy kernels need per lane (index of the first axis)."""
    return 2 * heads * min(queries, _query_block_size(heads, keys)) * keys


def _query_block_size(heads: int, keys: int) -> int:
    return max(_MIN_QUERY_BLOCK, _SCORES_PER_BLOCK // (heads * keys))


def _attention_weights(
    q: Array, k: Array, mask: Array | None, y: Array, scale: float, soft_cap: float
) -> Iterator[tuple[slice, Array, Array | None]]:
    """Yield, per block of queries, its rows, its attention weights and the soft cap's derivative.

    The derivative is None without a soft cap. `y` only gives the output's shape and type.
    """
    *batch, queries, _ = y.shape
    keys = k.shape[-2]
    for rows in blocks(queries, _query_block_size(math.prod(batch[1:]), keys)):
        weights = scratch("weights", (*batch, rows.stop - rows.start, keys), y.dtype)
        np.matmul(q[..., rows, :] * scale, k.swapaxes(-1, -2), out=weights)
        cap_derivative = None
        if soft_cap:
            np.tanh(weights / soft_cap, out=weights)
            cap_derivative = 1 - weights**2
            weights *= soft_cap
        if mask is not None:
            weights += mask[..., rows, :] if mask.shape[-2] > 1 else mask
        softmax(weights, weights)
        yield rows, weights, cap_derivative


def attend(
    q: Array, k: Array, v: Array, mask: Array | None, y: Array, scale: float, soft_cap: float = 0
) -> None:
    """Write the attention output to `y`.

    A `soft_cap` replaces the scores by `soft_cap * tanh(scores / soft_cap)` before the mask is
    added. The C kernels do not have that argument.
    """
    for rows, weights, _ in _attention_weights(q, k, mask, y, scale, soft_cap):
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
    scale: float,
    soft_cap: float = 0,
) -> None:
    """Write the gradients of `attend` to those of `dq`, `dk` and `dv` that are not None."""
    for rows, weights, cap_derivative in _attention_weights(q, k, mask, dy, scale, soft_cap):
        dscores = scratch("product", weights.shape, weights.dtype)
        np.matmul(dy[..., rows, :], v.swapaxes(-1, -2), out=dscores)
        softmax_gradient(weights, dscores, dscores, scale)
        if cap_derivative is not None:
            dscores *= cap_derivative
        if dq is not None:
            np.matmul(dscores, k, out=dq[..., rows, :])
        if dk is not None:
            _transposed_matmul(dscores, q[..., rows, :], dk, accumulate=rows.start > 0)
        if dv is not None:
            _transposed_matmul(weights, dy[..., rows, :], dv, accumulate=rows.start > 0)


def _transposed_matmul(a: Array, b: Array, out: Array, accumulate: bool) -> None:
    """Compute `out = a.T @ b`, or `out += a.T @ b`, over the last two axes."""
    if accumulate:
        out += a.swapaxes(-1, -2) @ b
    else:
        np.matmul(a.swapaxes(-1, -2), b, out=out)
