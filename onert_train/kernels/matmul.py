"""Matrix products. The factors may have any strides, and broadcast; the result is contiguous."""

import numpy as np

from .arrays import BLOCK, Array, blocks, scratch
from .finish import Finish, finish


def matmul(a: Array, b: Array, out: Array, how: Finish) -> None:
    if how.addend is None or not np.may_share_memory(how.addend, out):
        finish(np.matmul(a, b, out=out), out, how)
        return
    if out.ndim > 2:
        finish(a @ b, out, how)
        return
    # NumPy's product cannot accumulate, so it goes a block of rows at a time.
    multiply = np.multiply if a.shape[1] == 1 else np.matmul  # BLAS is slow at outer products.
    # BLAS copies `b` for each block, so a deep one gets larger blocks.
    most = (16 if a.shape[1] >= 256 else 4) * BLOCK
    for rows in blocks(len(out), max(64, most // out.shape[1])):
        part = out[rows]
        sums = multiply(a[rows], b, out=scratch("product", part.shape, out.dtype))
        finish(sums, part, how.viewed(lambda array: array.reshape(out.shape)[rows]))  # noqa: B023
