"""Matrix products. The factors may have any strides; the result has contiguous rows."""

import numpy as np

from .arrays import BLOCK, Array, blocks, scratch
from .clamp import bias_and_clamp


def matmul(a: Array, b: Array, out: Array, bias: Array | None, low: float, high: float) -> None:
    """`out = clamp(a @ b + bias)`."""
    np.matmul(a, b, out=out)
    bias_and_clamp(out, bias, low, high)


def matmul_add(a: Array, b: Array, out: Array) -> None:
    """`out += a @ b`, a block of rows at a time, since NumPy's product cannot accumulate."""
    multiply = np.multiply if a.shape[1] == 1 else np.matmul  # BLAS is slow at outer products.
    for rows in blocks(len(out), max(64, 4 * BLOCK // out.shape[1])):
        part = out[rows]
        part += multiply(a[rows], b, out=scratch("product", part.shape, out.dtype))
