"""Products with weights that stay in 8 or 4 bits."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .arrays import Array, blocks, scratch
from .finish import Finish, finish

UNIT = 32
"""Rows and blocks are multiples of so many weights."""

THREAD_ELEMENTS = 176 << 10  # Of the C loops' scratch.
DECODED_AT_ONCE = 1 << 19


class Packed(NamedTuple):
    """A matrix of signed codes. Of two in a byte, the first has the low bits."""

    codes: Array  # The bytes of each row.
    scales: Array  # Of each row's blocks, which have equal lengths.
    bits: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * 8 // self.bits


def _decoded(w: Packed) -> Iterator[tuple[slice, Array]]:
    for rows in blocks(len(w.codes), max(1, DECODED_AT_ONCE // w.shape[1])):
        codes, scales = w.codes[rows].view(np.int8), w.scales[rows]
        values = scratch("decoded", (len(codes), w.shape[1]), np.float32)
        if w.bits == 4:
            values[:, ::2], values[:, 1::2] = codes << 4 >> 4, codes >> 4
        else:
            values[...] = codes
        values.reshape(*scales.shape, -1)[...] *= scales[..., None]
        yield rows, values


def multiply_packed(x: Array, w: Packed, y: Array, transposes: bool, how: Finish) -> None:
    """`y = x @ w.T` if it `transposes`, and else `x @ w`. In C, both factors go to 16 bits."""
    shares = how.addend is not None and np.may_share_memory(how.addend, y)
    sums = scratch("product", y.shape, y.dtype) if shares else y
    for rows, values in _decoded(w):
        if transposes:
            sums[:, rows] = x @ values.T
        elif rows.start:
            sums += x[:, rows] @ values
        else:
            np.matmul(x[:, rows], values, out=sums)
    finish(sums, y, how)
