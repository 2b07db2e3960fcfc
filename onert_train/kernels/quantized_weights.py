"""Matrix products with int8 or int4 weights, which are dequantized only a block at a time.

The epilogue is the element-wise work fused to a kernel's end: bias, residual addend, rounding, and
a clamp such as ReLU or its gradient.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .arrays import Array, blocks, scratch
from .epilogue import Epilogue, apply_epilogue

BLOCK_MULTIPLE = 32
"""The lengths of rows and of quantization blocks must be multiples of this."""

NATIVE_SCRATCH_ELEMENTS = 176 << 10
"""Scratch floats per thread of the C kernel: QUANTIZED_SCRATCH in native/params.h."""

DEQUANTIZE_BLOCK_ELEMENTS = 1 << 19
"""Weights that the NumPy kernel dequantizes at once."""


class QuantizedMatrix(NamedTuple):
    """A symmetrically quantized matrix of int8 or int4, with one scale per block of each row."""

    data: Array  # uint8, (rows, bytes). Of two int4 in a byte, the first is in the low bits.
    scales: Array  # (rows, blocks). The blocks of a row have equal lengths.
    bits: int

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns, counted in weights."""
        return len(self.data), self.data.shape[1] * 8 // self.bits


def _dequantize_rows(w: QuantizedMatrix) -> Iterator[tuple[slice, Array]]:
    """Yield blocks of rows with their float32 values, which are valid until the next block."""
    num_rows, num_columns = w.shape
    for rows in blocks(num_rows, max(1, DEQUANTIZE_BLOCK_ELEMENTS // num_columns)):
        quantized = w.data[rows].view(np.int8)
        scales = w.scales[rows]
        values = scratch("decoded", (len(quantized), num_columns), np.float32)
        if w.bits == 4:
            values[:, ::2] = quantized << 4 >> 4  # The shifts extend the sign.
            values[:, 1::2] = quantized >> 4
        else:
            values[...] = quantized
        values.reshape(*scales.shape, -1)[...] *= scales[..., None]
        yield rows, values


def quantized_matmul(
    x: Array, w: QuantizedMatrix, y: Array, transpose: bool, epilogue: Epilogue
) -> None:
    """Write `x @ w.T` if `transpose`, else `x @ w`, followed by the epilogue, to `y`.

    The C version is approximate: it rounds both operands to int16.
    """
    accumulates = epilogue.addend is not None and np.may_share_memory(epilogue.addend, y)
    sums = scratch("product", y.shape, y.dtype) if accumulates else y
    for rows, values in _dequantize_rows(w):
        if transpose:
            sums[:, rows] = x @ values.T
        elif rows.start == 0:
            np.matmul(x[:, rows], values, out=sums)
        else:
            sums += x[:, rows] @ values
    apply_epilogue(sums, y, epilogue)
