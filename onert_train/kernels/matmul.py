"""Matrix multiplication with a fused epilogue.

The epilogue is the element-wise work fused to a kernel's end: bias, residual addend, rounding, and
a clamp such as ReLU or its gradient.
"""

import numpy as np

from .arrays import BLOCK, Array, blocks, scratch
from .epilogue import Epilogue, apply_epilogue


def matmul(a: Array, b: Array, out: Array, epilogue: Epilogue) -> None:
    """Write `a @ b`, followed by the epilogue, to the contiguous `out`.

    `a` and `b` may have any strides, and their leading axes broadcast.
    """
    if epilogue.addend is None or not np.may_share_memory(epilogue.addend, out):
        apply_epilogue(np.matmul(a, b, out=out), out, epilogue)
        return
    if out.ndim > 2:
        apply_epilogue(a @ b, out, epilogue)
        return
    # NumPy cannot accumulate into `out`, so the product goes through a block of scratch.
    depth = a.shape[1]
    multiply = np.multiply if depth == 1 else np.matmul  # BLAS is slow at outer products.
    # BLAS repacks `b` for each block, so a deep product gets larger blocks.
    block_elements = (16 if depth >= 256 else 4) * BLOCK
    for rows in blocks(len(out), max(64, block_elements // out.shape[1])):
        out_rows = out[rows]
        sums = multiply(a[rows], b, out=scratch("product", out_rows.shape, out.dtype))
        row_epilogue = epilogue.map_arrays(lambda array: array.reshape(out.shape)[rows])  # noqa: B023
        apply_epilogue(sums, out_rows, row_epilogue)
